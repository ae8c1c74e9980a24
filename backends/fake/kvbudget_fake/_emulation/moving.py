"""Moving storages and tensors between the host, files and cards, where torch does so in C++."""

from collections.abc import Sequence
from typing import Any

import torch

from kvbudget_fake._emulation.session import current_emulation, shown_for
from kvbudget_fake._emulation.tensors import Block, DeviceStorage

_group_tensors = torch._C._group_tensors_by_device_and_dtype


def _location(storage: Any) -> str | None:
    return str(storage.device) if isinstance(storage, DeviceStorage) else None


def _restore(storage: Any, location: str) -> DeviceStorage | None:
    is_card = location.startswith(("cuda", "npu"))
    session = current_emulation().session_for(location) if is_card else None
    return None if session is None else DeviceStorage.holding(session, storage)


def _new_storage(cls: Any, *args: Any, **kwargs: Any) -> Any:
    session = current_emulation().session_for(kwargs.get("device"))
    if session is None:
        return torch._C.StorageBase.__new__(cls, *args, **kwargs)
    if args and not isinstance(args[0], int):
        return DeviceStorage.holding(session, torch.UntypedStorage(*args))
    with torch._C.DisableTorchFunction():
        return DeviceStorage.over(Block(session, args[0] if args else 0))


def _move_storage(storage: Any, device: Any, non_blocking: bool = False) -> Any:
    session = current_emulation().session_for(device)
    if session is None:
        is_emulated = isinstance(storage, DeviceStorage)
        return storage.cpu() if is_emulated else torch._utils._to(storage, device, non_blocking)
    there = isinstance(storage, DeviceStorage) and storage.block.session is session
    return storage if there else DeviceStorage.holding(session, storage)


def _scatter(
    tensor: torch.Tensor, devices: Sequence[int], sizes: Any, dim: int, _streams: Any
) -> list[torch.Tensor]:
    chunks = tensor.chunk(len(devices), dim) if sizes is None else tensor.split(list(sizes), dim)
    return [chunk.to(device) for chunk, device in zip(chunks, devices, strict=False)]


def _gather(tensors: Sequence[torch.Tensor], dim: int, destination: int | None) -> torch.Tensor:
    """The result is the only allocation, as each part is copied straight into it."""
    shape, sizes = list(tensors[0].shape), [each.shape[dim] for each in tensors]
    shape[dim] = sum(sizes)
    device = "cpu" if destination == -1 else current_emulation().session(destination).carrier
    result = tensors[0].new_empty(shape, device=device)
    for part, tensor in zip(result.split(sizes, dim), tensors, strict=True):
        part.copy_(tensor)
    return result


def _grouped(*args: Any, **kwargs: Any) -> dict[Any, Any]:
    groups = _group_tensors(*args, **kwargs)
    return {(shown_for(device), dtype): group for (device, dtype), group in groups.items()}


def patches() -> dict[str, object]:
    return {
        "torch.serialization._package_registry": [
            (0, _location, _restore),
            *torch.serialization._package_registry,
        ],
        # torch knows a storage by its exact class, and saves the name that the class has in torch.
        "torch.is_storage": lambda value: type(value) in {*torch._storage_classes, DeviceStorage},
        "torch.DeviceStorage": torch.UntypedStorage,
        "torch.UntypedStorage.__new__": staticmethod(_new_storage),
        "torch.storage._to": _move_storage,
        "torch._C._group_tensors_by_device_and_dtype": _grouped,
        # DataParallel's copies.
        "torch._C._scatter": _scatter,
        "torch._C._gather": _gather,
        "torch._C._broadcast": lambda tensor, devices: [tensor.to(each) for each in devices],
        "torch._C._broadcast_coalesced": lambda tensors, devices, _: [
            [tensor.to(device) for tensor in tensors] for device in devices
        ],
        "torch.cuda.nccl.is_available": lambda tensors: False,
    }
