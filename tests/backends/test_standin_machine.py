"""What only a stand-in can stage: two unequal cards, containers, MIG and a failing device."""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest

import kvbudget
from kvbudget import Capability, GiB, MiB
from kvbudget.conformance import check_device
from kvbudget.torch_backend import TorchBackend, TorchDevice
from tests.backends.vendors import (
    ASCEND,
    CUDA,
    ON_ASCEND_STANDIN,
    ON_CUDA_STANDIN,
    in_fresh_process,
    reasons_beside_a_working_fake,
    run_on,
)

on_both = run_on(ON_ASCEND_STANDIN, ON_CUDA_STANDIN)
on_cuda = run_on(ON_CUDA_STANDIN)
on_ascend = run_on(ON_ASCEND_STANDIN)


def standin(backend):
    return ctypes.CDLL("libascendcl.so" if backend == "ascend" else None)


@pytest.fixture
def open_with(vendor, monkeypatch):
    def open_with(quirk):
        monkeypatch.setenv("STANDIN_QUIRK", quirk)
        return kvbudget.open_device(f"{vendor.backend}:0")

    return open_with


def list_then_use_the_second_card(backend):
    def contexts():
        return [card for card in (0, 1) if standin(backend).has_context(card)]

    (status,) = (each for each in kvbudget.list_backends() if each.name == backend)
    after_listing = {"contexts": contexts(), "torch": "torch" in sys.modules}
    device = kvbudget.open_device(f"{backend}:1")
    kvbudget.profile(device, lambda: (device.malloc(MiB), device.allocate(MiB)))
    return list(status.devices), after_listing, contexts()


@on_both
def test_only_the_device_in_use_gets_a_context(vendor):
    """pytorch/pytorch#86493: merely asking left the process holding 843 MB."""
    listed, after_listing, after_use = in_fresh_process(
        list_then_use_the_second_card, vendor.backend
    )
    assert listed == [f"{vendor.backend}:0", f"{vendor.backend}:1"]
    assert after_listing == {"contexts": [], "torch": False}
    assert after_use == [1]


def use_the_first_visible_card(backend):
    device = kvbudget.open_device(f"{backend}:0")
    before = device.process_bytes()
    device.malloc(GiB)
    with pytest.raises(kvbudget.InputError, match="no device 1: this process sees 1"):
        kvbudget.open_device(f"{backend}:1")
    return device.describe().total_bytes, device.identity(), device.process_bytes() - before


@on_both
def test_visibility_variable_renumbers_the_cards(vendor):
    total, identity, growth = in_fresh_process(
        use_the_first_visible_card, vendor.backend, **{vendor.visibility_variable: "1"}
    )
    assert (total, identity) == (32 * GiB, kvbudget.open_device(f"{vendor.backend}:1").identity())
    assert growth == pytest.approx(GiB, abs=2 * MiB)


@on_both
def test_hidden_cards_are_a_reason(vendor):
    found = reasons_beside_a_working_fake(**{vendor.visibility_variable: "7"})
    assert "finds no device" in found[vendor.backend]


@on_ascend
@pytest.mark.parametrize("autoload", ["1", "0"], ids=["import torch fails", "torch_npu fails"])
def test_torch_npu_without_cann_is_a_reason_and_the_fake_still_works(vendor, autoload):
    found = reasons_beside_a_working_fake(
        LD_LIBRARY_PATH="", TORCH_DEVICE_BACKEND_AUTOLOAD=autoload
    )
    assert "libhccl.so; install CANN" in found["ascend"]
    assert "built without CUDA" in found["cuda"]


@on_both
def test_the_second_card_conforms(vendor):
    assert {result.outcome for result in check_device(f"{vendor.backend}:1")} == {"passed"}


@on_both
def test_each_card_is_reached_from_any_thread_which_keeps_its_own(vendor, device, cleanup):
    cards = [device, kvbudget.open_device(f"{vendor.backend}:1")]

    def take_turns():
        for card, size in zip(cards[::-1], (2 * GiB, GiB), strict=True):
            cleanup(card.free, card.malloc(size))
        return device.runtime.current_device()

    before = [card.mem_get_info()[0] for card in cards]
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(take_turns).result() == 0
    taken = [free - card.mem_get_info()[0] for free, card in zip(before, cards, strict=True)]
    assert taken == pytest.approx([GiB, 2 * GiB], abs=2 * MiB)
    assert device.runtime.current_device() == 0


@on_both
def test_no_selector_means_the_current_card(vendor, device, cleanup):
    cleanup(device.runtime.set_device, 0)
    device.runtime.set_device(1)
    assert kvbudget.open_device(vendor.backend).mem_get_info()[1] == 32 * GiB


@on_both
def test_refused_malloc_leaves_no_stale_error(vendor, device):
    with pytest.raises(kvbudget.DeviceOutOfMemoryError):
        device.malloc(100 * GiB)
    peek = "cudaPeekAtLastError" if vendor is CUDA else "aclrtPeekAtLastError"
    assert getattr(standin(vendor.backend), peek)(0) == 0


@on_both
@pytest.mark.parametrize("call", [("mem_get_info",), ("malloc", GiB), ("allocate", GiB)], ids=str)
def test_vendor_errors_keep_their_code(vendor, device, monkeypatch, call):
    device.release(device.allocate(1))
    monkeypatch.setenv("STANDIN_QUIRK", "broken-device")
    with pytest.raises(kvbudget.DeviceError) as raised:
        getattr(device, call[0])(*call[1:])
    assert type(raised.value) is kvbudget.DeviceError
    assert raised.value.code == {CUDA: 214, ASCEND: 507899}[vendor]


@on_both
def test_driver_running_out_for_a_graph_is_out_of_memory(vendor, device, cleanup):
    cleanup(device.free, device.malloc(device.mem_get_info()[0] - MiB))
    with pytest.raises(kvbudget.DeviceOutOfMemoryError) as raised:
        device.capture_graph(lambda: None)
    assert raised.value.code == vendor.out_of_memory_code


@on_both
@pytest.mark.parametrize("quirk", ["host-pids", "zero-usage", "refused"])
def test_usage_that_a_container_hides_is_unknown(open_with, cleanup, quirk):
    """sgl-project/sglang-omni#1685: 59.97 GiB under a host PID was read as 0."""
    device = open_with(quirk)
    held = kvbudget.parse_size("59.97GiB")
    measured = kvbudget.profile(device, lambda: cleanup(device.release, device.allocate(held)))
    assert (device.process_bytes(), measured.method) == (None, "device")
    assert measured.consumed_bytes == pytest.approx(held, abs=2 * MiB)


@on_both
def test_refused_query_is_shown_with_its_reason(open_with):
    """vllm-project/vllm#55381: a permission error was swallowed."""
    with pytest.raises(kvbudget.CapabilityError, match=r"refused .*(Permissions|-8013)"):
        kvbudget.require(open_with("refused"), Capability.PROCESS_ACCOUNTING)


@on_cuda
def test_mig_slice_takes_its_total_from_the_runtime(open_with):
    """vllm-project/vllm#39874: NVML answered for the parent card."""
    device = open_with("mig")
    assert "MIG" in device.missing_capabilities()[Capability.PROCESS_ACCOUNTING]
    assert (device.process_bytes(), kvbudget.snapshot(device).total_bytes) == (None, 64 * GiB)


def read_an_integrated_gpu():
    psutil.virtual_memory = lambda: SimpleNamespace(available=5 * GiB)
    device = kvbudget.open_device("cuda:0")
    return device.describe().unified_memory, device.mem_get_info()


@on_cuda
def test_integrated_gpu_is_recognised(vendor):
    found = in_fresh_process(read_an_integrated_gpu, STANDIN_QUIRK="integrated")
    assert found == [True, [5 * GiB, 64 * GiB]]


def profile_with_another_allocator(backend, plug_in):
    if plug_in:
        runtime = kvbudget.open_device(f"{backend}:0").runtime
        library = "libascendcl.so" if backend == "ascend" else "libcuda.so.1"
        allocator_class = getattr(runtime.memory, f"{plug_in}PluggableAllocator")
        allocator = allocator_class(library, "take_addresses", "munmap")
        runtime.memory.change_current_allocator(allocator)
    device = kvbudget.open_device(f"{backend}:0")
    measured = kvbudget.profile(device, lambda: device.malloc(GiB))
    return device.missing_capabilities(), measured.transient_bytes, measured.consumed_bytes


@on_both
@pytest.mark.parametrize("how", ["pluggable", "no caching"])
def test_counters_that_cannot_be_trusted_are_missing(vendor, how):
    prefix = "CUDA" if vendor is CUDA else "NPU"
    variables = {f"PYTORCH_NO_{prefix}_MEMORY_CACHING": "1"} if how == "no caching" else {}
    missing, transient, consumed = in_fresh_process(
        profile_with_another_allocator, vendor.backend, how == "pluggable" and prefix, **variables
    )
    assert set(missing) == {"allocator_stats", "reserved", "graph_capture"}
    assert transient is None
    assert consumed == pytest.approx(GiB, abs=2 * MiB)


@on_both
def test_graph_cost_counts_the_drivers_share(device, cleanup):
    def capture():
        graph = device.capture_graph(lambda: device.release(device.allocate(99 * MiB)))
        cleanup(device.release_graph, graph)

    assert kvbudget.graph_cost(device, capture) == 100 * MiB + 2 * MiB


@on_both
def test_naming_the_torch_module_is_enough_for_a_backend(device):
    plain = type("Plain", (TorchDevice,), {"device_type": device.device_type})
    opened = TorchBackend(plain).open("1")
    assert set(opened.missing_capabilities()) == {
        "raw_allocation",
        "process_accounting",
        "graph_capture",
    }
    assert {result.outcome for result in check_device(opened)} == {"passed", "skipped"}
