"""The names of the emulated cards: those that users see, and those that C++ sees."""

import functools
from typing import Any

import torch
from torch.utils._device import DeviceContext

CARRIER_TYPE = "lazy"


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


@functools.lru_cache(maxsize=1024)
def parse_device(device: Any) -> tuple[str, int | None]:
    """Give the type and ordinal of a device, or of its name."""
    with torch._C.DisableTorchFunction():
        named = NpuDevice(device) if names_npu(device) else torch.device(device)
    return named.type, named.index
