from unittest.mock import MagicMock

import attrs
import pytest

import kvbudget
from kvbudget import Capability, GiB, MiB
from kvbudget_fake import FakeDevice
from tests.core.instances import start

pytestmark = pytest.mark.usefixtures("quick_gc")


@pytest.fixture
def device():
    return FakeDevice(total_bytes=24 * GiB)


def spike(device, nbytes):
    device.release(device.allocate(nbytes))


@pytest.mark.parametrize("accounting", [True, False])
def test_a_profile_tells_each_kind_of_memory_apart(accounting):
    device = FakeDevice(total_bytes=24 * GiB, process_accounting=accounting)
    device.malloc(512 * MiB)
    device.neighbour().malloc(3 * GiB)
    measured = start(device, weights=512 * MiB, spike=GiB, raw=256 * MiB)
    assert measured.weights_bytes == 512 * MiB
    assert measured.peak_increase_bytes == measured.transient_bytes == GiB
    assert measured.non_torch_bytes == 256 * MiB
    assert measured.consumed_bytes == 768 * MiB
    assert measured.neighbour_bytes == (3 * GiB if accounting else None)
    assert measured.method == ("process" if accounting else "device")


def test_what_the_workload_keeps_is_consumed_and_not_transient(device):
    measured = start(device, spike=GiB, kept=100 * MiB)
    assert (measured.consumed_bytes, measured.transient_bytes) == (100 * MiB, GiB)
    assert measured.peak_increase_bytes == GiB + 100 * MiB


def test_a_peak_before_the_workload_does_not_count(device):
    baseline = kvbudget.snapshot(device)
    spike(device, 8 * GiB)
    measured = kvbudget.profile(device, lambda: spike(device, GiB), baseline=baseline)
    assert (measured.transient_bytes, measured.consumed_bytes) == (GiB, 0)


def test_the_workloads_exception_passes_through_unchanged(device):
    error = KeyError("the workload's own")

    def workload():
        device.inject_fault("allocator_stats")
        raise error

    with pytest.raises(KeyError) as raised:
        kvbudget.profile(device, workload)
    assert raised.value is error
    assert error.__context__ is None


def test_nested_profiles_each_see_their_own_peak(device):
    inner = []

    def outer_workload():
        spike(device, 4 * GiB)
        inner.append(kvbudget.profile(device, lambda: spike(device, GiB)))

    assert kvbudget.profile(device, outer_workload).transient_bytes == 4 * GiB
    assert inner[0].transient_bytes == GiB


def test_a_baseline_of_another_device_is_refused(device):
    baseline = kvbudget.snapshot(FakeDevice(total_bytes=GiB))
    with pytest.raises(kvbudget.MeasurementError, match="take the baseline on the device"):
        kvbudget.profile(device, lambda: None, baseline=baseline)


def test_a_device_with_only_mem_get_info_gives_none_and_then_a_budget():
    class Bare:
        free = 8 * GiB

        def mem_get_info(self):
            return self.free, 8 * GiB

    device = Bare()
    measured = kvbudget.profile(device, lambda: setattr(device, "free", 6 * GiB))
    assert measured.consumed_bytes == 2 * GiB
    assert {measured.weights_bytes, measured.transient_bytes, measured.non_torch_bytes} == {None}
    with pytest.raises(kvbudget.CapabilityError, match=r"allocator_stats.*transient_bytes="):
        kvbudget.kv_budget(measured, 0.5)
    assert kvbudget.kv_budget(measured, 0.5, transient_bytes=GiB).available_bytes == GiB


def test_own_usage_below_what_the_allocator_holds_is_unknown():
    class InContainer(FakeDevice):
        def process_bytes(self, pids=None):
            return 0

    measured = start(InContainer(total_bytes=24 * GiB), weights=16 * GiB)
    assert (measured.method, measured.consumed_bytes) == ("device", 16 * GiB)


def test_numpys_integers_become_ints():
    numpy = pytest.importorskip("numpy")
    reading = kvbudget.Snapshot(free_bytes=numpy.int64(1), total_bytes=numpy.uint64(2))
    assert type(reading.free_bytes) is type(reading.total_bytes) is int


async def never_runs():
    pass


@pytest.mark.parametrize(
    ("mistake", "fix"),
    [
        (lambda device: kvbudget.snapshot("fake:0"), "open_device"),
        (lambda device: kvbudget.profile(device, never_runs), "plain function"),
        (lambda device: kvbudget.profile(device, None), "pass the function"),
        (lambda device: kvbudget.profile(device, pytest.fail, baseline=0.9), "kvbudget.snapshot"),
        (lambda device: kvbudget.kv_budget(kvbudget.snapshot(device), 0.9), "kvbudget.profile"),
        (lambda device: kvbudget.kv_budget(start(device), 0.9, reserves=GiB), "named"),
    ],
)
def test_an_ordinary_mistake_names_its_fix(device, mistake, fix):
    with pytest.raises(kvbudget.InputError, match=fix):
        mistake(device)


def test_a_mock_has_no_capabilities():
    assert kvbudget.capabilities(MagicMock()) == frozenset()


def test_the_fake_has_every_capability(device):
    assert kvbudget.capabilities(device) == set(Capability)


def test_records_are_frozen(device):
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        kvbudget.snapshot(device).free_bytes = 0


def test_graph_cost_is_right_although_capturing_empties_the_cache():
    device = FakeDevice(total_bytes=24 * GiB, graph_bytes=6 * MiB)
    spike(device, 4 * GiB)
    cost = kvbudget.graph_cost(device, lambda: device.capture_graph(lambda: spike(device, GiB)))
    assert cost == GiB + 6 * MiB
