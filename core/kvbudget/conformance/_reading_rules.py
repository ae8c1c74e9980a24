"""Promises about what a device says of itself."""

import os

from kvbudget._capabilities import supports
from kvbudget._errors import KVBudgetError
from kvbudget._records import DeviceInfo
from kvbudget._registry.devices import open_device
from kvbudget._units import MiB
from kvbudget.conformance._trial import Broken, Skipped, Trial, expect, rule
from kvbudget.protocols import Capability

# No device is this small, and the largest, counted in MiB, would be smaller.
_LEAST_PLAUSIBLE_TOTAL = 16 * MiB
_ABSENT_INDEX = 9999


@rule()
def memory_is_a_pair_of_integers(trial: Trial) -> None:
    reading = trial.device.mem_get_info()
    expect(
        isinstance(reading, tuple) and [type(figure) for figure in reading] == [int, int],
        f"mem_get_info gave {reading!r}",
    )


@rule()
def free_lies_between_zero_and_total(trial: Trial) -> None:
    free, total = trial.device.mem_get_info()
    expect(0 <= free <= total, f"free is {free} and total is {total}; the order is (free, total)")


@rule()
def sizes_are_in_bytes(trial: Trial) -> None:
    _, total = trial.device.mem_get_info()
    expect(total >= _LEAST_PLAUSIBLE_TOTAL, f"a total of {total} looks like a larger unit")


@rule(Capability.DESCRIPTION)
def description_matches_the_readings(trial: Trial) -> None:
    info, (_, total) = trial.device.describe(), trial.device.mem_get_info()
    expect(isinstance(info, DeviceInfo), f"describe gave {info!r}, not a DeviceInfo")
    # A data sheet's total may include the few percent that the driver keeps.
    expect(
        info.total_bytes is None or abs(info.total_bytes - total) <= total // 10,
        f"describe gives a total of {info.total_bytes}, and mem_get_info {total}",
    )


@rule(Capability.IDENTITY)
def identity_is_steady_text(trial: Trial) -> None:
    first, second = trial.device.identity(), trial.device.identity()
    expect(isinstance(first, str) and first != "", f"identity gave {first!r}")
    expect(first == second, f"identity gave {first!r}, then {second!r}")


@rule(Capability.PROCESS_ACCOUNTING)
def unknown_usage_is_none(trial: Trial) -> None:
    usage = trial.device.process_bytes([os.getpid() + 2**30])
    expect(usage is None, f"a process that does not exist uses {usage!r}")


@rule()
def absent_device_is_refused(trial: Trial) -> None:
    absent = f"{_backend_name(trial)}:{_ABSENT_INDEX}"
    try:
        open_device(absent)
    except KVBudgetError:
        return
    raise Broken(f"{absent} opened")


@rule(Capability.RAW_ALLOCATION)
def each_index_is_a_device_of_its_own(trial: Trial) -> None:
    other_name = _next_door(trial)
    try:
        other = Trial(open_device(other_name), other_name)
        before = other.free_bytes()
    except KVBudgetError as error:
        raise Skipped(f"there is no second device to compare with ({error})") from None
    if supports(trial.device, Capability.IDENTITY) and supports(other.device, Capability.IDENTITY):
        same = trial.device.identity() == other.device.identity()
        expect(not same, f"{other_name} has the same identity")
    with trial.raw(trial.size):
        fall = before - other.free_bytes()
    trial.expect_about(f"malloc here lowered the free memory of {other_name} by", fall, 0)


def _backend_name(trial: Trial) -> str:
    if trial.name is None:
        raise Skipped("the device was not opened by name")
    return trial.name.partition(":")[0]


def _next_door(trial: Trial) -> str:
    backend, index = _backend_name(trial), str(trial.name).partition(":")[2].strip()
    if not index.isdecimal():
        raise Skipped("the device was not chosen by its index")
    return f"{backend}:{0 if int(index) else 1}"


RULES = (
    memory_is_a_pair_of_integers,
    free_lies_between_zero_and_total,
    sizes_are_in_bytes,
    description_matches_the_readings,
    identity_is_steady_text,
    unknown_usage_is_none,
    absent_device_is_refused,
    each_index_is_a_device_of_its_own,
)
