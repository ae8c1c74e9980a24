"""Peaks over a block of code, right although blocks nest and a device has one peak counter."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kvbudget._capabilities import supports
from kvbudget.protocols import Capability, Device


class Peaks:
    """The allocator's highest levels in a block, once it has ended. None without statistics."""

    def __init__(self) -> None:
        self.allocated_bytes: int | None = None
        self.reserved_bytes: int | None = None


_lock = threading.RLock()
_open_watches: dict[Peaks, Any] = {}


def _record_peaks(peaks: Peaks) -> None:
    stats = _open_watches[peaks].allocator_stats()
    peaks.allocated_bytes = max(peaks.allocated_bytes or 0, stats.peak_allocated_bytes)
    peaks.reserved_bytes = max(peaks.reserved_bytes or 0, stats.peak_reserved_bytes)


def reset_peaks(device: Any) -> None:
    """Reset the device's peaks without losing them for the blocks that are being watched."""
    with _lock:
        # Two device objects may share one counter, so every open watch is brought up to date.
        for peaks in _open_watches:
            _record_peaks(peaks)
        device.reset_peaks()


@contextmanager
def watch_peaks(device: Device) -> Iterator[Peaks]:
    """Watch a block; the object yielded then has its ``allocated_bytes`` and ``reserved_bytes``."""
    peaks = Peaks()
    if not supports(device, Capability.ALLOCATOR_STATS):
        yield peaks
        return
    with _lock:
        reset_peaks(device)
        _open_watches[peaks] = device
    try:
        yield peaks
        with _lock:
            _record_peaks(peaks)
    finally:
        with _lock:
            del _open_watches[peaks]
