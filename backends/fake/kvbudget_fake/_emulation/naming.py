"""The names of the emulated device: the one that users see, and the one that C++ sees."""

from typing import Any

import torch
from torch.utils._device import DeviceContext

CARRIER = torch.device("lazy", 0)


class NpuDevice(str):
    """Stands in for ``torch.device("npu")``. Teaching torch that name could never be undone.

    It is a string because torch's argument parser accepts one wherever it accepts a device.
    """

    type = "npu"
    _context: Any

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return torch.device

    @property
    def index(self) -> int | None:  # type: ignore[override]
        return int(self[4:]) if ":" in self else None

    def __repr__(self) -> str:
        return "device(type='npu'" + ("" if self.index is None else f", index={self.index}") + ")"

    def __reduce__(self) -> tuple[Any, ...]:
        return NpuDevice, (str(self),)

    def __enter__(self) -> "NpuDevice":
        self._context = DeviceContext(self)
        self._context.__enter__()
        return self

    def __exit__(self, *details: object) -> None:
        self._context.__exit__(*details)


def names_npu(value: object) -> bool:
    return isinstance(value, str) and value.partition(":")[0] == "npu"


def device_named(name: str, index: int | None = None) -> Any:
    if names_npu(name):
        return NpuDevice(name if index is None else f"{name}:{index}")
    return torch.device(name, index)


def check_index(index: int | None) -> None:
    if index is not None and index > 0:
        raise RuntimeError(f"invalid device ordinal {index}: only device 0 is emulated")


def to_carrier(device: Any, emulated_type: str) -> Any:
    """Translate a device argument, leaving the CPU, meta and the like as they are."""
    index: int | None
    if type(device) is int:
        kind, index = emulated_type, device
    elif isinstance(device, (str, torch.device)):
        named = NpuDevice(device) if names_npu(device) else torch.device(device)
        kind, index = named.type, named.index
    else:
        return device
    if kind not in ("cuda", "npu"):
        return device
    if kind != emulated_type:
        raise RuntimeError(
            f"there is no {kind} device: the emulated one is {emulated_type}:0; emulate a fake "
            f"with allocator={'ascend' if kind == 'npu' else 'cuda'!r} instead"
        )
    check_index(index)
    return CARRIER
