"""Peaks over a block of code, right although blocks nest and a device has one peak counter."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from kvbudget._capabilities import supports
from kvbudget._measuring.hooks import calling_first
from kvbudget._records import AllocatorStats
from kvbudget.protocols import Capability, Device


class Peaks:
    """The allocator's highest levels in a block, once it has ended. None if they are not known.

    Where the counter cannot be reset, an earlier and higher peak hides the block's own.
    ``bound_bytes`` is then that earlier peak, and otherwise equals ``allocated_bytes``.
    """

    def __init__(self) -> None:
        self.allocated_bytes: int | None = None
        self.reserved_bytes: int | None = None
        self.bound_bytes: int | None = None


class PeakWatch:
    """Keeps what a device's peak counters showed each time that they were about to be reset."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self.restart()

    def restart(self, *earlier: AllocatorStats) -> None:
        """Forget every peak so far, apart from those of ``earlier``."""
        reset_peaks(self._device)
        self._start: AllocatorStats = self._device.allocator_stats()
        # Some counters, such as MLX's, are reset to zero and not to the present level.
        self._seen = [*earlier, self._start]

    def record(self, *_: object) -> None:
        # The device may hold its own lock as it calls this, so this takes none.
        self._seen.append(self._device.allocator_stats())

    def so_far(self) -> AllocatorStats:
        """Return the present counters, with the highest peaks since the start."""
        self.record()
        seen = self._seen[:]
        reserved = [each.peak_reserved_bytes for each in seen if each.peak_reserved_bytes]
        return AllocatorStats(
            allocated_bytes=seen[-1].allocated_bytes,
            reserved_bytes=seen[-1].reserved_bytes,
            peak_allocated_bytes=max(each.peak_allocated_bytes for each in seen),
            peak_reserved_bytes=max(reserved, default=seen[-1].peak_reserved_bytes),
        )

    def fill(self, peaks: Peaks) -> None:
        start, now = self._start, self.so_far()
        peaks.bound_bytes = now.peak_allocated_bytes
        peaks.allocated_bytes = _unless_left_over(
            now.peak_allocated_bytes, start.peak_allocated_bytes, start.allocated_bytes
        )
        peaks.reserved_bytes = _unless_left_over(
            now.peak_reserved_bytes, start.peak_reserved_bytes, start.reserved_bytes
        )


def _unless_left_over(peak: int | None, first_peak: int | None, first_level: int) -> int | None:
    """A peak that stood above the level at the start, and never rose, is not the block's."""
    return None if peak is None or first_level < peak == first_peak else peak


_lock = threading.RLock()
_open_watches: set[PeakWatch] = set()


def reset_peaks(device: Any) -> None:
    """Reset the peaks, if the device can, without losing them for the blocks being watched."""
    if not supports(device, Capability.PEAK_RESET):
        return
    with _lock:
        # Two device objects may share one counter, so every open watch is brought up to date.
        for watch in _open_watches:
            watch.record()
        device.reset_peaks()


@contextmanager
def open_watch(device: Any) -> Iterator[PeakWatch]:
    """A watch that outlasts kvbudget's own resets. The device must have allocator statistics."""
    with _lock:
        watch = PeakWatch(device)
        _open_watches.add(watch)
    try:
        yield watch
    finally:
        with _lock:
            _open_watches.remove(watch)


def outlasting_any_reset(device: Any, watch: PeakWatch) -> AbstractContextManager[None]:
    if supports(device, Capability.RESET_NOTICE):
        noticing: AbstractContextManager[None] = device.before_reset(watch.record)
        return noticing
    if supports(device, Capability.PEAK_RESET) and isinstance(getattr(device, "__dict__", 0), dict):
        return calling_first(device, "reset_peaks", watch.record)
    return nullcontext()


@contextmanager
def watch_peaks(device: Device) -> Iterator[Peaks]:
    """Watch a block; the object yielded then has its ``allocated_bytes`` and ``reserved_bytes``."""
    peaks = Peaks()
    if not supports(device, Capability.ALLOCATOR_STATS):
        yield peaks
        return
    with open_watch(device) as watch, outlasting_any_reset(device, watch):
        yield peaks
        watch.fill(peaks)
