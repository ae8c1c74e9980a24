"""The state of an emulated device, and its way to the fake's allocator."""

import threading
from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import attrs
import torch

from kvbudget import DeviceOutOfMemoryError, UnsupportedError, format_size
from kvbudget_fake._emulation.hardware import Properties
from kvbudget_fake._emulation.naming import device_named

if TYPE_CHECKING:
    from kvbudget_fake._device import FakeDevice


@attrs.frozen(kw_only=True, eq=False)
class Capture:
    """A graph being captured: its kernels are noted, not run."""

    pool: Any
    steps: list[Callable[[], object]] = attrs.field(factory=list)


class _ThreadState(threading.local):
    stream_id = 0
    pool: Any = None
    capture: Capture | None = None  # Other threads' streams are not captured.


class Session:
    """A process's torch state on one fake. It lasts from block to block, as that on a GPU does."""

    def __init__(self, device: "FakeDevice") -> None:
        self.device = device
        self.card = Properties(device)
        self.device_type = "npu" if device.settings.description().platform == "ascend" else "cuda"
        self.torch_device = device_named(self.device_type, 0)
        self.generator = torch._C.Generator()
        self.thread = _ThreadState()
        self.fraction = 1.0
        self.workspaces: dict[Hashable, Any] = {}
        self.raw_blocks: dict[int, Any] = {}
        self.pools: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()

    def allocate(self, nbytes: int, stream_id: int | None = None) -> Any:
        if not nbytes:
            return None
        stream = self.thread.stream_id if stream_id is None else stream_id
        pool = self.thread.capture.pool if self.thread.capture else self.thread.pool
        try:
            return self.device.allocate(nbytes, stream=stream, pool=pool)
        except DeviceOutOfMemoryError:
            raise self.exhaustion(nbytes) from None

    def release(self, handle: Any) -> None:
        if handle is not None and not self.device._faults.closed:
            self.device.release(handle)

    def hold(self, sizes: Iterable[int]) -> None:
        """Allocate the sizes together, and release them."""
        handles = []
        try:
            for nbytes in sizes:
                handles.append(self.allocate(nbytes))
        finally:
            for handle in reversed(handles):
                self.release(handle)

    def release_workspaces(self) -> None:
        while self.workspaces:
            self.release(self.workspaces.popitem()[1])

    def refuse_while_capturing(self, action: str) -> None:
        if self.thread.capture is not None:
            raise RuntimeError(f"operation not permitted when stream is capturing: {action}")

    def exhaustion(self, nbytes: int) -> Any:
        """Worded as torch words it, since libraries recognise the error by its text."""
        (free, total), allocator = self.device.mem_get_info(), self.device._allocator
        name, limit = self.device_type.upper(), allocator.most_reserved
        allowed = "" if limit is None else f"{format_size(limit)} allowed; "
        return torch.OutOfMemoryError(
            f"{name} out of memory. Tried to allocate {format_size(nbytes)}. "
            f"{name.replace('CUDA', 'GPU')} 0 has a total capacity of {format_size(total)} of "
            f"which {format_size(free)} is free. {allowed}Of the allocated memory "
            f"{format_size(allocator.allocated)} is allocated by PyTorch, and "
            f"{format_size(allocator.reserved - allocator.allocated)} is reserved by PyTorch "
            f"but unallocated. The device is emulated: {self.card.name}."
        )


open_sessions: list[Session] = []


def current_session() -> Session:
    if not open_sessions:
        raise UnsupportedError("an emulated tensor was used after its `emulate` block had ended")
    return open_sessions[-1]
