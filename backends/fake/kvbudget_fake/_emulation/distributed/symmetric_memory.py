"""torch's symmetric memory: a buffer on each rank, which the others can address."""

import weakref
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
import torch.distributed as dist

from kvbudget import DeviceError, DeviceOutOfMemoryError, MiB
from kvbudget_fake._driver.ledger import round_up
from kvbudget_fake._emulation.foreign import tensor_at
from kvbudget_fake._emulation.layouts import Layout
from kvbudget_fake._emulation.session import current_emulation, session_of
from kvbudget_fake._emulation.tensors import forget
from kvbudget_fake._imports import patched

_MODULE = "torch.distributed._symmetric_memory"
_SIGNAL_PAD_BYTES = 9216
_GRANULE = 2 * MiB
_PEERS_ADDRESS = 1 << 60


def _free(device: Any, handle: Any) -> None:
    with suppress(DeviceError):  # A closed fake has taken everything back already.
        device.free(handle)


def _empty(*size: Any, dtype: Any = None, device: Any = None) -> torch.Tensor:
    """It comes from the driver, with a pad for signals, and not from the caching allocator."""
    emulation = current_emulation()
    session = emulation.session_for(device) or emulation.session()
    layout = Layout.of(torch.empty(*size, dtype=dtype, device="meta"))
    nbytes = round_up(layout.span_bytes() + _SIGNAL_PAD_BYTES, _GRANULE)
    try:
        handle = session.device.malloc(nbytes)
    except DeviceOutOfMemoryError:
        raise session.exhaustion(nbytes) from None
    tensor = tensor_at(session, handle.address, layout)
    weakref.finalize(tensor.untyped_storage(), _free, session.device, handle)
    return tensor


class _Handle:
    """The other ranks' buffers take none of this card's memory, and their values are unknown."""

    multicast_ptr = offset = 0
    signal_pad_size = _SIGNAL_PAD_BYTES

    def __init__(self, tensor: torch.Tensor, group: Any) -> None:
        if isinstance(group, str):
            group = dist.distributed_c10d._resolve_process_group(group)
        self.rank, self.world_size, self.buffer_size = group.rank(), group.size(), tensor.nbytes
        self.buffer_ptrs = [_PEERS_ADDRESS] * self.world_size
        self.buffer_ptrs[self.rank] = tensor.data_ptr()
        self.signal_pad_ptrs = [_PEERS_ADDRESS] * self.world_size
        self.buffer_ptrs_dev = self.signal_pad_ptrs_dev = _PEERS_ADDRESS
        self._session, self._tensor = session_of(tensor), weakref.ref(tensor)

    def get_buffer(self, rank: int, sizes: Any, dtype: Any, storage_offset: int = 0) -> Any:
        address = self.buffer_ptrs[rank] + storage_offset * dtype.itemsize
        return tensor_at(self._session, address, Layout.contiguous(tuple(sizes), dtype))

    def barrier(self, *_: object, **__: object) -> None:
        """The others may have written to this rank's buffer before it."""
        if (tensor := self._tensor()) is not None and self.world_size > 1:
            forget(tensor)

    wait_signal = barrier

    def put_signal(self, *_: object, **__: object) -> None:
        pass


def installed() -> AbstractContextManager[None]:
    return patched({f"{_MODULE}.empty": _empty, f"{_MODULE}.rendezvous": _Handle})
