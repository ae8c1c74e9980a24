"""vLLM 0.36's way of leaving a step, such as compiling, out of a measured peak."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar, Token
from importlib import import_module
from typing import Any

import attrs

from kvbudget._capabilities import require
from kvbudget._measuring.peaks import PeakWatch, reset_peaks
from kvbudget._measuring.window import Mark, Window
from kvbudget.compat.vllm._devices import backend_for
from kvbudget.protocols import Capability


class PeakTracker:
    """Resets the allocator's peak, and follows it but for the steps that are excluded."""

    def __init__(self, device: Any) -> None:
        self.device = device
        self.excluded_floor = 0
        self._backend = backend_for(device)
        require(self._backend, Capability.ALLOCATOR_STATS)
        reset_peaks(self._backend)

    def allocated_peak(self) -> int:
        """Return the peak since the last exclusion."""
        return int(self._backend.allocator_stats().peak_allocated_bytes)

    def exclude_since(self, peak_before: int) -> None:
        """Forget all that has happened since ``allocated_peak`` gave ``peak_before``."""
        self.excluded_floor = max(self.excluded_floor, peak_before)
        self._restart(peak_before)

    def peak(self) -> int:
        return max(self.excluded_floor, self.allocated_peak())

    def take_excluded_floor(self) -> int:
        """Return the highest peak from before an exclusion, and forget it."""
        floor, self.excluded_floor = self.excluded_floor, 0
        return floor

    def _restart(self, peak_before: int) -> None:
        reset_peaks(self._backend)


class WatchTracker(PeakTracker):
    """The tracker of ``memory_profiling``, whose peak outlasts a nested measurement."""

    def __init__(self, device: Any, watch: PeakWatch) -> None:
        self.device, self.excluded_floor, self._watch = device, 0, watch

    def allocated_peak(self) -> int:
        return self._watch.so_far().peak_allocated_bytes

    def _restart(self, peak_before: int) -> None:
        self._watch.restart()


class WindowTracker(PeakTracker):
    """The tracker of ``determine_budget``. An excluded step also leaves the physical limit."""

    def __init__(self, device: Any, windows: list[Window]) -> None:
        self.device, self.excluded_floor, self._windows = device, 0, windows
        self._marks: dict[int, list[Mark]] = {}

    def allocated_peak(self) -> int:
        marks = [window.mark() for window in self._windows]
        self._marks[peak := marks[0].stats.peak_allocated_bytes] = marks
        return peak

    def _restart(self, peak_before: int) -> None:
        marks = self._marks.get(peak_before)
        if marks is None:  # The caller read the peak elsewhere, so only that figure is known.
            first, *others = (window.mark() for window in self._windows)
            stats = attrs.evolve(first.stats, peak_allocated_bytes=self.excluded_floor)
            marks = [first._replace(stats=stats), *others]
        for window, mark in zip(self._windows, marks, strict=True):
            window.exclude_since(mark)


class _ActiveTracker:
    """A context variable that is vLLM's own wherever vLLM has one, since its compiler reads that.

    vLLM may be imported after this module, so the variable is looked up at each use.
    """

    name = "active_peak_tracker"

    def __init__(self) -> None:
        self._own: ContextVar[PeakTracker | None] = ContextVar(self.name, default=None)

    def get(self, *default: Any) -> Any:
        return self._variable().get(*default)

    def set(self, tracker: PeakTracker | None, /) -> Token[Any]:
        return self._variable().set(tracker)

    def reset(self, token: Token[Any], /) -> None:
        token.var.reset(token)

    def _variable(self) -> ContextVar[Any]:
        theirs = None
        if "vllm" in sys.modules:
            with suppress(ImportError):  # Older releases have no such module.
                theirs = getattr(import_module("vllm.utils.mem_utils"), self.name, None)
        return theirs if isinstance(theirs, ContextVar) else self._own


active_peak_tracker = _ActiveTracker()


@contextmanager
def activated(tracker: PeakTracker | None) -> Iterator[None]:
    token = active_peak_tracker.set(tracker)
    try:
        yield
    finally:
        active_peak_tracker.reset(token)
