"""Measuring what a block of code takes, and what it keeps."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import attrs

from kvbudget._errors import KVBudgetError
from kvbudget._measuring.peaks import watch_peaks
from kvbudget._measuring.readings import snapshot
from kvbudget._profile import Profile
from kvbudget._registry.devices import open_device
from kvbudget.protocols import Device
from kvbudget.testing._following import Line, follow, reports_events
from kvbudget.testing._watcher import Differ


class MemoryGuardError(KVBudgetError, AssertionError):
    """Guarded code took too much memory, leaked, or never ran."""


@attrs.frozen(kw_only=True)
class Use:
    used_bytes: int
    leaked_bytes: int
    whole_device: bool


class _HighWater:
    """The most that the process has held, above where it began, at the moments it was read."""

    def __init__(self, device: Device) -> None:
        self._differ = Differ(device)
        self._consumed = self._allocated = self.peak_bytes = 0

    def read(self, _line: Line) -> None:
        if change := self._differ.change():
            self._consumed += change.consumed_bytes
            self._allocated += change.weights_bytes or 0
            self.peak_bytes = max(self.peak_bytes, self._consumed, self._allocated)


@contextmanager
def measure_use(device: Device | None, results: list[Use]) -> Iterator[None]:
    """Append the block's use to ``results``, unless it raises."""
    device = open_device() if device is None else device
    before = snapshot(device)
    followed = reports_events(device) or before.peak_allocated_bytes is None
    high_water = _HighWater(device)
    with ExitStack() as stack:
        peaks = stack.enter_context(watch_peaks(device))
        if followed:
            stack.enter_context(follow(device, high_water.read))
        yield
    after = snapshot(device)
    kept = Profile(baseline=before, before=after, after=after)
    non_torch = max(0, kept.non_torch_bytes or 0)
    used = max(high_water.peak_bytes, kept.consumed_bytes)
    if not followed:
        # Tensors can grow inside segments that were already reserved, so both counters matter.
        reserved = (peaks.reserved_bytes or 0) - (before.reserved_bytes or 0)
        allocated = (peaks.allocated_bytes or 0) - (before.allocated_bytes or 0)
        used = max(reserved, allocated) + non_torch
    tensors = kept.weights_bytes
    leaked = kept.consumed_bytes if tensors is None else max(0, tensors) + non_torch
    results.append(
        Use(used_bytes=used, leaked_bytes=max(0, leaked), whole_device=kept.method == "device")
    )
