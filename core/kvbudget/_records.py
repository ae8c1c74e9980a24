"""Inert, frozen readings of a device."""

from typing import Any

import attrs

from kvbudget._errors import InputError
from kvbudget._units import checked_bytes, format_size


def size_field(**options: Any) -> Any:
    """An attrs field of zero or more bytes, which may be None if that is its default."""

    def validate(record: object, field: "attrs.Attribute[Any]", value: object) -> None:
        if type(value) is int and value >= 0:
            return
        if value is not None or field.default is not None:
            # A backend may give NumPy's integers, which JSON cannot hold.
            object.__setattr__(record, field.name, checked_bytes(value, field.name))

    return attrs.field(validator=validate, **options)


@attrs.frozen(kw_only=True)
class AllocatorStats:
    """A caching allocator's counters, read at one moment."""

    allocated_bytes: int
    reserved_bytes: int
    peak_allocated_bytes: int
    peak_reserved_bytes: int


@attrs.frozen(kw_only=True)
class DeviceInfo:
    """What a device is. ``platform`` names its software stack, such as cuda, rocm or ascend."""

    name: str
    total_bytes: int | None = size_field(default=None)
    platform: str | None = None
    compute_capability: tuple[int, int] | None = None
    unified_memory: bool = False


@attrs.frozen(kw_only=True)
class Snapshot:
    """One reading of a device. Whatever the device cannot measure is None."""

    free_bytes: int = size_field()
    total_bytes: int = size_field()
    reserved_bytes: int | None = size_field(default=None)
    allocated_bytes: int | None = size_field(default=None)
    peak_allocated_bytes: int | None = size_field(default=None)
    peak_reserved_bytes: int | None = size_field(default=None)
    process_bytes: int | None = size_field(default=None)

    def __attrs_post_init__(self) -> None:
        if self.free_bytes > self.total_bytes:
            raise InputError(
                f"free memory ({format_size(self.free_bytes)}) exceeds the total "
                f"({format_size(self.total_bytes)}); mem_get_info must give (free, total)"
            )

    @property
    def used_bytes(self) -> int:
        """Memory in use on the whole device, by any process."""
        return self.total_bytes - self.free_bytes

    @property
    def neighbour_bytes(self) -> int | None:
        """Memory in use that is not this process's: other processes, and the driver's own."""
        if self.process_bytes is None:
            return None
        # The two figures come from two calls, and a driver may round them differently.
        return max(0, self.used_bytes - self.process_bytes)
