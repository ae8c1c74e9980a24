"""Measuring a workload."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any, overload

import attrs

from kvbudget._capabilities import supports
from kvbudget._errors import DeviceOutOfMemoryError, InputError
from kvbudget._measuring.baseline import (
    USUAL_FRAGMENTS_BYTES,
    check_same_device,
    correct_baseline,
    find_preloaded,
    idle_bytes,
    infer_baseline,
)
from kvbudget._measuring.disturbance import check_readings
from kvbudget._measuring.peaks import watch_peaks
from kvbudget._measuring.readings import snapshot
from kvbudget._measuring.running import call, call_with_threads
from kvbudget._measuring.window import Batch, Window, open_window
from kvbudget._profile import Profile
from kvbudget._records import MemoryLimits, Snapshot
from kvbudget.protocols import Capability, Device

Workload = Callable[[], object]
Surround = Callable[[list[Window]], AbstractContextManager[object]]


@overload
def profile(
    device: Device,
    workload: Workload,
    *,
    baseline: Snapshot | None = None,
    warmup: Workload | None = None,
    labels: Mapping[str, str] | None = None,
) -> Profile: ...
@overload
def profile(
    device: Sequence[Device],
    workload: Workload,
    *,
    baseline: Sequence[Snapshot] | None = None,
    warmup: Workload | None = None,
    labels: Mapping[str, str] | None = None,
) -> list[Profile]: ...
def profile(
    device: Device | Sequence[Device],
    workload: Callable[[], object],
    *,
    baseline: Snapshot | Sequence[Snapshot] | None = None,
    warmup: Callable[[], object] | None = None,
    labels: Mapping[str, str] | None = None,
) -> Profile | list[Profile]:
    """Run ``workload`` and measure what this instance has taken since ``baseline``.

    Take the baseline before loading weights; without one, all that the allocator holds is charged.
    ``warmup`` runs first: what it keeps is charged, but its peak is only reported. Exceptions
    from either pass through unchanged. Profiles may nest. A list of devices, with a list of their
    baselines, gives a list of profiles of the one run.

    Raises ``MeasurementError`` when the readings contradict one another, and
    ``DeviceOutOfMemoryError`` when the workload ran out of memory without raising.
    """
    if not isinstance(device, list | tuple):
        return profile_each([device], workload, [baseline], warmup, labels)[0]
    baselines = [None] * len(device) if baseline is None else baseline
    if not (device and isinstance(baselines, list | tuple) and len(baselines) == len(device)):
        raise InputError("give one or more devices, and a list with a baseline for each")
    return profile_each(device, workload, baselines, warmup, labels)


def profile_each(
    devices: Sequence[Any],
    workload: Workload,
    baselines: Sequence[Any],
    warmup: Workload | None,
    labels: Mapping[str, str] | None = None,
    surround: Surround = nullcontext,
) -> list[Profile]:
    """``surround`` makes a block for the workload to run in, which may exclude steps of it."""
    for baseline in baselines:
        if baseline is not None and not isinstance(baseline, Snapshot):
            raise InputError(f"the baseline must come from kvbudget.snapshot, not be {baseline!r}")
    starts = befores = [snapshot(device) for device in devices]
    for baseline, before in zip(baselines, befores, strict=True):
        check_same_device(baseline or before, before)
    warmup_peaks: list[int | None] = [None] * len(devices)
    if warmup is not None:
        warmup_peaks = _warm_up(devices, warmup, befores)
        starts = [snapshot(device, own_usage=False) for device in devices]
    batches, notes = _run(devices, workload, starts, surround)
    batches = _uncover_peaks(devices, workload, starts, batches, surround)
    return [
        _assemble(*each, notes=notes, labels=labels or {})
        for each in zip(devices, baselines, befores, warmup_peaks, batches, strict=True)
    ]


def _warm_up(devices: Sequence[Any], warmup: Workload, befores: list[Snapshot]) -> list[int | None]:
    with ExitStack() as stack:
        watched = [stack.enter_context(watch_peaks(device)) for device in devices]
        call_with_threads(warmup)
    return [
        None if peak is None else max(0, peak - (before.allocated_bytes or 0))
        for peak, before in zip((each.allocated_bytes for each in watched), befores, strict=True)
    ]


def _run(
    devices: Sequence[Any], workload: Workload, starts: list[Snapshot], surround: Surround
) -> tuple[list[Batch], list[str]]:
    with ExitStack() as stack:
        pairs = zip(devices, starts, strict=True)
        windows = [stack.enter_context(open_window(*pair)) for pair in pairs]
        with surround(windows):
            notes = call_with_threads(workload)
        return [window.finish() for window in windows], notes


def _uncover_peaks(
    devices: Sequence[Any],
    workload: Workload,
    starts: list[Snapshot],
    batches: list[Batch],
    surround: Surround,
) -> list[Batch]:
    """Where an earlier peak hides the batch's, fill memory up to it and run the batch again."""
    for start, batch in zip(starts, batches, strict=True):
        if batch.after.used_bytes - start.used_bytes > USUAL_FRAGMENTS_BYTES:
            return batches  # A second run might keep as much again.
    with ExitStack() as ballast:
        filled = False
        for device, batch in zip(devices, batches, strict=True):
            gap = (batch.peak_bound_bytes or 0) - (batch.after.allocated_bytes or 0)
            # The batch stayed within the gap, so it surely fits if twice the gap is free.
            fits = 0 < 2 * gap <= batch.after.free_bytes
            if fits and supports(device, Capability.CACHED_ALLOCATION):
                with suppress(DeviceOutOfMemoryError):
                    ballast.callback(device.release, device.allocate(gap))
                    filled = True
        if not filled:
            return batches
        again, _ = _run(devices, workload, [snapshot(each) for each in devices], surround)
    return [_without_ballast(*pair) for pair in zip(devices, again, strict=True)]


def _without_ballast(device: Any, batch: Batch) -> Batch:
    loaded, after = batch.after, snapshot(device)
    peak = loaded.peak_allocated_bytes
    if peak is not None:
        peak -= (loaded.allocated_bytes or 0) - (after.allocated_bytes or 0)
    after = attrs.evolve(after, peak_allocated_bytes=peak, peak_reserved_bytes=None)
    return batch._replace(after=after)


def _assemble(
    device: Any,
    given: Snapshot | None,
    before: Snapshot,
    warmup_peak: int | None,
    batch: Batch,
    *,
    notes: list[str],
    labels: Mapping[str, str],
) -> Profile:
    after = batch.after
    check_readings(given or before, before, after, busy=batch.busy)
    if given:
        preloaded, (baseline, remarks) = 0, correct_baseline(given, before, after)
    else:
        baseline, (preloaded, remarks) = infer_baseline(before), find_preloaded(before)
    cached = 0
    if not supports(device, Capability.EMPTY_CACHE):
        transient = (after.peak_allocated_bytes or 0) - (after.allocated_bytes or 0)
        cached = max(0, min(transient, idle_bytes(after) - idle_bytes(baseline)))
    return Profile(
        baseline=baseline,
        before=before,
        after=after,
        warmup_peak_increase_bytes=warmup_peak,
        headroom_bytes=batch.headroom_bytes,
        cached_bytes=cached,
        preloaded_bytes=preloaded,
        peak_bound_bytes=batch.peak_bound_bytes,
        limits=device.memory_limits() if supports(device, Capability.LIMITS) else MemoryLimits(),
        notes=[*remarks, *notes],
        labels=labels,
    )


def graph_cost(device: Device, capture: Callable[[], object]) -> int:
    """Run ``capture`` and return the bytes that its graphs hold, pools and driver memory alike.

    The graphs must outlive the measurement: keep them, or return them from ``capture``. Pass the
    result to ``kv_budget`` as a reserve.
    """
    # Entering a capture empties the cache, which would look like a saving had snapshot not done so.
    before = snapshot(device)
    graphs = call(capture)
    after = snapshot(device)
    del graphs
    check_readings(before, after)
    return max(0, Profile(baseline=before, before=before, after=after).consumed_bytes)
