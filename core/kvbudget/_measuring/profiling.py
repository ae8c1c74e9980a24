"""Measuring a workload."""

from collections.abc import Callable, Coroutine, Generator, Mapping

import attrs

from kvbudget._errors import InputError, MeasurementError
from kvbudget._measuring.disturbance import check_readings
from kvbudget._measuring.peaks import watch_peaks
from kvbudget._measuring.readings import settle_device, snapshot
from kvbudget._profile import Profile
from kvbudget._records import Snapshot
from kvbudget._units import format_size
from kvbudget.protocols import Device


def profile(
    device: Device,
    workload: Callable[[], object],
    *,
    baseline: Snapshot | None = None,
    warmup: Callable[[], object] | None = None,
    labels: Mapping[str, str] | None = None,
) -> Profile:
    """Run ``workload`` and measure what this instance has taken since ``baseline``.

    Take the baseline before loading weights; without one, what is already loaded is not counted.
    ``warmup`` runs first: what it keeps is charged, but its peak is only reported. Exceptions
    from either pass through unchanged. Profiles may nest.

    Raises ``MeasurementError`` when another process has visibly disturbed device-wide readings.
    """
    if baseline is not None and not isinstance(baseline, Snapshot):
        raise InputError(f"the baseline must come from kvbudget.snapshot, not be {baseline!r}")
    before = snapshot(device)
    warmup_peak = None
    if warmup is not None:
        with watch_peaks(device) as peaks:
            _run(warmup)
        settle_device(device)
        if peaks.allocated_bytes is not None and before.allocated_bytes is not None:
            warmup_peak = max(0, peaks.allocated_bytes - before.allocated_bytes)
    with watch_peaks(device) as peaks:
        _run(workload)
    after = attrs.evolve(
        snapshot(device),
        peak_allocated_bytes=peaks.allocated_bytes,
        peak_reserved_bytes=peaks.reserved_bytes,
    )
    measured = Profile(
        baseline=baseline or before,
        before=before,
        after=after,
        warmup_peak_increase_bytes=warmup_peak,
        labels=labels or {},
    )
    check_readings(measured.baseline, before, after)
    if measured.method == "device" and (weights := measured.weights_bytes or 0) < 0:
        raise MeasurementError(
            f"allocated memory fell by {format_size(-weights)} between the baseline and the "
            "workload; take the baseline before anything is loaded",
            readings=(measured.baseline, before),
        )
    return measured


def _run(workload: Callable[[], object]) -> None:
    if not callable(workload):
        raise InputError(f"pass the function that runs the workload, not its result, {workload!r}")
    result = workload()
    if isinstance(result, Coroutine | Generator):
        result.close()
        raise InputError(
            "the workload is a coroutine or a generator, so it did not run; pass a plain function, "
            "such as lambda: asyncio.run(work())"
        )


def graph_cost(device: Device, capture: Callable[[], object]) -> int:
    """Run ``capture`` and return the bytes that its graphs hold, pools and driver memory alike.

    The graphs must outlive the measurement: keep them, or return them from ``capture``. Pass the
    result to ``kv_budget`` as a reserve.
    """
    # Entering a capture empties the cache, which would look like a saving had snapshot not done so.
    before = snapshot(device)
    graphs = capture()
    after = snapshot(device)
    del graphs
    check_readings(before, after)
    return max(0, Profile(baseline=before, before=before, after=after).consumed_bytes)
