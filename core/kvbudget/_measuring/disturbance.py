"""Telling when device-wide readings cannot be this process's doing."""

from itertools import pairwise

from kvbudget._errors import MeasurementError
from kvbudget._records import Snapshot
from kvbudget._units import format_size


def check_readings(*readings: Snapshot) -> None:
    """Raise ``MeasurementError`` unless the readings, in order, can size a budget."""
    first, last = readings[0], readings[-1]
    if first.total_bytes != last.total_bytes:
        raise MeasurementError(
            f"the baseline is of a device with {first.total_bytes} bytes, but this one has "
            f"{last.total_bytes}; take the baseline on the device that is profiled",
            readings=(first, last),
        )
    if first.process_bytes is not None and last.process_bytes is not None:
        return
    if last.free_bytes > first.free_bytes:
        raise _disturbed("free memory rose", last.free_bytes - first.free_bytes, first, last)
    for earlier, later in pairwise(readings):
        fall = _outside_allocator(earlier) - _outside_allocator(later)
        if fall > 0:
            raise _disturbed("memory outside the allocator fell", fall, earlier, later)


def _outside_allocator(reading: Snapshot) -> int:
    return reading.used_bytes - (reading.reserved_bytes or 0)


def _disturbed(what: str, nbytes: int, earlier: Snapshot, later: Snapshot) -> MeasurementError:
    return MeasurementError(
        f"{what} by {format_size(nbytes)} during the measurement (free: "
        f"{format_size(earlier.free_bytes)}, then {format_size(later.free_bytes)}), and this "
        "process's own usage is unknown; another process probably released memory, so measure "
        "again once the device is steady, or start instances under kvbudget.startup_lock",
        readings=(earlier, later),
    )
