"""Making sure that a baseline leaves nothing of this instance uncharged."""

import attrs

from kvbudget._errors import MeasurementError
from kvbudget._measuring.disturbance import outside_allocator
from kvbudget._records import Snapshot
from kvbudget._units import GiB, MiB, format_size

# What an emptied cache can still hold, such as the workspaces of library handles.
USUAL_FRAGMENTS_BYTES = 64 * MiB
# A context takes about half a GiB, and communicators and libraries less than the rest of this.
_LARGEST_RUNTIME_BYTES = 2 * GiB


def check_same_device(baseline: Snapshot, reading: Snapshot) -> None:
    if baseline.total_bytes != reading.total_bytes:
        which = f"a device with {baseline.total_bytes} bytes, but this has {reading.total_bytes}"
    elif baseline.identity and reading.identity and baseline.identity != reading.identity:
        which = f"the device {baseline.identity!r}, but this is {reading.identity!r}"
    else:
        return
    raise MeasurementError(
        f"the baseline is of {which}; take the baseline on the device that is profiled",
        readings=(baseline, reading),
    )


def infer_baseline(before: Snapshot) -> Snapshot:
    """Work out what a baseline would have read, had one been taken before anything was loaded."""
    held = before.reserved_bytes or 0
    if held > before.used_bytes:
        raise MeasurementError(
            f"the allocator holds {format_size(held)}, but the device has only "
            f"{format_size(before.used_bytes)} in use: either its pages are unmapped, as in an "
            "engine's sleep mode, or mem_get_info does not follow allocations",
            readings=(before, before),
        )
    return _without(before, before.allocated_bytes or 0, held, 0)


def find_preloaded(before: Snapshot) -> tuple[int, list[str]]:
    """Without a baseline: what the process holds outside the allocator, if more than a runtime."""
    outside = outside_allocator(before, own=True)
    if outside <= _LARGEST_RUNTIME_BYTES:
        return 0, []
    if before.reserved_bytes is not None:
        return outside, []
    # With no allocator this may be host memory, where own usage includes the program itself.
    return 0, [
        f"this process already held {format_size(outside)}, which is not charged, as the device "
        "cannot tell weights from the rest; take a baseline before loading them"
    ]


def correct_baseline(
    baseline: Snapshot, before: Snapshot, after: Snapshot
) -> tuple[Snapshot, list[str]]:
    """Take out what the process held at the baseline and may have freed or reused since.

    Such memory makes room for as much of this instance, which the readings would then not show.
    """
    outside = 0
    if baseline.process_bytes is not None and after.process_bytes is not None:
        known = (each for each in (baseline, before, after) if each.process_bytes is not None)
        levels = [outside_allocator(each, own=True) for each in known]
        outside = levels[0] - min(levels)
    freed = _freed_bytes(baseline, before, after)
    idle = max(0, idle_bytes(baseline) - idle_bytes(after))
    hidden = (freed or 0) + idle + outside
    notes = []
    if freed is None and (held := _held_bytes(baseline)) > USUAL_FRAGMENTS_BYTES:
        notes.append(
            f"{format_size(held)} was already allocated at the baseline, and the budget is too "
            "large by any of it that was freed since, which this device does not count"
        )
    if hidden <= USUAL_FRAGMENTS_BYTES:
        return baseline, notes
    notes.append(
        f"{format_size(hidden)} that this process held at the baseline may have been freed or "
        "reused since, and is charged; release it and empty the cache before taking the baseline"
    )
    return _without(baseline, freed or 0, (freed or 0) + idle, outside), notes


def idle_bytes(reading: Snapshot) -> int:
    """What the allocator holds unused, or zero if that is not known."""
    if reading.reserved_bytes is None or reading.allocated_bytes is None:
        return 0
    return max(0, reading.reserved_bytes - reading.allocated_bytes)


def _held_bytes(reading: Snapshot) -> int:
    return (reading.reserved_bytes or 0) - idle_bytes(reading)


def _freed_bytes(baseline: Snapshot, before: Snapshot, after: Snapshot) -> int | None:
    """The most that can have been freed of the baseline's allocations, or None if unknown."""
    held = _held_bytes(baseline)
    fall = held - min(_held_bytes(before), _held_bytes(after))
    first, last = baseline.released_bytes, before.released_bytes
    # The count can be reset, and does not say whose blocks it counted.
    if first is not None and last is not None and first <= last:
        return min(held, max(last - first, fall))
    return held if fall > USUAL_FRAGMENTS_BYTES else None


def _without(reading: Snapshot, allocated: int, reserved: int, outside: int) -> Snapshot:
    """The reading as it would have been, had the process not held so much."""
    if not (reserved or outside):
        return reading

    def less(figure: int | None, nbytes: int) -> int | None:
        return None if figure is None else max(0, figure - nbytes)

    return attrs.evolve(
        reading,
        free_bytes=min(reading.total_bytes, reading.free_bytes + reserved + outside),
        allocated_bytes=less(reading.allocated_bytes, allocated),
        reserved_bytes=less(reading.reserved_bytes, reserved),
        process_bytes=less(reading.process_bytes, reserved + outside),
    )
