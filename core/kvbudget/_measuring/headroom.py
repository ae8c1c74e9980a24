"""How much must be free for a batch to run again.

That is more than the batch allocates. The allocator rounds and fragments, libraries take
workspaces outside it, and a tensor that the first run keeps can pin a segment that the next needs.
"""

from collections.abc import Callable
from typing import Any

from kvbudget._capabilities import supports
from kvbudget._measuring.baseline import idle_bytes
from kvbudget._measuring.disturbance import outside_allocator
from kvbudget._records import Snapshot
from kvbudget._units import MiB
from kvbudget.protocols import Capability

# A small and a large segment, which the least of temporaries can take.
_FIRST_SEGMENTS_BYTES = 22 * MiB


def headroom_bytes(start: Snapshot, busy: Snapshot, after: Snapshot, log: "EventLog | None") -> int:
    """``busy`` was read as the batch ended, and ``after``, with its peaks, once it had settled."""
    own = busy.process_bytes is not None and after.process_bytes is not None
    outside = max(0, outside_allocator(busy, own=own) - outside_allocator(after, own=own))
    transient = max(0, (after.peak_allocated_bytes or 0) - (after.allocated_bytes or 0))
    peaks = after.peak_reserved_bytes, after.peak_allocated_bytes, busy.reserved_bytes
    top = max(peak or 0 for peak in peaks)
    if log is None:
        # Counters do not show whether what was kept lies in segments that temporaries opened.
        growth = top - (start.reserved_bytes or 0)
        reopened = min(growth, _given_back(start, after, growth if transient else 0))
    else:
        reopened, observed = log.temporary_peaks()
        outside = max(outside, observed)
    inside = max(transient, reopened, top - (after.reserved_bytes or 0))
    kept = (after.allocated_bytes or 0) > (start.allocated_bytes or 0)
    if kept and (inside or _given_back(start, after, 0)):
        # What was kept may have taken the gaps that temporaries used, or opened those they used.
        inside += idle_bytes(start) + _FIRST_SEGMENTS_BYTES
    elif inside > transient and after.peak_allocated_bytes is not None:
        inside += _FIRST_SEGMENTS_BYTES  # The cache's own remainder changes which gap fits best.
    return inside + outside


def _given_back(start: Snapshot, after: Snapshot, unknown: int) -> int:
    first, last = start.released_bytes, after.released_bytes
    if first is None or last is None or last < first:
        return unknown
    return last - first + _FIRST_SEGMENTS_BYTES if last > first else 0


class _Change:
    """What one call took from the driver. It is ``kept`` while its allocation lives."""

    def __init__(self, reserved_bytes: int, outside_bytes: int) -> None:
        self.reserved_bytes, self.outside_bytes = reserved_bytes, outside_bytes
        self.kept = self.excluded = False


class EventLog:
    """Follows a device that reports each call, which shows exactly what the temporaries took."""

    def __init__(self, device: Any) -> None:
        self.refusals = 0
        self.changes: list[_Change] = []
        self._live: dict[object, _Change] = {}
        self._read_reserved, self._read_used = _reserved_reader(device), _usage_reader(device)
        self._reserved = self._read_reserved()
        self._outside = self._read_used() - self._reserved

    def note(self, event: Any) -> None:
        kind = event.kind
        if kind in ("reading", "close"):
            return
        self.refusals += kind == "refusal"
        if kind in ("release", "free") and (opened := self._live.pop(event.handle, None)):
            opened.kept = False
        reserved, outside = self._read_reserved(), self._outside
        if kind not in ("allocate", "release"):
            outside = self._read_used() - reserved
        if reserved == self._reserved and outside == self._outside:
            return
        change = _Change(reserved - self._reserved, outside - self._outside)
        self.changes.append(change)
        self._reserved, self._outside = reserved, outside
        if kind in ("allocate", "malloc"):
            self._live[event.handle], change.kept = change, True

    def exclude_since(self, position: int) -> None:
        """Let no level count that was reached since then, but for the present one."""
        for change in self.changes[position:-1]:
            change.excluded = True

    def temporary_peaks(self) -> tuple[int, int]:
        """The most that the temporaries held from the driver, in the allocator and outside it."""
        inside = outside = most_inside = most_outside = 0
        for change in self.changes:
            inside += min(0, change.reserved_bytes) if change.kept else change.reserved_bytes
            outside += min(0, change.outside_bytes) if change.kept else change.outside_bytes
            if not change.excluded:
                most_inside, most_outside = max(most_inside, inside), max(most_outside, outside)
        return most_inside, most_outside


def _reserved_reader(device: Any) -> Callable[[], int]:
    if supports(device, Capability.RESERVED):
        return lambda: int(device.reserved())
    if supports(device, Capability.ALLOCATOR_STATS):
        return lambda: int(device.allocator_stats().reserved_bytes)
    return lambda: 0


def _usage_reader(device: Any) -> Callable[[], int]:
    if supports(device, Capability.PROCESS_ACCOUNTING) and device.process_bytes() is not None:
        return lambda: int(device.process_bytes() or 0)
    return lambda: -int(device.mem_get_info()[0])  # Only its changes matter.
