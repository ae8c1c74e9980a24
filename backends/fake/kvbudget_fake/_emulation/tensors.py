"""Emulated tensors, whose storages take memory from the fake and none from the host."""

import functools
from typing import Any

import torch

from kvbudget import UnsupportedError
from kvbudget_fake._emulation.contents import Contents, Operand
from kvbudget_fake._emulation.layouts import Layout
from kvbudget_fake._emulation.naming import CARRIER_TYPE
from kvbudget_fake._emulation.reading import warn_of_nan
from kvbudget_fake._emulation.session import Session

_set_storage = torch.ops.aten.set_.source_Storage_storage_offset
make_wrapper: Any = torch.Tensor._make_wrapper_subclass
_CPU_KERNEL = torch._C.DispatchKey.CPU


class Block:
    """A storage's share of the fake, which is given back when the storage dies."""

    __slots__ = ("contents", "handle", "session")

    def __init__(self, session: Session, nbytes: int) -> None:
        self.session, self.handle = session, None
        self.handle = handle = session.allocate(nbytes)
        self.contents = Contents(nbytes, session.emulation.policy)
        if handle is not None:
            handle.contents = self.contents

    def __del__(self) -> None:
        self.session.release(self.handle)

    @property
    def address(self) -> int:
        return 0 if self.handle is None else int(self.handle.address)

    def resize(self, nbytes: int) -> None:
        # The old block is copied into the new one, so for a moment both are held.
        handle = self.session.allocate(nbytes)
        self.session.release(self.handle)
        self.handle = handle
        self.contents.resize(nbytes)
        if handle is not None:
            handle.contents = self.contents


class BorrowedBlock(Block):
    """Memory that something else owns."""

    __slots__ = ("_address",)

    def __init__(self, session: Session, contents: Contents, address: int) -> None:
        self.session, self.handle, self.contents, self._address = session, None, contents, address

    @property
    def address(self) -> int:
        return self._address

    def resize(self, nbytes: int) -> None:
        raise RuntimeError("Trying to resize storage that is not resizable")


class DeviceStorage(torch.UntypedStorage):  # type: ignore[misc]
    """torch keeps this object, and so its block, for as long as any tensor uses the storage."""

    block: Block

    @classmethod
    def over(cls, block: Block) -> "DeviceStorage":
        storage: DeviceStorage = torch._C._construct_storage_from_data_pointer(
            block.address, block.session.carrier, block.contents.nbytes
        )
        storage.__class__ = cls
        storage.block = block
        return storage

    @classmethod
    def holding(cls, session: Session, source: Any) -> "DeviceStorage":
        """Copy any storage to a card."""
        storage: DeviceStorage = cls.over(Block(session, source.nbytes())).copy_(source)
        return storage

    @property
    def device(self) -> Any:
        return self.block.session.torch_device

    def nbytes(self) -> int:
        return self.block.contents.nbytes

    def data_ptr(self) -> int:
        return self.block.address

    def resizable(self) -> bool:
        return True

    def resize_(self, nbytes: int) -> "DeviceStorage":
        with torch._C.DisableTorchFunction():
            self.block.resize(nbytes)
        return self

    def clone(self) -> "DeviceStorage":
        return self.holding(self.block.session, self)

    def cpu(self) -> Any:
        """A storage has no type, but a byte of ones makes NaN in every floating one."""
        if self.block.contents.is_unknown:
            warn_of_nan("saving a tensor", "NaN, or integers with every bit set")
            return torch.UntypedStorage(self.nbytes()).fill_(0xFF)
        return super().cpu()

    def _write_file(self, *arguments: Any) -> None:
        self.cpu()._write_file(*arguments)

    def _set_from_file(self, *arguments: Any) -> Any:
        return self.copy_(torch.UntypedStorage(self.nbytes())._set_from_file(*arguments))


class _Template(torch.Tensor):  # type: ignore[misc]
    """Only a dispatching subclass can be made on a device that has no C++ allocator."""

    @classmethod
    def __torch_dispatch__(cls, *_: object) -> None:
        raise NotImplementedError


def new_tensor(session: Session, layout: Layout) -> torch.Tensor:
    return tensor_over(Block(session, layout.span_bytes()), layout)


def tensor_over(block: Block, layout: Layout, offset: int = 0) -> torch.Tensor:
    session, storage = block.session, DeviceStorage.over(block)
    template = make_wrapper(_Template, (0,), dtype=layout.dtype, device=session.carrier)
    with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
        tensor = template.detach()
        _set_storage._op_dk(_CPU_KERNEL, tensor, storage, offset, layout.shape, layout.stride)
    return tensor


def place(tensor: torch.Tensor, storage: Any, offset: int, layout: Layout) -> torch.Tensor:
    """Make a tensor a window on a storage, which grows if it must."""
    if not isinstance(storage, DeviceStorage) or storage.device.index != tensor.get_device():
        raise RuntimeError(
            f'Attempted to set the storage of a tensor on device "{tensor.device}" to a storage on '
            f'different device "{storage.device}"'
        )
    needed = layout.span_bytes(offset)
    if needed > storage.nbytes():
        storage.resize_(needed)
    if needed > torch.UntypedStorage.nbytes(storage):
        storage = DeviceStorage.over(storage.block)  # C++ cannot be told of a storage's new size.
    with torch._C._AutoDispatchBelowADInplaceOrView():
        _set_storage._op_dk(_CPU_KERNEL, tensor, storage, offset, layout.shape, layout.stride)
    return tensor


def is_emulated(tensor: torch.Tensor) -> bool:
    with torch._C.DisableTorchFunction():
        return bool(tensor.device.type == CARRIER_TYPE)


def is_plain(tensor: torch.Tensor) -> bool:
    """Say whether a tensor is emulated, and not a tracer's likeness of one."""
    with torch._C.DisableTorchFunction():
        has_storage = torch._C._has_storage(tensor) and not torch._is_functional_tensor(tensor)
        return has_storage and isinstance(tensor.untyped_storage(), DeviceStorage)


def forget(tensor: torch.Tensor) -> None:
    """Make the values of a tensor's storage unknown, now or at each replay of a graph."""
    if is_plain(tensor) and tensor.numel():
        with torch._C.DisableTorchFunction():
            block = tensor.untyped_storage().block
        block.session.emulation.queue(functools.partial(block.contents.become, None))


def operand(tensor: torch.Tensor) -> Operand:
    try:
        contents = tensor.untyped_storage().block.contents
    except AttributeError:
        raise UnsupportedError(
            "this tensor's memory was not allocated by torch's operators, so it is not emulated"
        ) from None
    layout, offset = Layout.of(tensor), tensor.storage_offset()
    if not contents.nbytes and 0 not in layout.shape:
        raise RuntimeError("this tensor's storage has been resized to zero bytes")
    return Operand(contents, layout, offset, tensor.is_conj(), tensor.is_neg())
