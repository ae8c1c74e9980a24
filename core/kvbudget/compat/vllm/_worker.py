"""The body of a worker's ``determine_available_memory``."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager

from kvbudget._budget import Budget, Rule, kv_budget
from kvbudget._budget.terms import check_share
from kvbudget._errors import InputError, MeasurementError
from kvbudget._measuring.profiling import profile_each
from kvbudget._measuring.readings import snapshot
from kvbudget._measuring.running import call
from kvbudget._measuring.window import Window
from kvbudget._units import checked_bytes, format_size
from kvbudget.compat.vllm._snapshot import MemorySnapshot, as_reading, backend_of
from kvbudget.compat.vllm._tracking import WindowTracker, activated

_logger = logging.getLogger("kvbudget")


class MemoryProfilingError(MeasurementError, AssertionError):
    """A disturbed measurement, in the form that forks' tests expect."""


def determine_budget(
    init_snapshot: MemorySnapshot | Sequence[MemorySnapshot],
    profile_run: Callable[[], object],
    *,
    gpu_memory_utilization: float | None = None,
    requested_memory: float | None = None,
    graph_memory: int | Callable[[], int] = 0,
    reserves: Mapping[str, int] | None = None,
    warmup: Callable[[], object] | None = None,
    rule: Rule = "default",
    transient_bytes: int | None = None,
    margin_bytes: int | None = None,
) -> Budget:
    """Profile the loaded model and return the KV cache's budget, with every term.

    A worker that drives several chips passes a snapshot of each, and sizes for one chip. The
    instance's share is ``gpu_memory_utilization`` or ``requested_memory``. ``graph_memory`` is a
    reserve, or a function that estimates one after the profile run. The rest are as for
    ``kvbudget.profile`` and ``kvbudget.kv_budget``.
    """
    snapshots = list(init_snapshot) if isinstance(init_snapshot, Sequence) else [init_snapshot]
    if not snapshots:
        raise InputError("give a MemorySnapshot of each chip, not an empty list")
    devices = [backend_of(each) for each in snapshots]
    if (gpu_memory_utilization is None) == (requested_memory is None):
        raise InputError("give either gpu_memory_utilization or requested_memory, but not both")
    cap_bytes = None if requested_memory is None else int(requested_memory)
    check_share(rule, gpu_memory_utilization, cap_bytes)

    def tracked(windows: list[Window]) -> AbstractContextManager[None]:
        counted = [window for window in windows if window.watch]
        return activated(WindowTracker(snapshots[0].device_, counted) if counted else None)

    baselines = [as_reading(each) for each in snapshots]
    try:
        profiles = profile_each(devices, profile_run, baselines, warmup, surround=tracked)
    except MeasurementError as error:
        message = f"Error in memory profiling. {error}"
        raise MemoryProfilingError(message, readings=error.readings) from error
    if change := sum(each.disturbance_bytes or 0 for each in profiles):
        message = "Other processes' memory changed by %s, which is not charged"
        _logger.info(message, format_size(change))

    set_aside = Counter(reserves)
    set_aside["graphs"] += graph_memory() if callable(graph_memory) else graph_memory
    budget = kv_budget(
        profiles,
        gpu_memory_utilization,
        cap_bytes=cap_bytes,
        reserves={name: size for name, size in set_aside.items() if size},
        rule=rule,
        transient_bytes=transient_bytes,
        free_bytes=[snapshot(device, own_usage=False).free_bytes for device in devices],
        margin_bytes=margin_bytes,
    )
    unusual = budget.withheld_bytes or budget.notes
    _logger.log(logging.WARNING if unusual else logging.INFO, "%s", budget)
    return budget


def determine_available_memory(
    init_snapshot: MemorySnapshot | Sequence[MemorySnapshot],
    profile_run: Callable[[], object],
    *,
    gpu_memory_utilization: float | None = None,
    requested_memory: float | None = None,
    kv_cache_memory_bytes: int | None = None,
    graph_memory: int | Callable[[], int] = 0,
    reserves: Mapping[str, int] | None = None,
    warmup: Callable[[], object] | None = None,
    rule: Rule = "default",
    transient_bytes: int | None = None,
    margin_bytes: int | None = None,
) -> int:
    """Return the bytes that ``determine_budget`` leaves, negative in a shortfall.

    ``kv_cache_memory_bytes`` overrides the result; the model still runs once, to compile it.
    """
    if kv_cache_memory_bytes:
        call(profile_run)
        return checked_bytes(kv_cache_memory_bytes, "kv_cache_memory_bytes")
    return determine_budget(
        init_snapshot,
        profile_run,
        gpu_memory_utilization=gpu_memory_utilization,
        requested_memory=requested_memory,
        graph_memory=graph_memory,
        reserves=reserves,
        warmup=warmup,
        rule=rule,
        transient_bytes=transient_bytes,
        margin_bytes=margin_bytes,
    ).available_bytes
