"""Promises about memory taken straight from the driver."""

from concurrent.futures import ThreadPoolExecutor

from kvbudget._errors import DeviceError, DeviceOutOfMemoryError
from kvbudget.conformance._trial import Broken, Skipped, Trial, expect, expect_error, holding, rule
from kvbudget.protocols import Capability

# Far past the total, because some drivers spill into host memory before they refuse.
IMPOSSIBLE_SIZE = 2**50
_ROUNDS = 8


@rule(Capability.RAW_ALLOCATION)
def malloc_lowers_free_memory_and_not_the_total(trial: Trial) -> None:
    free, total = trial.device.mem_get_info()
    with trial.raw(trial.size):
        free_now, total_now = trial.device.mem_get_info()
    expect(total_now == total, f"the total went from {total} to {total_now}")
    trial.expect_about("free memory fell by", free - free_now, trial.size)


@rule(Capability.RAW_ALLOCATION)
def free_returns_all_that_malloc_took(trial: Trial) -> None:
    before = trial.free_bytes()
    for _ in range(_ROUNDS):
        trial.raw(trial.size // 2).close()
    trial.expect_about("malloc and free left behind", before - trial.free_bytes(), 0)


@rule(Capability.RAW_ALLOCATION, Capability.RESERVED)
def malloc_bypasses_the_cache(trial: Trial) -> None:
    before = trial.device.reserved()
    with trial.raw(trial.size):
        growth = trial.device.reserved() - before
    expect(growth == 0, f"reserved memory grew by {growth} bytes")


@rule(Capability.RAW_ALLOCATION)
def malloc_reaches_this_device_from_any_thread(trial: Trial) -> None:
    before = trial.free_bytes()
    with ThreadPoolExecutor(1) as thread:
        handle = thread.submit(trial.device.malloc, trial.size).result()
    with holding(handle, trial.device.free):
        trial.expect_about("free memory fell by", before - trial.free_bytes(), trial.size)


@rule(Capability.RAW_ALLOCATION)
def refused_malloc_is_out_of_memory_and_harmless(trial: Trial) -> None:
    with expect_error(DeviceOutOfMemoryError, "an impossible malloc"):
        trial.raw(IMPOSSIBLE_SIZE).close()
    trial.raw(trial.size).close()


@rule(Capability.RAW_ALLOCATION)
def double_free_is_refused(trial: Trial) -> None:
    handle = trial.device.malloc(trial.size)
    trial.device.free(handle)
    with expect_error(DeviceError, "a second free"):
        trial.device.free(handle)


@rule(Capability.RAW_ALLOCATION, Capability.PROCESS_ACCOUNTING)
def own_usage_follows_malloc(trial: Trial) -> None:
    with trial.raw(trial.size):
        before = trial.device.process_bytes()
        with trial.raw(trial.size):
            after = trial.device.process_bytes()
    if before is None or after is None:
        raise Skipped("the driver does not recognise this process")
    trial.expect_about("own usage grew by", after - before, trial.size, Broken)


RULES = (
    malloc_lowers_free_memory_and_not_the_total,
    free_returns_all_that_malloc_took,
    malloc_bypasses_the_cache,
    malloc_reaches_this_device_from_any_thread,
    refused_malloc_is_out_of_memory_and_harmless,
    double_free_is_refused,
    own_usage_follows_malloc,
)
