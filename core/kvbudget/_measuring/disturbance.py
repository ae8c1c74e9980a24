"""Telling when device-wide readings cannot size a budget, and why."""

from itertools import pairwise

from kvbudget._errors import MeasurementError
from kvbudget._records import Snapshot
from kvbudget._units import MiB, format_size

# More than a driver can serve from pages that it already counts as used.
_LEAST_VISIBLE_BYTES = 64 * MiB


def outside_allocator(reading: Snapshot, *, own: bool = False) -> int:
    """What the device, or with ``own`` this process, holds beside this process's allocator."""
    used = (reading.process_bytes or 0) if own else reading.used_bytes
    return used - (reading.reserved_bytes or 0)


def check_readings(*readings: Snapshot, busy: Snapshot | None = None) -> None:
    """Raise ``MeasurementError`` unless the settled readings, in order, can size a budget.

    ``busy`` was read among them, while the allocator's cache was full.
    """
    first, last = readings[0], readings[-1]
    if first.process_bytes is not None and last.process_bytes is not None:
        return
    _check_counter_moves([*readings, busy] if busy else list(readings))
    for earlier, later in pairwise(readings):
        fall = outside_allocator(earlier) - outside_allocator(later)
        if fall > 0:
            message = _explain_fall(fall, earlier, later, last.free_bytes > first.free_bytes)
            raise MeasurementError(message, readings=(earlier, later))


def _check_counter_moves(readings: list[Snapshot]) -> None:
    least, *_, most = sorted(readings, key=lambda reading: reading.reserved_bytes or 0)
    change = (most.reserved_bytes or 0) - (least.reserved_bytes or 0)
    if change > _LEAST_VISIBLE_BYTES and len({each.free_bytes for each in readings}) == 1:
        raise MeasurementError(
            f"free memory never moved from {format_size(least.free_bytes)}, although what the "
            f"allocator holds changed by {format_size(change)}: either the backend's mem_get_info "
            "does not follow allocations, which `kvbudget check` would show, or the allocator's "
            "pages are unmapped, as in an engine's sleep mode",
            readings=(least, most),
        )


def _explain_fall(fall: int, earlier: Snapshot, later: Snapshot, net_rise: bool) -> str:
    # A snapshot drops an own usage that is below what the allocator holds.
    own_usage_vanished = earlier.process_bytes is not None and later.process_bytes is None
    if later.reserved_bytes and (own_usage_vanished or outside_allocator(later) < 0):
        return (
            f"the allocator counts {format_size(later.reserved_bytes)}, but the driver no longer "
            f"charges for {format_size(fall)} of it, so pages were unmapped beneath it, as by an "
            "engine's sleep mode; measure while that memory is mapped"
        )
    rise = later.free_bytes - earlier.free_bytes
    what = "free memory rose" if net_rise and rise == fall else "memory outside the allocator fell"
    return (
        f"{what} by {format_size(fall)} during the measurement (free: "
        f"{format_size(earlier.free_bytes)}, then {format_size(later.free_bytes)}), and this "
        "process's own usage is unknown. If another process released it, measure again once the "
        "device is steady, or start instances under kvbudget.startup_lock. If this one freed or "
        "unmapped it, do that before the baseline"
    )
