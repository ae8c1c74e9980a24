"""What is watched on one device while a batch runs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import attrs

from kvbudget._capabilities import supports
from kvbudget._errors import DeviceOutOfMemoryError
from kvbudget._measuring.headroom import EventLog, headroom_bytes
from kvbudget._measuring.peaks import Peaks, PeakWatch, open_watch, outlasting_any_reset
from kvbudget._measuring.readings import snapshot, thorough
from kvbudget._records import AllocatorStats, Snapshot
from kvbudget.protocols import Capability


class Batch(NamedTuple):
    """``busy`` was read as the batch ended, and ``after`` once the device had settled.

    ``after`` has the batch's own peaks. If they are hidden, ``peak_bound_bytes`` is above them.
    """

    busy: Snapshot
    after: Snapshot
    headroom_bytes: int
    peak_bound_bytes: int | None


class Mark(NamedTuple):
    """A moment in a window, back to which a step can be excluded."""

    stats: AllocatorStats
    position: int
    refusals: int


class Window:
    def __init__(
        self, device: Any, start: Snapshot, watch: PeakWatch | None, log: EventLog | None
    ) -> None:
        self.device, self.watch = device, watch
        self._start, self._log = start, log
        self._excused_refusals = self._refusals()

    def mark(self) -> Mark:
        assert self.watch is not None
        position = len(self._log.changes) if self._log else 0
        return Mark(stats=self.watch.so_far(), position=position, refusals=self._refusals())

    def exclude_since(self, mark: Mark) -> None:
        """Treat what ran since the mark as a warm-up: only what it keeps is charged."""
        assert self.watch is not None
        if supports(self.device, Capability.EMPTY_CACHE):
            self.device.empty_cache()
        self.watch.restart(mark.stats)
        self._excused_refusals += self._refusals() - mark.refusals
        if self._log:
            self._log.exclude_since(mark.position)

    def finish(self) -> Batch:
        if supports(self.device, Capability.SYNCHRONIZE):
            self.device.synchronize()
        if self._refusals() > self._excused_refusals:
            raise DeviceOutOfMemoryError(
                "the workload ran out of memory, in another thread or where it caught the error, "
                "so part of it was not measured; if that is a search for the largest size, such "
                "as autotuning, run it beforehand or as the warm-up"
            )
        # Emptying the cache also frees workspaces that lie outside the allocator, as Ascend's do.
        busy = snapshot(self.device, settle=False)
        peaks = Peaks()
        if self.watch:
            self.watch.fill(peaks)
        after = attrs.evolve(
            snapshot(self.device),
            peak_allocated_bytes=peaks.allocated_bytes,
            peak_reserved_bytes=peaks.reserved_bytes,
        )
        return Batch(
            busy=busy,
            after=after,
            headroom_bytes=headroom_bytes(self._start, busy, after, self._log),
            peak_bound_bytes=peaks.bound_bytes if peaks.allocated_bytes is None else None,
        )

    def _refusals(self) -> int:
        if self._log:
            return self._log.refusals
        return (self.device.allocator_stats().refusals or 0) if self.watch else 0


@contextmanager
def open_window(device: Any, start: Snapshot) -> Iterator[Window]:
    """``start`` is a settled reading from just before."""
    with ExitStack() as stack:
        watch = log = None
        if supports(device, Capability.ALLOCATOR_STATS):
            watch = stack.enter_context(open_watch(device))
            stack.enter_context(outlasting_any_reset(device, watch))
        if thorough.get() and supports(device, Capability.OBSERVATION):
            log = EventLog(device)
            stack.enter_context(device.observe(log.note))
        yield Window(device, start, watch, log)
