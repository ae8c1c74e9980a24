"""Tensors over memory that torch's allocator does not own, and memory known only by its address."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from kvbudget_fake._emulation.contents import Contents, Operand
from kvbudget_fake._emulation.layouts import Layout
from kvbudget_fake._emulation.session import Session, current_emulation
from kvbudget_fake._emulation.tensors import BorrowedBlock, is_plain, tensor_over

_DLPACK_CUDA, _DLPACK_EXTENSION = 2, 12
_DLPACK_TYPES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_DLPACK_BOOL = 6
_VERSIONED_HEADER_BYTES = 32
_from_dlpack: Callable[..., Any] = torch.from_dlpack
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def find_contents(address: int) -> tuple[Contents, int] | None:
    """Give the contents of the allocation at an address on any card, and the offset into them."""
    emulation = current_emulation()
    for device in list(emulation.runtime.process.devices.values()):
        if allocation := device.controls.allocation_at(address):
            if allocation.contents is None:
                allocation.contents = Contents(allocation.nbytes, emulation.policy)
            return allocation.contents, address - allocation.address
    return None


def bytes_at(address: int, nbytes: int) -> Operand | None:
    found = find_contents(address)
    if found is None or found[1] + nbytes > found[0].nbytes:
        return None
    return Operand(found[0], Layout((nbytes,), (1,), torch.uint8), found[1])


def tensor_at(session: Session, address: int, layout: Layout) -> torch.Tensor:
    """Where no allocation is at the address, as in a range that is mapped, values are unknown."""
    contents, offset = find_contents(address) or (None, 0)
    if contents is None or offset + layout.span_bytes() > contents.nbytes:
        contents, offset = Contents(layout.span_bytes(), session.emulation.policy), 0
        contents.become(None)
    with torch._C.DisableTorchFunction():
        block = BorrowedBlock(session, contents, address - offset)
        return tensor_over(block, layout, offset // layout.dtype.itemsize)


def borrow(tensor: torch.Tensor) -> torch.Tensor:
    with torch._C.DisableTorchFunction():
        storage = tensor.untyped_storage()
        if is_plain(tensor):
            session, contents = storage.block.session, storage.block.contents
        else:
            session = current_emulation().session()
            contents = Contents(storage.nbytes(), session.emulation.policy)
            contents.adopt(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage))
        block = BorrowedBlock(session, contents, storage.data_ptr())
        return tensor_over(block, Layout.of(tensor), tensor.storage_offset())


def dlpack_device(function: Callable[..., Any], tensor: torch.Tensor) -> Any:
    if not is_plain(tensor):
        return function(tensor)
    is_cuda = current_emulation().device_type == "cuda"
    kind = torch.utils.dlpack.DLDeviceType(_DLPACK_CUDA if is_cuda else _DLPACK_EXTENSION)
    return kind, tensor.get_device()


def from_dlpack(source: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(source, torch.Tensor) and is_plain(source):
        return source.detach()
    on_card = _DLPACK_CUDA, _DLPACK_EXTENSION
    if hasattr(source, "__dlpack_device__") and source.__dlpack_device__()[0] in on_card:
        source = source.__dlpack__()
    name = _capsule_name(source) if type(source).__name__ == "PyCapsule" else None
    if name not in (b"dltensor", b"dltensor_versioned"):
        return _from_dlpack(source, *args, **kwargs)
    header = _VERSIONED_HEADER_BYTES if name == b"dltensor_versioned" else 0
    described = _DLTensor.from_address(_capsule_pointer(source, name) + header)
    if described.device_type not in on_card:
        return _from_dlpack(source, *args, **kwargs)
    is_bool = described.code == _DLPACK_BOOL
    dtype = getattr(
        torch, "bool" if is_bool else f"{_DLPACK_TYPES[described.code]}{described.bits}"
    )
    with torch._C.DisableTorchFunction():
        layout = Layout.contiguous(tuple(described.shape[: described.ndim]), dtype)
    if described.strides:
        layout = layout._replace(stride=tuple(described.strides[: described.ndim]))
    session = current_emulation().session(described.device_id)
    tensor = tensor_at(session, described.data + described.byte_offset, layout)
    tensor.untyped_storage().owner = source  # Its deleter runs once no tensor needs the memory.
    return tensor


def patches() -> dict[str, object]:
    return dict.fromkeys(["torch.from_dlpack", "torch.utils.dlpack.from_dlpack"], from_dlpack)
