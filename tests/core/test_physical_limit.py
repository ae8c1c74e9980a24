"""A budget leaves room for its own batch, and obeys each limit that the device has."""

import pytest

import kvbudget
from kvbudget import GiB, MemoryLimits, MiB, kv_budget
from kvbudget_fake import FakeDevice
from tests.core.instances import load, spike, start
from tests.core.unlike_cuda import CountersOnly

pytestmark = pytest.mark.usefixtures("quick_gc")
either_view = pytest.mark.parametrize("kind", [FakeDevice, CountersOnly])


def budget_that_survives(device, batch, utilization=1.0):
    measured = kvbudget.profile(device, batch, baseline=load(device, 8 * GiB))
    budget = kv_budget(measured, utilization)
    device.allocate(budget.available_bytes)
    batch()
    return budget


@either_view
def test_fragmentation_is_left_room_and_not_charged_to_the_share(kind):
    device = kind(24 * GiB)

    def batch():
        spike(device, 3 * GiB)
        for handle in device.allocate(100 * MiB), device.allocate(3 * GiB):
            device.release(handle)

    budget = budget_that_survives(device, batch, 0.9)
    assert (budget.available_bytes, budget.limited_by) == (10 * GiB - 22 * MiB, "free_memory")
    assert budget.costs == {"consumed": 8 * GiB, "transient": 3 * GiB + 100 * MiB}


@either_view
@pytest.mark.parametrize("kept_bytes", [64 * MiB, 3 * GiB, 4 * GiB])
def test_a_kept_tensor_that_pins_the_batchs_segment(kind, kept_bytes):
    device, kept = kind(24 * GiB), []

    def batch():
        spike(device, 4 * GiB)
        kept[:] = kept or [device.allocate(kept_bytes)]

    assert 8 * GiB - 22 * MiB <= budget_that_survives(device, batch).available_bytes <= 8 * GiB


@either_view
def test_what_a_workload_only_loads_is_not_set_aside_twice(kind):
    device = kind(24 * GiB)
    measured = kvbudget.profile(device, lambda: device.allocate(16 * GiB))
    assert kv_budget(measured, 1.0).available_bytes == 8 * GiB


@pytest.mark.parametrize("accounting", [True, False])
def test_a_passing_workspace_adds_to_the_cached_peak(accounting):
    device = FakeDevice(24 * GiB, process_accounting=accounting)

    def batch():
        spike(device, 2 * GiB)
        device.free(device.malloc(5 * GiB))

    assert budget_that_survives(device, batch).available_bytes == 9 * GiB


@pytest.mark.parametrize("accounting", [True, False])
def test_a_workspace_that_goes_with_the_cache_is_seen_before_it_does(accounting):
    class WithWorkspaces(CountersOnly):
        """As Ascend's are under TASK_QUEUE_ENABLE=2."""

        workspace = None

        def operator(self):
            self.workspace = self.workspace or self.malloc(5 * GiB)

        def empty_cache(self):
            if self.workspace:
                self.workspace = self.free(self.workspace)
            super().empty_cache()

    device = WithWorkspaces(24 * GiB, process_accounting=accounting)
    assert budget_that_survives(device, device.operator).available_bytes == 11 * GiB


def test_a_warm_ups_fragments_and_workspaces_are_not_set_aside():
    device = FakeDevice(24 * GiB)

    def compile_model():
        spike(device, 9 * GiB)
        device.free(device.malloc(9 * GiB))

    measured = kvbudget.profile(device, lambda: spike(device, GiB), warmup=compile_model)
    assert kv_budget(measured, 1.0).available_bytes == 23 * GiB


@either_view
def test_a_cache_that_cannot_be_emptied_is_charged_once(kind):
    device = kind(24 * GiB, without=["empty_cache"])
    budget = budget_that_survives(device, lambda: spike(device, 2 * GiB))
    assert budget.available_bytes == 14 * GiB


def limited(**limits):
    class Limited(FakeDevice):
        def memory_limits(self):
            return MemoryLimits(**limits)

    return start(Limited(24 * GiB), weights=4 * GiB, spike=GiB, raw=GiB)


def test_the_allocators_cap_is_a_limit_and_is_named():
    budget = kv_budget(limited(most_reserved_bytes=12 * GiB), 0.9, reserves={"graphs": GiB})
    assert (budget.available_bytes, budget.limited_by) == (6 * GiB, "allocator_limit")
    assert "memory fraction" in str(budget)
    assert kv_budget(limited(most_reserved_bytes=12 * GiB), 0.25).limited_by == "request"


def test_torchs_memory_fraction_reaches_the_budget():
    torch = pytest.importorskip("torch")
    from kvbudget_fake import emulate

    with emulate(device := FakeDevice(24 * GiB)):
        torch.cuda.set_per_process_memory_fraction(0.5)
        assert budget_that_survives(device, lambda: spike(device, GiB)).available_bytes == 3 * GiB


@pytest.mark.parametrize(("asked", "left_gib"), [(None, 16), (GiB, 16), (3 * GiB, 15)])
def test_the_larger_margin_stays_free(asked, left_gib):
    budget = kv_budget(limited(margin_bytes=2 * GiB), 1.0, margin_bytes=asked)
    assert budget.available_bytes == left_gib * GiB
