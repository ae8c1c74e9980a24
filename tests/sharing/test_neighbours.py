import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kvbudget
from kvbudget import GiB, MeasurementError, MiB, kv_budget
from kvbudget_fake import FakeDevice
from tests.core.instances import start

pytestmark = [pytest.mark.usefixtures("quick_gc"), pytest.mark.filterwarnings("ignore:kvbudget")]

HALF_A_GIB = {"weights": 256 * MiB, "spike": 128 * MiB, "raw": 128 * MiB}


def ascend(total_gib, **options):
    return FakeDevice(total_bytes=total_gib * GiB, allocator="ascend", **options)


@pytest.mark.parametrize("accounting", [True, False])
@pytest.mark.parametrize(
    ("total", "first_holds", "utilization", "extra", "expected"),
    [
        (64, 0, 0.9, 0, 57.1),
        (64, 25.6, 0.4, 0, 25.1),
        (32, 9.6, 0.3, 0, 9.1),
        (64, 25.6, 0.4, 25.6, -0.5),
    ],
)
def test_an_instance_gets_its_own_share_less_its_own_costs(
    accounting, total, first_holds, utilization, extra, expected
):
    device = ascend(total, process_accounting=accounting)
    device.neighbour().allocate(int(first_holds * GiB))
    measured = start(device, **HALF_A_GIB | {"weights": 256 * MiB + int(extra * GiB)})
    available = kv_budget(measured, utilization).available_bytes
    assert available == pytest.approx(expected * GiB, abs=3 * MiB)  # Ascend's padding.


@pytest.mark.parametrize("change", [3 * GiB, -GiB])
def test_with_process_accounting_a_disturbance_is_recorded_and_not_charged(change):
    device = ascend(64)
    other = device.neighbour()
    held = other.malloc(GiB)
    disturb = (lambda: other.malloc(change)) if change > 0 else (lambda: other.free(held))
    measured = start(device, **HALF_A_GIB, during=disturb)
    alone = start(ascend(64), **HALF_A_GIB)
    assert kv_budget(measured, 0.4).available_bytes == kv_budget(alone, 0.4).available_bytes
    assert (measured.method, measured.disturbance_bytes) == ("process", change)


@pytest.mark.parametrize(
    ("weights", "cause"),
    [(0, "free memory rose by 1.00 GiB"), (8 * GiB, "outside the allocator fell")],
)
def test_without_it_a_neighbour_that_leaves_is_an_error_with_both_readings(weights, cause):
    device = ascend(64, process_accounting=False)
    other = device.neighbour()
    other.malloc(GiB)
    with pytest.raises(MeasurementError, match=cause) as raised:
        start(device, weights=weights, during=other.close)
    earlier, later = raised.value.readings
    assert later.free_bytes - earlier.free_bytes == GiB


def test_without_it_equal_readings_are_fine():
    assert start(ascend(64, process_accounting=False), spike=GiB).consumed_bytes == 0


def test_without_it_a_neighbour_that_grows_is_charged_and_noted():
    """vllm-project/vllm#55827: a budget of 2.82 GiB fell to -3.21, with no word of the cause."""
    device = ascend(32, process_accounting=False)
    measured = start(device, during=lambda: device.neighbour().malloc(6 * GiB))
    with pytest.warns(RuntimeWarning, match="6.00 GiB charged .* other processes' growth"):
        budget = kv_budget(measured, 0.25)
    assert budget.available_bytes == 2 * GiB
    assert "other processes" in str(budget)


@pytest.mark.parametrize(("accounting", "notes"), [(True, 0), (False, 1)])
def test_a_neighbour_that_may_have_shrunk_unseen_is_noted(accounting, notes):
    device = ascend(64, process_accounting=accounting)
    other = device.neighbour()
    held = other.malloc(3 * GiB)
    measured = start(device, raw=3 * GiB, during=lambda: other.free(held))
    assert len(kv_budget(measured, 0.5).notes) == notes


def test_a_card_with_only_a_context_on_it_gets_no_note():
    device = ascend(64, process_accounting=False, context_bytes=512 * MiB)
    assert kv_budget(start(device, **HALF_A_GIB), 0.9).notes == ()


def test_the_budget_never_exceeds_what_is_physically_free():
    device = FakeDevice(total_bytes=64 * GiB)
    measured = start(device, spike=GiB, during=lambda: device.neighbour().malloc(30 * GiB))
    budget = kv_budget(measured, 0.9, reserves={"graphs": GiB})
    assert (budget.available_bytes, budget.limited_by) == (32 * GiB, "free_memory")
    assert "not physically free" in str(budget)
    assert kv_budget(measured, 0.9, free_bytes=20 * GiB).available_bytes == 19 * GiB


class Conductor:
    """Lets threads take one step at a time, in a given order and then one after another."""

    def __init__(self, order, count):
        self._order, self._active = list(order), list(range(count))
        self._changed = threading.Condition()
        self._choose()

    def _choose(self):
        turn = self._order.pop() if self._order else 0
        self._running = self._active[turn % len(self._active)] if self._active else None

    def wait(self, number):
        with self._changed:
            assert self._changed.wait_for(lambda: self._running == number, timeout=60)

    def give_way(self, number, *, finished=False):
        with self._changed:
            if finished:
                self._active.remove(number)
            self._choose()
            self._changed.notify_all()
        if not finished:
            self.wait(number)


def serve(card, instance, pause=lambda: None):
    """Start, allocate the whole budget, run a batch beside it, and perhaps exit."""
    device = card.neighbour()

    def batch():
        spike = device.allocate(instance["spike"])
        pause()
        device.release(spike)

    def profile_run():
        pause()
        device.malloc(instance["raw"])
        batch()
        pause()

    baseline = kvbudget.snapshot(device)
    pause()
    device.allocate(instance["weights"])
    pause()
    measured = kvbudget.profile(device, profile_run, baseline=baseline)
    pause()
    available = kv_budget(measured, instance["share"] / 64).available_bytes
    device.malloc(available)
    pause()
    batch()
    if instance["exits"]:
        device.close()
    return available


segments = st.integers(5, 1000).map(lambda count: count * 2 * MiB)
instances = st.fixed_dictionaries(
    {
        "share": st.sampled_from([6, 10, 15.5, 15.5]),
        "weights": segments,
        "spike": segments,
        "raw": st.integers(0, GiB),
        "exits": st.booleans(),
    }
)


@settings(max_examples=60)
@given(st.lists(instances, min_size=2, max_size=4), st.lists(st.integers(0, 3), min_size=40))
def test_in_any_interleaving_each_instance_gets_what_it_would_alone(group, order):
    def card():
        """Four of the largest shares, with their contexts and the first process, nearly fill it."""
        return FakeDevice(total_bytes=64 * GiB, context_bytes=400 * MiB)

    shared, conductor = card(), Conductor(order, len(group))

    def take_turns(number):
        conductor.wait(number)
        try:
            return serve(shared, group[number], lambda: conductor.give_way(number))
        finally:
            conductor.give_way(number, finished=True)

    with ThreadPoolExecutor(len(group)) as pool:
        together = list(pool.map(take_turns, range(len(group))))
    assert together == [serve(card(), instance) for instance in group]
