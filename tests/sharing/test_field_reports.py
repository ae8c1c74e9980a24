"""Public bug reports, replayed on the fake with their own figures."""

import pytest

import kvbudget
from kvbudget import GiB, MiB, kv_budget, open_device
from kvbudget_fake import FakeDevice
from tests.core.instances import start

pytestmark = [pytest.mark.usefixtures("quick_gc"), pytest.mark.filterwarnings("ignore:kvbudget")]


def gib(figure):
    return round(figure * GiB)


def about(figure):
    return pytest.approx(gib(figure), abs=10 * MiB)


@pytest.mark.parametrize("accounting", ["true", "false"])
@pytest.mark.parametrize(
    ("card", "first", "second", "own"),
    [
        pytest.param("79.15GiB", 0.75, 0.2, 8.6, id="vllm-10533"),
        pytest.param("ascend-910b-64gb", 0.3, 0.3, 1.49, id="vllm-ascend-7308"),
        pytest.param("ascend-910b-64gb", 0.4, 0.4, 2.86, id="vllm-ascend-5917"),
    ],
)
def test_a_second_instance_gets_its_share(card, first, second, own, accounting):
    device = open_device(f"fake:{card},process_accounting={accounting}")
    total = device.mem_get_info()[1]
    device.neighbour().malloc(int(first * total))
    budget = kv_budget(start(device, weights=gib(own - 0.25), spike=gib(0.25)), second)
    assert budget.available_bytes == about(second * total / GiB - own)


@pytest.mark.parametrize("order", [1, -1])
def test_vllm_55827_two_models_started_together_get_what_they_get_in_sequence(order):
    first = open_device("fake:rtx-5090")
    share = 0.3 * 31.36
    budgets = {}

    def begin(device, wanted, during=lambda: None):
        measured = start(device, weights=gib(share - wanted), during=during)
        budgets[wanted] = kv_budget(measured, 0.3).available_bytes
        device.malloc(budgets[wanted])

    outer, inner = [4.72, 2.82][::order]
    begin(first, outer, during=lambda: begin(first.neighbour(), inner))
    assert budgets == {4.72: about(4.72), 2.82: about(2.82)}


def test_vllm_56830_free_memory_that_rises_falls_back_to_own_usage():
    device = open_device("fake:gb10")
    other = device.neighbour()
    other.malloc(device.mem_get_info()[0] - gib(82.94))
    measured = start(device, weights=GiB, during=other.close)
    assert measured.after.free_bytes > measured.baseline.free_bytes
    assert measured.consumed_bytes == GiB


def test_vllm_54122_and_54383_a_cold_start_gets_the_warm_budget():
    def budget_after_compiling(peak):
        device = open_device("fake:rtx-4090")
        baseline = kvbudget.snapshot(device)
        device.allocate(15 * GiB)
        measured = kvbudget.profile(
            device,
            lambda: device.release(device.allocate(gib(1.158))),
            baseline=baseline,
            warmup=lambda: device.release(device.allocate(peak)),
        )
        return kv_budget(measured, 0.9).available_bytes, measured.warmup_peak_increase_bytes

    assert budget_after_compiling(gib(2.158)) == (about(5.01), about(2.158))
    assert budget_after_compiling(0) == (about(5.01), 0)


def test_vllm_45178_graphs_that_share_a_pool_cost_one_pool():
    device = open_device("fake:b200")
    pool = device.create_pool()

    def capture_each_batch_size():
        for batch in range(50, 0, -1):
            device.release(device.allocate(batch * 20 * MiB, pool=pool))

    assert kvbudget.graph_cost(device, capture_each_batch_size) == 1000 * MiB


def test_sglang_36583_a_loaders_garbage_is_not_charged():
    device = open_device("fake:h100-80gb")

    class Temporary:
        def __init__(self):
            self.handle, self.cycle = device.allocate(gib(46.9)), self

        def __del__(self):
            device.release(self.handle)

    baseline = kvbudget.snapshot(device)
    Temporary()
    assert kvbudget.profile(device, lambda: None, baseline=baseline).consumed_bytes == 0


def test_sglang_18263_a_late_workspace_is_declared_as_a_reserve():
    device = open_device("fake:mi300x")
    budget = kv_budget(start(device, weights=60 * GiB), 0.97, reserves={"workspace": gib(51.75)})
    device.malloc(budget.available_bytes)
    device.malloc(gib(51.75))
    assert device.mem_get_info()[0] >= 5 * GiB


def test_vllm_2031_memory_outside_the_allocator_is_charged():
    device = FakeDevice(total_bytes=80 * GiB)
    budget = kv_budget(start(device, weights=gib(32.1), spike=GiB, raw=gib(5.5)), 0.9)
    device.malloc(budget.available_bytes)
    device.allocate(GiB)
    assert device.process_bytes() == 72 * GiB


def test_vllm_17117_memory_that_bypasses_the_counters_shows_in_the_drivers_view():
    device = open_device("fake:h100-80gb")
    weights = device.malloc(gib(19.51))
    awake = kvbudget.snapshot(device)
    device.free(weights)
    asleep = kvbudget.snapshot(device)
    assert asleep.allocated_bytes == awake.allocated_bytes
    assert awake.process_bytes - asleep.process_bytes == about(19.51)
