"""Promises about the caching allocator and its counters."""

import warnings

from kvbudget._errors import DeviceOutOfMemoryError
from kvbudget._measuring.peaks import reset_peaks
from kvbudget._measuring.readings import snapshot
from kvbudget.conformance._driver_rules import IMPOSSIBLE_SIZE
from kvbudget.conformance._trial import Broken, Trial, expect, expect_error, holding, rule
from kvbudget.protocols import Capability

_COUNTED = (Capability.CACHED_ALLOCATION, Capability.ALLOCATOR_STATS)
_EMPTIED = (Capability.CACHED_ALLOCATION, Capability.EMPTY_CACHE)


@rule(Capability.RESERVED)
def reserved_memory_is_part_of_used_memory(trial: Trial) -> None:
    reserved, (free, total) = trial.device.reserved(), trial.device.mem_get_info()
    expect(
        type(reserved) is int and 0 <= reserved <= total - free,
        f"{reserved!r} bytes are reserved, of {total - free} in use",
    )


@rule(Capability.CACHED_ALLOCATION, Capability.RESERVED)
def reserved_memory_covers_allocations_and_comes_from_free(trial: Trial) -> None:
    free, reserved = trial.free_bytes(), trial.device.reserved()
    with trial.cached(trial.size):
        free_now, reserved_now = trial.free_bytes(), trial.device.reserved()
    expect(reserved_now >= trial.size, f"{reserved_now} bytes reserved hold {trial.size}")
    trial.expect_about("free memory fell by", free - free_now, reserved_now - reserved)


@rule(*_COUNTED)
def allocated_memory_follows_allocate_and_release(trial: Trial) -> None:
    before = trial.device.allocator_stats().allocated_bytes
    with trial.cached(trial.size):
        growth = trial.device.allocator_stats().allocated_bytes - before
    left = trial.device.allocator_stats().allocated_bytes - before
    trial.expect_about("allocated memory grew by", growth, trial.size, Broken)
    expect(left == 0, f"{left} bytes stayed allocated after release")


@rule(*_COUNTED, Capability.RESERVED)
def counters_agree(trial: Trial) -> None:
    with trial.cached(trial.size):
        stats, reserved = trial.device.allocator_stats(), trial.device.reserved()
    expect(stats.reserved_bytes == reserved, f"reserved gives {reserved}, beside {stats}")
    expect(
        stats.allocated_bytes <= stats.reserved_bytes
        and (stats.peak_reserved_bytes is None or stats.reserved_bytes <= stats.peak_reserved_bytes)
        and stats.allocated_bytes <= stats.peak_allocated_bytes,
        f"a counter exceeds its bound in {stats}",
    )


@rule(*_COUNTED)
def peak_outlives_release(trial: Trial) -> None:
    reset_peaks(trial.device)
    trial.cached(trial.size).close()
    stats = trial.device.allocator_stats()
    rise = stats.peak_allocated_bytes - stats.allocated_bytes
    expect(rise >= trial.size, f"a spike of {trial.size} bytes left a peak of {rise}")


@rule(*_COUNTED, Capability.PEAK_RESET)
def reset_sets_peaks_to_current_values(trial: Trial) -> None:
    with trial.cached(trial.size):
        trial.cached(trial.size).close()
        trial.settle()
        trial.device.reset_peaks()
        stats = trial.device.allocator_stats()
    expect(
        stats.peak_allocated_bytes == stats.allocated_bytes
        and stats.peak_reserved_bytes in (None, stats.reserved_bytes),
        f"a reset left {stats}; if the peak cannot be reset, leave out reset_peaks",
    )


@rule(*_EMPTIED)
def empty_cache_returns_released_memory_only(trial: Trial) -> None:
    before = snapshot(trial.device, settle=False, own_usage=False)
    with trial.cached(trial.size):
        taken = trial.size
        if before.allocated_bytes:  # A gap beside the process's tensors may serve the request.
            taken = min(taken, before.free_bytes - trial.free_bytes())
        held = trial.settled_free_bytes()
    trial.expect_about("emptying the cache returned", trial.settled_free_bytes() - held, taken)


@rule(Capability.CACHED_ALLOCATION)
def refused_allocation_is_out_of_memory_and_harmless(trial: Trial) -> None:
    with expect_error(DeviceOutOfMemoryError, "an impossible allocation"):
        trial.cached(IMPOSSIBLE_SIZE).close()
    trial.cached(trial.size).close()


@rule(*_EMPTIED, Capability.GRAPH_CAPTURE)
def graph_holds_its_pool_until_released(trial: Trial) -> None:
    size = trial.size
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Graph is empty")  # It launches no kernel.
        graph = trial.device.capture_graph(lambda: trial.cached(size).close())
    with holding(graph, trial.device.release_graph):
        held = trial.settled_free_bytes()
    # Measured at release, since a first capture also sets up streams and generators, which stay.
    trial.expect_about("releasing the graph returned", trial.settled_free_bytes() - held, size)


RULES = (
    reserved_memory_is_part_of_used_memory,
    reserved_memory_covers_allocations_and_comes_from_free,
    allocated_memory_follows_allocate_and_release,
    counters_agree,
    peak_outlives_release,
    reset_sets_peaks_to_current_values,
    empty_cache_returns_released_memory_only,
    refused_allocation_is_out_of_memory_and_harmless,
    graph_holds_its_pool_until_released,
)
