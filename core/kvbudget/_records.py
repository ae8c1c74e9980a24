"""Inert, frozen readings of a device."""

from collections.abc import Iterable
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


def text_field(**options: Any) -> Any:
    """An attrs field of text, or None."""
    is_text = attrs.validators.optional(attrs.validators.instance_of(str))
    return attrs.field(default=None, validator=is_text, **options)


def as_notes(notes: Iterable[str]) -> tuple[str, ...]:
    return (notes,) if isinstance(notes, str) else tuple(map(str, notes))


@attrs.frozen(kw_only=True)
class AllocatorStats:
    """An allocator's counters, read at one moment. Those that it does not keep are None.

    ``released_bytes`` adds up every block that was ever released, and ``refusals`` counts the
    allocations that ran out of memory.
    """

    allocated_bytes: int
    reserved_bytes: int
    peak_allocated_bytes: int
    peak_reserved_bytes: int | None = None
    released_bytes: int | None = attrs.field(default=None, eq=False)
    refusals: int | None = attrs.field(default=None, eq=False)


@attrs.frozen(kw_only=True)
class MemoryLimits:
    """Why a process cannot allocate all that is free.

    The allocator refuses to reserve more than ``most_reserved_bytes``, and ``margin_bytes`` has to
    stay free. A large request grows by up to ``padding_bytes``, and then takes whole pages of
    ``page_bytes``. ``quota`` names a limit that ``mem_get_info`` has already taken from free
    memory, such as "the cgroup's limit of 8.00 GiB".
    """

    most_reserved_bytes: int | None = size_field(default=None)
    margin_bytes: int = size_field(default=0)
    page_bytes: int = size_field(default=1)
    padding_bytes: int = size_field(default=0)
    quota: str | None = text_field()

    def __attrs_post_init__(self) -> None:
        checked_bytes(self.page_bytes, "page_bytes", least=1)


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
    """One reading of a device. Whatever the device cannot measure is None.

    ``released_bytes`` and ``identity`` serve to vet a baseline, and do not make readings unequal.
    """

    free_bytes: int = size_field()
    total_bytes: int = size_field()
    reserved_bytes: int | None = size_field(default=None)
    allocated_bytes: int | None = size_field(default=None)
    peak_allocated_bytes: int | None = size_field(default=None)
    peak_reserved_bytes: int | None = size_field(default=None)
    process_bytes: int | None = size_field(default=None)
    released_bytes: int | None = size_field(default=None, eq=False)
    identity: str | None = text_field(eq=False)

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
