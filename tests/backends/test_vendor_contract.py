"""Both backends on the vendors' own allocators: over the stand-ins, and on hardware."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvbudget
from kvbudget import Capability, GiB, MiB
from kvbudget.conformance import ConformanceSuite, check_device
from tests.backends.vendors import (
    CUDA,
    ON_ASCEND_STANDIN,
    ON_CUDA_STANDIN,
    ON_HARDWARE,
    in_fresh_process,
    neighbour_on,
    over_standin,
    run_on,
)
from tests.backends.workloads import PAGE, profile_spike, profiles_beside

pytestmark = run_on(ON_ASCEND_STANDIN, ON_CUDA_STANDIN, ON_HARDWARE)


class TestConformance(ConformanceSuite):
    @pytest.fixture
    def device(self, vendor):
        return f"{vendor.backend}:0"


def test_check_command_passes(vendor, cli):
    result = cli("check", f"{vendor.backend}:0", "--json")
    assert (result.code, result.json["conforms"]) == (0, True)
    if over_standin():
        assert {rule["outcome"] for rule in result.json["rules"]} == {"passed"}


def test_spike_with_raw_growth(vendor, device):
    measured = profile_spike(device)
    assert measured.weights_bytes == 512 * MiB + vendor.padding_bytes
    assert measured.peak_increase_bytes == measured.transient_bytes == GiB + vendor.padding_bytes
    # aclrtMalloc adds 32 bytes, which may cost a further page.
    assert 0 <= measured.non_torch_bytes - 256 * MiB <= (PAGE if vendor.padding_bytes else 0)


def measure_with_other_settings(backend):
    device = kvbudget.open_device(f"{backend}:0")
    measured = profile_spike(device)
    failures = [result for result in check_device(device) if result.outcome == "failed"]
    return {
        "transient_bytes": measured.transient_bytes,
        "non_torch_bytes": measured.non_torch_bytes,
        "failures": list(map(str, failures)),
        "graphs": Capability.GRAPH_CAPTURE in kvbudget.capabilities(device),
    }


@pytest.mark.parametrize("settings", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_other_allocators_conform_and_measure_the_spike(vendor, settings):
    if "cuda" in settings and vendor is not CUDA:
        pytest.skip("only CUDA has this allocator")
    variables = {vendor.settings_variable: settings}
    assert in_fresh_process(measure_with_other_settings, vendor.backend, **variables) == {
        "transient_bytes": GiB + vendor.padding_bytes,
        "non_torch_bytes": pytest.approx(256 * MiB, abs=PAGE),
        "failures": [],
        "graphs": "Async" not in settings,
    }


def test_statistics_are_torchs_own(device, cleanup):
    cleanup(device.release, device.allocate(3 * MiB))
    device.release(device.allocate(70 * MiB))
    device.empty_cache()
    torch_module = device.runtime
    assert device.allocator_stats() == kvbudget.AllocatorStats(
        allocated_bytes=torch_module.memory_allocated(0),
        reserved_bytes=torch_module.memory_reserved(0),
        peak_allocated_bytes=torch_module.max_memory_allocated(0),
        peak_reserved_bytes=torch_module.max_memory_reserved(0),
    )


@pytest.mark.parametrize("excess", [GiB, 2**64])
def test_refused_malloc_keeps_the_vendors_code(vendor, device, excess):
    with pytest.raises(kvbudget.DeviceOutOfMemoryError) as refusal:
        device.malloc(device.mem_get_info()[1] + excess)
    assert refusal.value.code == vendor.out_of_memory_code


def test_torchs_out_of_memory_error_becomes_ours(device):
    _, total = device.mem_get_info()
    with pytest.raises(kvbudget.DeviceOutOfMemoryError, match="out of memory") as refusal:
        device.allocate(total)
    assert refusal.value.requested_bytes == total
    assert "\n" not in str(refusal.value)


def test_nothing_can_be_allocated_and_freed(device):
    before = kvbudget.snapshot(device)
    raw, cached = device.malloc(0), device.allocate(0)
    assert kvbudget.snapshot(device) == before
    device.free(raw)
    device.release(cached)


def test_graph_cost_is_right_although_capture_empties_the_cache(device, cleanup):
    def capture():
        graph = device.capture_graph(lambda: device.release(device.allocate(128 * MiB)))
        cleanup(device.release_graph, graph)

    device.release(device.allocate(GiB))
    assert 128 * MiB <= kvbudget.graph_cost(device, capture) <= 256 * MiB


def test_error_in_a_captured_workload_passes_through_and_ends_the_capture(device):
    failure = RuntimeError("the model's own")

    def workload():
        device.release(device.allocate(64 * MiB))
        raise failure

    before = device.reserved()
    with pytest.raises(RuntimeError) as raised:
        device.capture_graph(workload)
    assert raised.value is failure
    device.release(device.allocate(GiB))
    device.empty_cache()
    assert device.reserved() - before <= PAGE


def test_neighbours_coming_and_going_are_not_charged(vendor, device):
    if device.process_bytes() is None:
        pytest.skip(device.missing_capabilities().get(Capability.PROCESS_ACCOUNTING, "foreign PID"))
    with neighbour_on(f"{vendor.backend}:0") as neighbour:
        neighbour.take(GiB)
        ours, theirs = device.process_bytes(), device.process_bytes([neighbour.pid])
        assert theirs >= GiB
        assert device.process_bytes([os.getpid(), neighbour.pid]) == ours + theirs
        grew, left = profiles_beside(neighbour, device)

    assert (grew.method, left.method) == ("process", "process")
    assert grew.consumed_bytes == left.consumed_bytes == pytest.approx(64 * MiB, abs=PAGE)
    assert grew.disturbance_bytes == pytest.approx(2 * GiB, abs=2 * PAGE)
    assert left.disturbance_bytes < -3 * GiB


def fill_the_card_and_run_again(backend, fraction):
    """Return what stays free beside the cache and the batch, within the fraction."""
    device = kvbudget.open_device(f"{backend}:0")
    free, total = device.mem_get_info()
    device.runtime.set_per_process_memory_fraction(fraction, 0)
    kept = []

    def batch():
        device.release(device.allocate(1500 * MiB + 1))
        kept[:] = kept or [device.allocate(70 * MiB)]
        for handle in [device.allocate(size) for size in (64 * MiB, 1500 * MiB, 3 * MiB, 1)]:
            device.release(handle)

    baseline = kvbudget.snapshot(device)
    device.allocate(GiB + 7 * MiB)
    measured = kvbudget.profile(device, batch, baseline=baseline)
    device.allocate(kvbudget.kv_budget(measured, cap_bytes=free).available_bytes)
    batch()
    return min(free, int(fraction * total)) - device.allocator_stats().peak_reserved_bytes


@pytest.mark.parametrize("fraction", [1.0, 0.5])
@pytest.mark.parametrize("settings", ["", "expandable_segments:True"])
def test_the_batch_runs_again_beside_the_whole_budget(vendor, settings, fraction):
    variables = {vendor.settings_variable: settings} if settings else {}
    spare = in_fresh_process(fill_the_card_and_run_again, vendor.backend, fraction, **variables)
    assert 0 <= spare < 2 * GiB


@pytest.mark.parametrize("namespace", ["its own", "accelerator"])
def test_a_peak_outlasts_torchs_reset(vendor, device, namespace):
    import torch

    module = torch.accelerator if namespace == "accelerator" else device.runtime
    reset = module.reset_peak_memory_stats  # As if imported by name, before the profile.

    def batch():
        device.release(device.allocate(GiB))
        reset(0)

    assert kvbudget.profile(device, batch).transient_bytes == GiB + vendor.padding_bytes


@pytest.mark.parametrize("how", ["torch", "allocate", "malloc"])
def test_running_out_in_another_thread_is_raised(device, how):
    import torch

    def tensor(nbytes):
        return torch.empty(nbytes, dtype=torch.uint8, device=f"{device.device_type}:0")

    def batch():
        with ThreadPoolExecutor() as pool:
            pool.submit(tensor if how == "torch" else getattr(device, how), 1 << 40)

    with pytest.raises(kvbudget.DeviceOutOfMemoryError, match="another thread"):
        kvbudget.profile(device, batch)


def test_a_model_that_replaces_one_in_the_baseline_is_charged(device, cleanup):
    earlier_model = device.allocate(GiB)
    baseline = kvbudget.snapshot(device)
    device.release(earlier_model)
    cleanup(device.release, device.allocate(GiB))
    measured = kvbudget.profile(device, lambda: None, baseline=baseline)
    assert measured.consumed_bytes == pytest.approx(GiB, abs=PAGE)
