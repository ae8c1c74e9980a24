"""The body of a worker's ``determine_available_memory``."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from kvbudget import rules
from kvbudget._budget import Rule, kv_budget
from kvbudget._errors import InputError, MeasurementError
from kvbudget._measuring.profiling import profile
from kvbudget._measuring.readings import snapshot
from kvbudget._records import Snapshot
from kvbudget._units import MiB, checked_bytes, format_size
from kvbudget.compat.vllm._snapshot import MemorySnapshot, as_reading, backend_of

_logger = logging.getLogger("kvbudget")
# What an emptied cache can still hold unused, beside the workspaces of library handles.
_USUAL_FRAGMENTS = 64 * MiB


class MemoryProfilingError(MeasurementError, AssertionError):
    """A disturbed measurement, in the form that forks' tests expect."""


def determine_available_memory(
    init_snapshot: MemorySnapshot,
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
) -> int:
    """Profile the loaded model and return the bytes for the KV cache, negative in a shortfall.

    The instance's share is ``gpu_memory_utilization`` or ``requested_memory``.
    ``kv_cache_memory_bytes`` overrides the result; the model still runs once, to compile it.
    ``graph_memory`` is a reserve, or a function that estimates one after the profile run. The rest
    are as for ``kvbudget.profile`` and ``kvbudget.kv_budget``.
    """
    if kv_cache_memory_bytes:
        profile_run()
        return checked_bytes(kv_cache_memory_bytes, "kv_cache_memory_bytes")
    device: Any = backend_of(init_snapshot)
    baseline = as_reading(init_snapshot)
    if (gpu_memory_utilization is None) == (requested_memory is None):
        raise InputError("give either gpu_memory_utilization or requested_memory, but not both")
    if gpu_memory_utilization is not None:
        requested_memory = rules.requested(baseline.total_bytes, gpu_memory_utilization)
    try:
        measured = profile(device, profile_run, baseline=baseline, warmup=warmup)
    except MeasurementError as error:
        message = f"Error in memory profiling. {error}"
        raise MemoryProfilingError(message, readings=error.readings) from error
    if measured.disturbance_bytes:
        change = format_size(measured.disturbance_bytes)
        _logger.info("Other processes' memory changed by %s, which is not charged", change)

    set_aside = Counter(reserves)
    set_aside["graphs"] += graph_memory() if callable(graph_memory) else graph_memory
    set_aside["cached at the baseline"] += _idle_cache(baseline)
    budget = kv_budget(
        measured,
        cap_bytes=int(requested_memory or 0),
        reserves={name: size for name, size in set_aside.items() if size},
        rule=rule,
        transient_bytes=transient_bytes,
        free_bytes=snapshot(device, own_usage=False).free_bytes,
    )
    _logger.log(logging.WARNING if budget.withheld_bytes else logging.INFO, "%s", budget)
    return budget.available_bytes


def _idle_cache(baseline: Snapshot) -> int:
    """Memory cached at the baseline is later reused or released, and so hides as much growth."""
    idle = (baseline.reserved_bytes or 0) - (baseline.allocated_bytes or 0)
    if idle <= _USUAL_FRAGMENTS:
        return 0
    _logger.warning(
        "%s was cached at the first snapshot, and is charged; empty the cache before taking it",
        format_size(idle),
    )
    return idle
