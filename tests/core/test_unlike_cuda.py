"""Devices whose counters are not CUDA's."""

from unittest.mock import Mock

import pytest

import kvbudget
from kvbudget import GiB, kv_budget
from kvbudget.compat.vllm import MemorySnapshot, memory_profiling
from kvbudget.conformance import check_device
from tests.core.instances import load, spike
from tests.core.unlike_cuda import (
    IdleReset,
    LastingPeak,
    PeakResetToZero,
    ResettablePeak,
    UsedAndFree,
)

pytestmark = pytest.mark.usefixtures("quick_gc")


def profile_after_loading(device, loader_gib):
    baseline = load(device, 4 * GiB)
    spike(device, loader_gib * GiB)
    batch = Mock(side_effect=lambda: spike(device, 2 * GiB))
    return kvbudget.profile(device, batch, baseline=baseline), batch.call_count


@pytest.mark.parametrize("kind", [LastingPeak, IdleReset, ResettablePeak, PeakResetToZero])
@pytest.mark.parametrize("loader_gib", [0, 1, 9])
def test_the_batchs_own_peak_is_found(kind, loader_gib):
    device = kind()
    measured, runs = profile_after_loading(device, loader_gib)
    assert (measured.transient_bytes, device.used) == (2 * GiB, 4 * GiB)
    assert kv_budget(measured, 1.0).available_bytes == 26 * GiB
    assert runs == (2 if loader_gib > 2 and kind in (LastingPeak, IdleReset) else 1)


def test_a_peak_that_stays_hidden_is_unknown_and_its_bound_is_charged():
    measured, runs = profile_after_loading(LastingPeak(), 20)
    assert (measured.transient_bytes, runs) == (None, 1)
    with pytest.warns(RuntimeWarning, match="cannot be reset"):
        assert kv_budget(measured, 1.0).available_bytes == 8 * GiB
    assert kv_budget(measured, 1.0, transient_bytes=2 * GiB).available_bytes == 26 * GiB


def test_a_batch_that_keeps_memory_is_not_run_twice():
    device = LastingPeak()
    spike(device, 9 * GiB)
    assert kvbudget.profile(device, lambda: device.allocate(GiB)).consumed_bytes == device.used


@pytest.mark.filterwarnings("ignore:kvbudget. the device's peak")
@pytest.mark.parametrize(("loader_gib", "peak_gib"), [(1, 2), (9, 9)])
def test_the_drop_in_never_gives_less_than_the_peak(loader_gib, peak_gib):
    device = LastingPeak()
    spike(device, loader_gib * GiB)
    with memory_profiling(MemorySnapshot(device=device)) as result:
        spike(device, 2 * GiB)
    assert result.torch_peak_increase == result.transient_peak_headroom == peak_gib * GiB


@pytest.mark.parametrize("kind", [UsedAndFree, LastingPeak, ResettablePeak, PeakResetToZero])
def test_each_conforms_and_plays_sequences(kind):
    results = check_device(kind())
    assert [each for each in results if each.outcome == "failed"] == []
    assert results[-1].outcome == "passed"
