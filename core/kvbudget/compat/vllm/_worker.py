"""The body of a worker's ``determine_available_memory``."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from kvbudget._budget import Rule, kv_budget
from kvbudget._errors import MeasurementError
from kvbudget._measuring.profiling import profile
from kvbudget._units import checked_bytes, format_size
from kvbudget.compat.vllm._snapshot import MemorySnapshot, as_reading, backend_of

_logger = logging.getLogger("kvbudget")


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
    try:
        measured = profile(device, profile_run, baseline=as_reading(init_snapshot), warmup=warmup)
    except MeasurementError as error:
        message = f"Error in memory profiling. {error}"
        raise MemoryProfilingError(message, readings=error.readings) from error
    if measured.disturbance_bytes:
        change = format_size(measured.disturbance_bytes)
        _logger.info("Other processes' memory changed by %s, which is not charged", change)
    graphs = graph_memory() if callable(graph_memory) else graph_memory
    budget = kv_budget(
        measured,
        gpu_memory_utilization,
        cap_bytes=None if requested_memory is None else int(requested_memory),
        reserves={**({"graphs": graphs} if graphs else {}), **(reserves or {})},
        rule=rule,
        transient_bytes=transient_bytes,
    )
    _logger.log(logging.WARNING if budget.withheld_bytes else logging.INFO, "%s", budget)
    return budget.available_bytes
