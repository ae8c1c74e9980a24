"""vLLM's two profilers."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

from kvbudget._capabilities import why_missing
from kvbudget._errors import CapabilityError
from kvbudget._measuring.peaks import Peaks, open_watch, reset_peaks
from kvbudget._measuring.readings import settle_device, snapshot
from kvbudget.compat.vllm._devices import backend_for
from kvbudget.compat.vllm._formats import format_gib
from kvbudget.compat.vllm._snapshot import (
    MemorySnapshot,
    backend_of,
    blank_like,
    own_growth,
)
from kvbudget.compat.vllm._tracking import WatchTracker, activated
from kvbudget.protocols import Capability


@dataclass(repr=False)
class MemoryProfilingResult:
    """Bytes, filled in when the ``memory_profiling`` block ends."""

    non_kv_cache_memory: int = 0
    torch_peak_increase: int = 0
    non_torch_increase: int = 0
    total_consumed: int = 0
    transient_peak_headroom: int = 0
    weights_memory: int = 0
    before_create: MemorySnapshot = field(default_factory=MemorySnapshot)
    profile_time: float = 0.0

    def __post_init__(self) -> None:
        self.before_profile = blank_like(self.before_create)
        self.after_profile = blank_like(self.before_create)

    def __repr__(self) -> str:
        sizes = {
            "Total non KV cache memory": self.non_kv_cache_memory,
            "torch peak memory increase": self.torch_peak_increase,
            "total consumed (from mem_get_info)": self.total_consumed,
            "weights memory": self.weights_memory,
        }
        listed = "; ".join(f"{name}: {format_gib(size)}GiB" for name, size in sizes.items())
        return f"Memory profiling takes {self.profile_time:.2f} seconds. {listed}."


@contextmanager
def memory_profiling(
    baseline_snapshot: MemorySnapshot, weights_memory: int = 0
) -> Iterator[MemoryProfilingResult]:
    """Measure the block as vLLM does, but leave out other processes where the driver can tell.

    Like vLLM's, it leaves the judging of the readings to its caller.
    """
    device = backend_of(baseline_snapshot)
    if reason := why_missing(device, Capability.ALLOCATOR_STATS):
        raise CapabilityError(
            f"memory_profiling needs the allocator_stats capability, which the device lacks "
            f"({reason}); use determine_available_memory(..., transient_bytes=N) instead"
        )
    result = MemoryProfilingResult(before_create=baseline_snapshot, weights_memory=weights_memory)
    before, after = result.before_profile, result.after_profile
    settle_device(device)
    with open_watch(device) as watch:
        tracker = WatchTracker(baseline_snapshot.device_, watch)
        before.measure()
        before.torch_peak = before.torch_allocated  # As a reset leaves it, where there is one.
        with activated(tracker):
            yield result
        settle_device(device)
        after.measure()
        after.torch_peak = tracker.peak()
        watch.fill(peaks := Peaks())
    if peaks.allocated_bytes is None:
        warnings.warn(
            "kvbudget: the device's peak cannot be reset and the block stayed below an earlier "
            "one, which is charged instead; determine_budget can measure past it",
            RuntimeWarning,
            stacklevel=3,
        )

    device_growth = baseline_snapshot.free_memory - after.free_memory
    growth = own_growth(baseline_snapshot, after)
    result.total_consumed = device_growth if growth is None else growth
    others = device_growth - result.total_consumed
    result.non_torch_increase = after.non_torch_memory - baseline_snapshot.non_torch_memory - others
    result.torch_peak_increase = after.torch_peak - before.torch_peak
    result.transient_peak_headroom = after.torch_peak - after.torch_allocated
    result.non_kv_cache_memory = result.total_consumed + result.transient_peak_headroom
    result.profile_time = after.timestamp - before.timestamp


class DeviceMemoryProfiler:
    """Sets ``consumed_memory`` to what a block, such as loading weights, left allocated."""

    def __init__(self, device: Any = None) -> None:
        self.device = device
        self._backend: Any = None

    def current_memory_usage(self) -> float:
        """Return the allocator's figure; without one, this process's or else the device's."""
        if self._backend is None:
            self._backend = backend_for(self.device)
        reading = snapshot(self._backend)
        reset_peaks(self._backend)
        figures = (reading.allocated_bytes, reading.process_bytes, reading.used_bytes)
        return next(figure for figure in figures if figure is not None)

    def __enter__(self) -> Self:
        self.initial_memory = self.current_memory_usage()
        return self

    def __exit__(self, exc_type: object, exc_val: object, exc_tb: object) -> None:
        if exc_type is None:  # After a device fault, a reading would raise and hide it.
            self.final_memory = self.current_memory_usage()
            self.consumed_memory = self.final_memory - self.initial_memory
