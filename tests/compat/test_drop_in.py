"""The drop-in on the fake. test_real_vllm.py compares it with vLLM's own code."""

import copy
import pickle
from unittest.mock import Mock

import pytest

import kvbudget
from kvbudget import GiB, MiB
from kvbudget.compat import vllm as compat
from kvbudget.compat.vllm import MemorySnapshot, determine_available_memory, memory_profiling
from kvbudget_fake import FakeDevice

pytestmark = pytest.mark.usefixtures("quick_gc")


@pytest.fixture
def device():
    with kvbudget.use_device(FakeDevice(total_bytes=64 * GiB)) as chosen:
        yield chosen


def spike(device, nbytes=GiB):
    return lambda: device.release(device.allocate(nbytes))


@pytest.mark.parametrize("neighbour_bytes", [0, 5 * GiB])
def test_memory_profiling_measures_this_process_alone(device, neighbour_bytes):
    baseline = MemorySnapshot()
    with compat.DeviceMemoryProfiler() as loading:
        device.allocate(512 * MiB)
    with memory_profiling(baseline, weights_memory=loading.consumed_memory) as result:
        spike(device)()
        device.malloc(256 * MiB)
        device.neighbour().malloc(neighbour_bytes)
        kvbudget.profile(device, lambda: None)
    assert (result.weights_memory, result.total_consumed) == (512 * MiB, 768 * MiB)
    assert (result.torch_peak_increase, result.non_torch_increase) == (GiB, 256 * MiB)
    assert result.non_kv_cache_memory == GiB + 768 * MiB
    assert result.after_profile.free_memory == device.mem_get_info()[0]


def test_a_field_that_a_fork_overwrites_counts(device):
    baseline = MemorySnapshot()
    device.malloc(GiB)
    baseline.free_memory -= 256 * MiB
    with memory_profiling(baseline) as result:
        pass
    assert result.total_consumed == 768 * MiB


def test_made_up_snapshots_need_no_device():
    later, earlier = (MemorySnapshot(free_memory=free, auto_measure=False) for free in (5, 3))
    assert (later - earlier).free_memory == 2
    assert compat.MemoryProfilingResult(before_create=earlier).after_profile.free_memory == 0


def test_snapshots_of_two_devices_cannot_be_subtracted(device):
    with pytest.raises(ValueError, match="same device"):
        MemorySnapshot() - MemorySnapshot(device="fake:l4")


def test_a_snapshot_can_be_copied_and_sent_to_another_process(device):
    taken = MemorySnapshot(device=device)
    assert repr(pickle.loads(pickle.dumps(taken))) == repr(taken)
    assert copy.copy(taken).device_ is copy.deepcopy(taken).device_ is device


def test_under_emulation_torchs_names_and_none_mean_the_fake():
    torch = pytest.importorskip("torch")
    from kvbudget_fake import emulate

    with emulate(FakeDevice(total_bytes=8 * GiB)):
        names = [None, 0, "cuda:0", torch.device("cuda:0")]
        snapshots = [MemorySnapshot(device=name) for name in names]
        assert {each.device_ for each in snapshots} == {torch.device("cuda:0")}
        assert {each.total_memory for each in snapshots} == {8 * GiB}


@pytest.mark.parametrize(
    ("options", "expected_gib"),
    [
        ({"gpu_memory_utilization": 0.5}, 21),
        ({"requested_memory": 32.0 * GiB, "rule": "additive"}, 21),
        ({"gpu_memory_utilization": 0.5, "graph_memory": 2 * GiB}, 19),
        ({"gpu_memory_utilization": 0.5, "graph_memory": lambda: GiB, "reserves": {"a": GiB}}, 19),
        ({"gpu_memory_utilization": 0.125}, -3),
        ({"gpu_memory_utilization": 0.5, "kv_cache_memory_bytes": 40 * GiB}, 40),
    ],
)
def test_the_workers_budget(device, options, expected_gib):
    baseline, profile_run = MemorySnapshot(), Mock(side_effect=spike(device))
    device.allocate(10 * GiB)
    assert determine_available_memory(baseline, profile_run, **options) == expected_gib * GiB
    profile_run.assert_called_once_with()


def test_a_neighbour_that_arrives_while_graphs_are_measured_limits_the_budget(device, caplog):
    def graph_memory():
        device.neighbour().malloc(40 * GiB)
        return GiB

    options = {"gpu_memory_utilization": 0.9, "graph_memory": graph_memory}
    assert determine_available_memory(MemorySnapshot(), spike(device), **options) == 22 * GiB
    assert "not physically free" in caplog.text


def test_memory_cached_at_the_baseline_does_not_inflate_the_budget(device, caplog):
    spike(device, 8 * GiB)()
    baseline = MemorySnapshot()
    device.allocate(16 * GiB)
    assert (
        determine_available_memory(baseline, spike(device), requested_memory=32 * GiB) == 15 * GiB
    )
    assert "empty the cache" in caplog.text


@pytest.mark.parametrize("options", [{}, {"gpu_memory_utilization": 90}])
def test_a_bad_share_is_refused_before_the_profile_run(device, options):
    with pytest.raises(kvbudget.InputError, match="utilization"):
        determine_available_memory(MemorySnapshot(), pytest.fail, **options)


def test_a_disturbed_measurement_is_also_the_assertion_that_forks_expect():
    device = FakeDevice(total_bytes=64 * GiB, process_accounting=False)
    other = device.neighbour()
    other.malloc(GiB)
    baseline = MemorySnapshot(device=device)
    with pytest.raises(AssertionError, match="Error in memory profiling") as raised:
        determine_available_memory(baseline, other.close, gpu_memory_utilization=0.5)
    assert isinstance(raised.value, kvbudget.MeasurementError)
    assert len(pickle.loads(pickle.dumps(raised.value)).readings) == 2


def test_a_device_without_counters_gives_none_and_says_how_to_go_on():
    device = FakeDevice(total_bytes=8 * GiB, without=["allocator_stats", "reserved"])
    baseline = MemorySnapshot(device=device)
    with compat.DeviceMemoryProfiler(device) as loading:
        device.malloc(GiB)
    assert (baseline.torch_peak, (baseline - baseline).torch_memory) == (None, None)
    assert loading.consumed_memory == GiB
    with pytest.raises(kvbudget.CapabilityError, match="transient_bytes="):
        memory_profiling(baseline).__enter__()
    options = {"gpu_memory_utilization": 0.5, "transient_bytes": GiB}
    assert determine_available_memory(baseline, lambda: None, **options) == 2 * GiB


@pytest.mark.parametrize(
    ("card", "cached_gib", "released"),
    [("gb10", 110, True), ("gb10", 9, False), ("h200", 130, False)],
)
def test_the_cache_is_released_only_under_pressure_on_unified_memory(card, cached_gib, released):
    device = kvbudget.open_device(f"fake:{card}")
    spike(device, cached_gib * GiB)()
    assert compat.release_device_memory_under_pressure(device) is released
    assert (device.reserved() == 0) is released
