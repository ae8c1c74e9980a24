import sys

import pytest

from kvbudget import GiB, MiB
from kvbudget.testing import watch_memory
from kvbudget_fake import FakeDevice
from tests.testing.devices import Quiet, bare


def open_library(device):
    return device.malloc(256 * MiB)


@pytest.mark.parametrize("make", [Quiet, lambda: FakeDevice(total_bytes=8 * GiB)])
def test_each_change_is_listed_with_its_line(make):
    device, tracer = make(), sys.gettrace()
    with watch_memory(device) as changes:
        weights = device.allocate(512 * MiB)
        device.neighbour().malloc(GiB)
        open_library(device)
        device.release(weights)
        device.empty_cache()
    device.malloc(MiB)

    assert [
        (c.source, c.allocated_bytes, c.consumed_bytes, c.non_torch_bytes) for c in changes
    ] == [
        ("weights = device.allocate(512 * MiB)", 512 * MiB, 512 * MiB, 0),
        ("return device.malloc(256 * MiB)", 0, 256 * MiB, 256 * MiB),
        ("device.release(weights)", -512 * MiB, 0, 0),
        ("device.empty_cache()", 0, -512 * MiB, 0),
    ]
    line = open_library.__code__.co_firstlineno + 1
    assert str(changes[1]).startswith(f"{__file__}:{line}: consumed +256.00 MiB, non-torch +256")
    assert sys.gettrace() is tracer


def test_what_a_device_cannot_measure_is_none_and_an_error_loses_no_change():
    device = bare()
    with pytest.raises(KeyError), watch_memory(device) as changes:
        raise KeyError(device.malloc(2 * MiB))
    assert [(c.allocated_bytes, c.consumed_bytes, c.non_torch_bytes) for c in changes] == [
        (None, 2 * MiB, None)
    ]


def test_the_watcher_finds_the_raw_allocation_that_vllms_profiler_reports(fake_device):
    torch = pytest.importorskip("torch")
    from kvbudget.compat.vllm import MemorySnapshot, memory_profiling
    from kvbudget_fake import emulate

    with emulate(fake_device), watch_memory() as changes:
        baseline = MemorySnapshot()
        weights = torch.randn(128, 1024, 1024, device="cuda")
        with memory_profiling(baseline, weights_memory=weights.nbytes) as result:
            spike = torch.randn(256, 1024, 1024, device="cuda")
            del spike
            fake_device.malloc(256 * MiB)

    assert (result.torch_peak_increase, result.non_torch_increase) == (GiB, 256 * MiB)
    assert result.non_kv_cache_memory == 512 * MiB + GiB + 256 * MiB
    assert [c.source for c in changes if c.non_torch_bytes] == ["fake_device.malloc(256 * MiB)"]
    assert "del spike" in [c.source for c in changes if c.allocated_bytes == -GiB]
