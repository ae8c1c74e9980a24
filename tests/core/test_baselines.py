"""A baseline that could hide memory is charged or refused, and errors name the true cause."""

import pytest

import kvbudget
from kvbudget import GiB, MeasurementError, kv_budget
from kvbudget_fake import FakeDevice
from tests.core.instances import load, spike
from tests.core.unlike_cuda import ResettablePeak

pytestmark = pytest.mark.usefixtures("quick_gc")
either_method = pytest.mark.parametrize("accounting", [True, False])
either_rule = pytest.mark.parametrize("rule", ["default", "additive"])


def left_of_half(device, baseline, **options):
    measured = kvbudget.profile(device, lambda: spike(device, GiB), baseline=baseline)
    return kv_budget(measured, 0.5, **options).available_bytes / GiB


def test_another_card_of_the_same_size_is_refused_before_the_run():
    baseline = kvbudget.snapshot(kvbudget.open_device("fake:0"))
    with pytest.raises(MeasurementError, match="take the baseline on the device"):
        kvbudget.profile(kvbudget.open_device("fake:1"), pytest.fail, baseline=baseline)


@either_method
@either_rule
def test_without_a_baseline_loaded_weights_are_charged(accounting, rule):
    device = FakeDevice(80 * GiB, context_bytes=GiB // 2, process_accounting=accounting)
    device.allocate(30 * GiB)
    assert left_of_half(device, None, rule=rule) == 9


@either_rule
def test_without_a_baseline_weights_outside_the_allocator_are_charged(rule):
    device = FakeDevice(80 * GiB)
    device.malloc(30 * GiB)
    assert left_of_half(device, None, rule=rule) == 9


@either_method
def test_without_a_baseline_or_counters_what_is_in_use_is_noted(accounting):
    without = ["allocator_stats", "reserved"]
    device = FakeDevice(80 * GiB, without=without, process_accounting=accounting)
    device.malloc(30 * GiB)
    with pytest.warns(RuntimeWarning, match="30.00 GiB"):
        left_of_half(device, None, transient_bytes=0)


@either_method
@either_rule
@pytest.mark.parametrize("weights_gib", [4, 10, 16])
def test_memory_held_at_the_baseline_and_freed_since_is_charged(accounting, rule, weights_gib):
    device = FakeDevice(80 * GiB, process_accounting=accounting)
    earlier_model = device.allocate(10 * GiB)
    baseline = kvbudget.snapshot(device)
    device.release(earlier_model)
    device.empty_cache()
    device.allocate(weights_gib * GiB)
    with pytest.warns(RuntimeWarning, match="10.00 GiB that this process held at the baseline"):
        assert left_of_half(device, baseline, rule=rule) == 39 - weights_gib


def test_memory_held_at_the_baseline_and_kept_is_not_charged(recwarn):
    device = FakeDevice(80 * GiB)
    device.allocate(10 * GiB)
    assert left_of_half(device, load(device, 16 * GiB)) == 23
    assert not recwarn


def test_raw_memory_held_at_the_baseline_and_freed_since_is_charged():
    device = FakeDevice(80 * GiB)
    buffers = device.malloc(10 * GiB)
    baseline = load(device, 16 * GiB)
    device.free(buffers)
    with pytest.warns(RuntimeWarning, match="held at the baseline"):
        assert left_of_half(device, baseline) == 23


def test_a_gap_at_the_baseline_that_the_weights_fill_is_charged():
    device = FakeDevice(80 * GiB)
    spike(device, 10 * GiB)
    device.allocate(2 * GiB)
    with pytest.warns(RuntimeWarning, match="held at the baseline"):
        assert left_of_half(device, load(device, 8 * GiB)) == 31


@pytest.mark.parametrize(("weights_gib", "note"), [(4, "is charged"), (12, "does not count")])
def test_a_device_that_counts_no_releases_charges_a_fall_and_notes_the_rest(weights_gib, note):
    device = ResettablePeak()
    earlier_model = device.allocate(10 * GiB)
    baseline = kvbudget.snapshot(device)
    device.release(earlier_model)
    device.allocate(weights_gib * GiB)
    with pytest.warns(RuntimeWarning, match=note):
        assert left_of_half(device, baseline) == {4: 11, 12: 13}[weights_gib]


class StuckCounter(FakeDevice):
    def mem_get_info(self):
        return 70 * GiB, 80 * GiB


@pytest.mark.parametrize("weights", [0, 4 * GiB, 16 * GiB])
def test_a_counter_that_never_moves_is_named(weights):
    device = StuckCounter(80 * GiB, process_accounting=False)
    with pytest.raises(MeasurementError, match=r"never moved.*mem_get_info") as raised:
        left_of_half(device, load(device, weights))
    assert "process" not in str(raised.value)


def test_own_usage_stands_in_for_a_counter_that_never_moves():
    device = StuckCounter(80 * GiB)
    measured = kvbudget.profile(device, lambda: None, baseline=load(device, 16 * GiB))
    assert (measured.consumed_bytes, kv_budget(measured, 0.5).free_bytes) == (16 * GiB, 64 * GiB)


class Sleeper(FakeDevice):
    """vLLM's sleep mode unmaps pages, and torch's counters stay as they were."""

    unmapped = 0

    def mem_get_info(self):
        free, total = super().mem_get_info()
        return free + self.unmapped, total

    def process_bytes(self, pids=None):
        return super().process_bytes(pids) - self.unmapped


@pytest.mark.parametrize(("accounting", "neighbour"), [(True, 0), (True, 30 * GiB), (False, 0)])
@pytest.mark.parametrize("asleep_from", ["before", "during"])
def test_unmapped_pages_are_named(accounting, neighbour, asleep_from):
    device = Sleeper(80 * GiB, context_bytes=GiB // 2, process_accounting=accounting)
    if neighbour:
        device.neighbour().malloc(neighbour)
    baseline = load(device, 20 * GiB)
    device.unmapped = 19 * GiB if asleep_from == "before" else 0
    with pytest.raises(MeasurementError, match=r"unmapped.*sleep mode") as raised:
        kvbudget.profile(device, lambda: setattr(device, "unmapped", 19 * GiB), baseline=baseline)
    assert "process" not in str(raised.value)


def test_an_instance_can_start_beside_one_that_sleeps_in_the_same_process():
    device = Sleeper(80 * GiB)
    device.allocate(20 * GiB)
    device.unmapped = 20 * GiB
    assert left_of_half(device, load(device, 16 * GiB)) == 23
    with pytest.raises(MeasurementError, match="sleep mode"):
        left_of_half(device, None)
