"""The CUDA backend's own decisions, without the CUDA build of torch."""

import ctypes
import os
import platform
import re
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest

import kvbudget
import kvbudget_cuda
from kvbudget import Capability, GiB, MiB, parse_size
from kvbudget_cuda import _cgroup
from tests.backends.stub_torch import StubCuda, install_nvml, install_torch
from tests.backends.vendors import ROOT

US = os.getpid()
OTHER = US + 1


@pytest.fixture(autouse=True)
def torch(monkeypatch):
    monkeypatch.setattr(platform, "release", lambda: "6.8.0-generic")
    return install_torch(monkeypatch)


@pytest.fixture(autouse=True)
def nvml(monkeypatch):
    return install_nvml(monkeypatch)


@pytest.fixture(autouse=True)
def cgroups(monkeypatch, tmp_path):
    """Stage this process's line of /proc/self/cgroup, and files under /sys/fs/cgroup."""
    monkeypatch.setattr(_cgroup, "_ROOT", tmp_path)
    monkeypatch.setattr(_cgroup, "_MEMBERSHIP", tmp_path / "membership")

    def stage(membership, files):
        for name, content in (files | {"membership": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return stage


@pytest.fixture
def cudart(monkeypatch):
    def malloc(out, size):
        out.contents.value = 0x7F00_0000_0000
        return 0

    runtime = Mock(cudaMalloc=Mock(side_effect=malloc), cudaFree=Mock(return_value=0))
    monkeypatch.setattr(ctypes, "CDLL", lambda name: runtime)
    return runtime


def open_gpu():
    return kvbudget.open_device("cuda:0")


def why_no(capability):
    return open_gpu().missing_capabilities()[capability]


def test_listing_describes_the_card():
    assert kvbudget_cuda.backend.devices() == {
        "0": kvbudget.DeviceInfo(
            name="Stub", total_bytes=80 * GiB, platform="cuda", compute_capability=(9, 4)
        )
    }


@pytest.mark.parametrize(
    "selector", ["1", "-1", "one", "0,1", "²", "9" * 5000], ids=lambda s: s[:4]
)
def test_bad_selector_is_refused(selector):
    with pytest.raises(kvbudget.InputError, match=r"no device 1|by its index"):
        kvbudget.open_device(f"cuda:{selector}")


@pytest.mark.parametrize(
    ("processes", "own_bytes"),
    [
        pytest.param([(OTHER, 9 * GiB), (US, GiB)], GiB, id="matched"),
        pytest.param([(OTHER, parse_size("59.97GiB"))], None, id="host pid"),
        pytest.param([(US, 0)], None, id="zero"),
        pytest.param([(US, None)], None, id="not available"),
        pytest.param([(US, GiB), (US, 9 * GiB)], None, id="everyone under one pid"),
        pytest.param([], None, id="nobody"),
    ],
)
def test_own_usage_is_known_or_none(nvml, processes, own_bytes):
    """sgl-project/sglang-omni#1685: 59.97 GiB under a host PID was read as 0."""
    nvml.processes = processes
    assert open_gpu().process_bytes() == own_bytes


def test_usage_of_several_processes_ignores_those_off_the_card(nvml):
    nvml.processes = [(US, GiB), (OTHER, 2 * GiB), (OTHER + 1, 4 * GiB)]
    assert open_gpu().process_bytes([US, OTHER, OTHER + 2]) == 3 * GiB


@pytest.mark.parametrize("change", [{"mig_mode": 1}, {"uuid": "GPU-the-parent"}])
def test_mig_slice_has_the_runtimes_total_and_no_usage(torch, nvml, monkeypatch, change):
    """vllm-project/vllm#39874 read 141 GB for a 16 GB slice; sglang#2933 parsed nvidia-smi."""
    monkeypatch.setattr(subprocess, "Popen", None)
    torch.cuda.free_bytes = torch.cuda.total_bytes = 16 * GiB
    vars(nvml).update(change, processes=[(US, 141 * GiB)])
    reading = kvbudget.snapshot(open_gpu())
    assert (reading.total_bytes, reading.process_bytes) == (16 * GiB, None)
    assert "MIG" in why_no(Capability.PROCESS_ACCOUNTING)


def test_refused_query_is_shown_and_not_swallowed(nvml):
    """vllm-project/vllm#55381."""
    nvml.processes = [(US, GiB)]
    opened_earlier = open_gpu()
    assert opened_earlier.process_bytes() == GiB
    nvml.refusal = sys.modules["pynvml"].NVML_ERROR_NO_PERMISSION
    assert opened_earlier.process_bytes() is None
    assert "Insufficient Permissions" in why_no(Capability.PROCESS_ACCOUNTING)


def test_plan_for_a_mig_slice_says_which_defaults_it_assumed(torch, nvml, cli):
    """vllm-project/vllm#55381: a 35 GB slice silently got a small GPU's batch sizes."""
    torch.cuda.free_bytes, torch.cuda.total_bytes = 32 * GiB, parse_size("35GB")
    nvml.mig_mode, nvml.refusal = 1, sys.modules["pynvml"].NVML_ERROR_NO_PERMISSION
    result = cli("plan", ROOT / "examples/models/qwen3-8b", "--device", "cuda:0")
    assert re.search(r"2,048 tokens and 256 sequences.*defaults", " ".join(result.out.split()))


def test_nvml_is_optional(monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert why_no(Capability.PROCESS_ACCOUNTING) == "nvidia-ml-py is not installed"
    assert kvbudget.snapshot(open_gpu()).free_bytes == 70 * GiB


@pytest.mark.parametrize("runtime_free", ["103.25GiB", "41.52GiB"])
def test_page_cache_does_not_change_an_integrated_gpus_budget(torch, monkeypatch, runtime_free):
    """unslothai/unsloth#10704 and vllm-project/vllm#48140: cached files counted as used."""
    available = parse_size("115.7GiB")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=available))
    torch.cuda.integrated, torch.cuda.total_bytes = True, 120 * GiB
    torch.cuda.free_bytes = parse_size("103.25GiB")

    def write_a_file():
        torch.cuda.free_bytes = parse_size(runtime_free)

    measured = kvbudget.profile(open_gpu(), write_a_file)
    assert measured.after.free_bytes == available
    assert kvbudget.kv_budget(measured, utilization=0.75).available_bytes == 90 * GiB


def test_host_memory_freed_meanwhile_does_not_stop_an_integrated_gpu(torch, nvml, monkeypatch):
    """vllm-project/vllm#56830: on a GB10 with no neighbour, free memory rose during profiling."""
    host = SimpleNamespace(available=parse_size("82.94GiB"))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: host)
    torch.cuda.integrated, torch.cuda.total_bytes = True, 120 * GiB
    nvml.processes = [(US, 20 * GiB)]

    def workload():
        host.available, nvml.processes = parse_size("90.17GiB"), [(US, 21 * GiB)]

    measured = kvbudget.profile(open_gpu(), workload)
    assert (measured.method, measured.consumed_bytes) == ("process", GiB)


def test_wsl_warns_and_trusts_neither_nvml_nor_the_guests_memory(torch, monkeypatch):
    """syv-ai/qwen38-27b-rtx3090#83: going over is slow instead of failing."""
    monkeypatch.setattr(platform, "release", lambda: "6.6.87.2-microsoft-standard-WSL2")
    torch.cuda.integrated = True
    with pytest.warns(RuntimeWarning, match="spill into host memory.*512 MiB"):
        device = open_gpu()
    assert "WSL" in device.missing_capabilities()[Capability.PROCESS_ACCOUNTING]
    assert device.mem_get_info() == (70 * GiB, 80 * GiB)
    torch.cuda.free_bytes = 80 * GiB
    budget = kvbudget.kv_budget(kvbudget.profile(device, lambda: None), 1.0)
    assert budget.available_bytes == 80 * GiB - 512 * MiB


V2 = {"memory.max": 8 * GiB, "memory.current": 3 * GiB}
V1 = {"memory.limit_in_bytes": 8 * GiB, "memory.usage_in_bytes": 3 * GiB}


def under(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


@pytest.mark.parametrize(
    ("membership", "files", "free_gib"),
    [
        pytest.param("0::/", V2, 5, id="v2"),
        pytest.param("0::/", V2 | {"memory.max": "max"}, 60, id="no limit"),
        pytest.param("0::/", V2 | {"memory.max": 99 * GiB}, 60, id="above the host's"),
        pytest.param("0::/", V2 | {"memory.stat": f"inactive_file {GiB}"}, 6, id="cached files"),
        pytest.param(
            "0::/pod/app",
            under("pod", V2) | under("pod/app", V2 | {"memory.max": 16 * GiB}),
            5,
            id="the parent's",
        ),
        pytest.param("5:cpu:/\n4:memory:/docker/1f\n0::/", under("memory", V1), 5, id="v1"),
    ],
)
def test_unified_memory_obeys_its_cgroup(torch, cgroups, monkeypatch, membership, files, free_gib):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=60 * GiB))
    cgroups(membership, files)
    assert open_gpu().mem_get_info()[0] == 70 * GiB
    torch.cuda.integrated = True
    measured = kvbudget.profile(open_gpu(), lambda: None)
    assert measured.after.free_bytes == free_gib * GiB
    cause = "raise the cgroup's memory limit of 8.00 GiB" if free_gib < 60 else "other processes"
    with pytest.raises(kvbudget.InsufficientMemoryError, match=cause):
        kvbudget.kv_budget(measured, 0.9)


@pytest.mark.parametrize("function", ["empty_cache", "synchronize", "reset_peak_memory_stats"])
def test_a_torch_module_may_lack_a_function(monkeypatch, function):
    every = kvbudget.capabilities(open_gpu())
    monkeypatch.delattr(StubCuda, function)
    (lost,) = every - kvbudget.capabilities(open_gpu())
    assert why_no(lost) == f"torch.cuda has no {function}"
    assert kvbudget.profile(open_gpu(), lambda: None).transient_bytes == 0


def test_cards_without_uuids_are_told_apart_by_index(torch, monkeypatch):
    monkeypatch.setattr("tests.backends.stub_torch.UUID", "")
    torch.cuda.device_count = lambda: 2
    baseline = kvbudget.snapshot(kvbudget.open_device("cuda:1"))
    with pytest.raises(kvbudget.MeasurementError, match="'cuda:1', but this is 'cuda:0'"):
        kvbudget.profile(open_gpu(), lambda: None, baseline=baseline)


def test_driver_and_allocator_views_stand_side_by_side(torch):
    """vllm-project/vllm#17117: sleep frees 19.51 GiB, and torch's counter does not move."""
    asleep = parse_size("19.51GiB")
    torch.cuda.reserved_bytes, torch.cuda.free_bytes = asleep, 60 * GiB
    before = kvbudget.snapshot(open_gpu())
    torch.cuda.free_bytes += asleep
    after = kvbudget.snapshot(open_gpu())
    assert after.allocated_bytes == before.allocated_bytes == before.used_bytes - after.used_bytes


def test_rocm_keeps_what_torch_offers(torch):
    torch.version.cuda, torch.version.hip = None, "7.1"
    device = kvbudget.open_device("rocm:0")
    assert set(device.missing_capabilities()) == {"raw_allocation", "process_accounting"}
    assert (device.describe().platform, device.describe().compute_capability) == ("rocm", None)
    with pytest.raises(kvbudget.CapabilityError, match="ROCm"):
        device.malloc(1)


def test_pluggable_allocator_leaves_counters_unknown(torch):
    torch.cuda.allocator = "pluggable"
    assert kvbudget.snapshot(open_gpu()).reserved_bytes is None
    with pytest.raises(kvbudget.CapabilityError, match="pluggable"):
        open_gpu().reserved()


def test_async_allocator_has_counters_but_no_graph_pools(torch):
    torch.cuda.allocator = "cudaMallocAsync"
    just_reset = {"all": {"current": GiB, "peak": 0}}
    torch.cuda.memory_stats_as_nested_dict = Mock(
        return_value={"allocated_bytes": just_reset, "reserved_bytes": just_reset}
    )
    assert kvbudget.profile(open_gpu(), lambda: None).transient_bytes == 0
    assert "torch's own allocator" in why_no(Capability.GRAPH_CAPTURE)


def test_allocator_that_refuses_its_statistics_leaves_them_unknown(torch):
    torch.cuda.memory_stats_as_nested_dict = Mock(side_effect=RuntimeError("no stats\nAdvice"))
    assert why_no(Capability.ALLOCATOR_STATS) == "torch gives no statistics: no stats"
    assert kvbudget.snapshot(open_gpu()).peak_allocated_bytes is None


def test_card_too_full_for_a_context_is_out_of_memory(torch):
    refusal = RuntimeError("CUDA error: out of memory")
    refusal.error_code = 2
    torch.cuda.set_device = Mock(side_effect=refusal)
    with pytest.raises(kvbudget.DeviceOutOfMemoryError, match="cuda:0: CUDA error: out of memory"):
        kvbudget.snapshot(open_gpu())


def test_sizes_and_pointers_reach_the_runtime_whole(cudart):
    open_gpu().free(open_gpu().malloc(5 * GiB))
    assert cudart.cudaMalloc.call_args.args[1].value == 5 * GiB
    assert cudart.cudaFree.call_args.args[0].value == 0x7F00_0000_0000


@pytest.mark.parametrize(
    ("code", "kind"), [(2, kvbudget.DeviceOutOfMemoryError), (700, kvbudget.DeviceError)]
)
def test_failed_malloc_keeps_its_code_and_clears_the_last_error(cudart, code, kind):
    cudart.cudaMalloc.side_effect = [code]
    with pytest.raises(kvbudget.DeviceError) as raised:
        open_gpu().malloc(GiB)
    assert (type(raised.value), raised.value.code) == (kind, code)
    cudart.cudaGetLastError.assert_called_once()


@pytest.mark.parametrize("nbytes", [-1, 1.5, "1GiB"])
def test_bad_size_never_reaches_the_runtime(cudart, nbytes):
    with pytest.raises(kvbudget.InputError):
        open_gpu().malloc(nbytes)
    cudart.cudaMalloc.assert_not_called()


def test_only_a_live_handle_of_the_right_kind_reaches_the_runtime(cudart):
    device = open_gpu()
    handle = device.malloc(1)
    with pytest.raises(kvbudget.DeviceError, match="did not come from allocate"):
        device.release(handle)
    device.free(handle)
    for stranger in (handle, 0x7F00_0000_0000, []):
        with pytest.raises(kvbudget.DeviceError):
            device.free(stranger)
    cudart.cudaFree.assert_called_once()
