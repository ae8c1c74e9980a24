"""The drop-in on the fake. test_real_vllm.py compares it with vLLM's own code."""

import copy
import pickle
import sys
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

import kvbudget
from kvbudget import GiB, MiB
from kvbudget.compat import vllm as compat
from kvbudget.compat.vllm import MemorySnapshot, determine_available_memory, memory_profiling
from kvbudget_fake import FakeDevice

pytestmark = [pytest.mark.usefixtures("quick_gc"), pytest.mark.filterwarnings("ignore:kvbudget")]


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


@contextmanager
def compiling(variable=compat.active_peak_tracker):
    tracker = variable.get()
    peak = tracker.allocated_peak()
    yield
    tracker.exclude_since(peak)


def cold_start(device, encoder_gib, variable=compat.active_peak_tracker):
    def profile_run():
        spike(device, encoder_gib * GiB)()
        with compiling(variable), suppress(kvbudget.DeviceOutOfMemoryError):
            spike(device, 9 * GiB)()
            device.free(device.malloc(9 * GiB))
            device.allocate(99 * GiB)
        spike(device, 2 * GiB)()

    return profile_run


@pytest.mark.parametrize(("encoder_gib", "peak_gib"), [(0, 2), (5, 5)])
def test_compiling_is_left_out_and_an_earlier_peak_is_not(device, encoder_gib, peak_gib):
    profile_run = cold_start(device, encoder_gib)
    with kvbudget.watch_peaks(device) as outer, memory_profiling(MemorySnapshot()) as result:
        profile_run()
    assert (result.torch_peak_increase, outer.allocated_bytes) == (peak_gib * GiB, 9 * GiB)
    available = determine_available_memory(MemorySnapshot(), profile_run, gpu_memory_utilization=1)
    assert available == (64 - peak_gib) * GiB
    assert compat.active_peak_tracker.get() is None


def test_the_tracker_is_in_vllms_own_variable_whenever_vllm_was_imported(device, monkeypatch):
    theirs = ContextVar("active_peak_tracker", default=None)
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace())
    monkeypatch.setitem(
        sys.modules, "vllm.utils.mem_utils", SimpleNamespace(active_peak_tracker=theirs)
    )
    with memory_profiling(MemorySnapshot()) as result:
        cold_start(device, 0, theirs)()
    assert result.torch_peak_increase == 2 * GiB
    token = compat.active_peak_tracker.set(tracker := compat.PeakTracker(device))
    cold_start(device, 5, theirs)()
    compat.active_peak_tracker.reset(token)
    assert (tracker.take_excluded_floor(), tracker.peak(), theirs.get()) == (5 * GiB, 2 * GiB, None)


def test_a_fork_gets_every_term_of_its_own_rule_over_several_chips():
    def half_of_free(measured, utilization):
        return {"in use": measured.after.used_bytes, "spare": measured.after.free_bytes // 2}

    chips = [FakeDevice(32 * GiB), FakeDevice(32 * GiB)]
    snapshots = [MemorySnapshot(device=chip) for chip in chips]
    chips[1].allocate(8 * GiB)
    options = {"gpu_memory_utilization": 0.9, "graph_memory": GiB, "rule": half_of_free}
    budget = compat.determine_budget(snapshots, spike(chips[0]), **options)
    assert budget.costs == {"in use": 16 * GiB, "spare": 24 * GiB}
    assert (budget.reserves, budget.available_bytes) == ({"graphs": 2 * GiB}, 22 * GiB)


def test_the_workers_budget_charges_an_earlier_model_that_was_freed(device):
    earlier_model = device.allocate(10 * GiB)
    baseline = MemorySnapshot()
    device.release(earlier_model)
    device.allocate(10 * GiB)
    available = determine_available_memory(baseline, spike(device), gpu_memory_utilization=0.5)
    assert available == 21 * GiB
