"""What needs a real driver: kernels, and graphs that hold them."""

import ctypes
import json
import subprocess
import sys

import pytest

import kvbudget
from kvbudget import MiB
from tests.backends.vendors import CUDA, ON_HARDWARE, in_fresh_process, run_on

pytestmark = run_on(ON_HARDWARE)


@pytest.fixture
def torch(vendor):
    import torch

    return torch


@pytest.fixture
def cuda_only(vendor):
    if vendor is not CUDA:
        pytest.skip("only CUDA has this")


def test_kernel_runs_after_a_refused_malloc(device, torch):
    with pytest.raises(kvbudget.DeviceOutOfMemoryError):
        device.malloc(2**40)
    with device.torch_device() as name:
        assert torch.ones(4, device=name).sum().item() == 4


def test_an_error_left_uncleared_would_fail_the_next_kernel(cuda_only, device, torch):
    ones = torch.ones(4, device="cuda:0")
    ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(2**40))
    with pytest.raises(RuntimeError, match="out of memory"):
        ones.add_(1)


def test_graph_cost_of_a_model_is_what_free_memory_lost(device, torch, cleanup):
    with device.torch_device() as name, torch.inference_mode():
        layer = torch.nn.Linear(4096, 4096, device=name, dtype=torch.bfloat16)
        batch = torch.ones(8192, 4096, device=name, dtype=torch.bfloat16)

        def forward():
            return layer(layer(batch).relu())

        def capture():
            cleanup(device.release_graph, device.capture_graph(forward))

        before = kvbudget.profile(device, forward).after
        forward()  # Leaves the cache full, for the capture to empty.
        cost = kvbudget.graph_cost(device, capture)
    assert cost >= 2 * batch.nbytes
    assert cost == pytest.approx(before.free_bytes - device.mem_get_info()[0], abs=4 * MiB)


def spoil_a_capture(backend):
    import torch

    device = kvbudget.open_device(f"{backend}:0")
    with device.torch_device() as name:
        ones, stream = torch.ones(4, device=name), device.runtime.current_stream()
        with pytest.raises(RuntimeError) as raised:
            device.capture_graph(lambda: ones.sum().item())
        assert raised.traceback[-1].name == "<lambda>"
        assert device.runtime.current_stream() == stream
        return ones.sum().item()


def test_capture_spoilt_by_a_host_read_shows_that_error_and_restores_the_stream(vendor):
    assert in_fresh_process(spoil_a_capture, vendor.backend) == 4


def test_listing_agrees_with_the_open_device(vendor, device):
    report = subprocess.check_output([sys.executable, "-m", "kvbudget", "devices", "--json"])
    (backend,) = (each for each in json.loads(report)["backends"] if each["name"] == vendor.backend)
    assert backend["devices"][0]["total_bytes"] == device.mem_get_info()[1]
