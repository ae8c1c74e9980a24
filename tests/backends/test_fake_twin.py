"""The fake against the vendors' own allocators, running over the stand-ins."""

import pytest

import kvbudget
from kvbudget import GiB, MiB
from kvbudget_fake import FakeDevice
from tests.backends.recordings import fake_for, first_difference, leaving_free, record
from tests.backends.vendors import ON_ASCEND_STANDIN, ON_CUDA_STANDIN, run_on

pytestmark = run_on(ON_ASCEND_STANDIN, ON_CUDA_STANDIN)
TIGHT = "default-tight", "expandable-tight", "max-split-tight"


@pytest.mark.timeout(900)  # Each text of settings needs a process, which imports torch.
def test_counters_agree_after_every_random_operation(vendor):
    runs = record(vendor.backend, seeds=[1, 2], steps=2000)
    assert [found for run in runs if (found := first_difference(run, fake_for(run)))] == []

    tight = [run["statistics"] for run in runs if run["scenario"] in TIGHT]
    assert all(stats["num_alloc_retries"] > stats["num_ooms"] > 0 for stats in tight)


def outgrow_a_capture(device):
    """What stays reserved when the second request fits only if the first one's memory goes."""

    def workload():
        device.release(device.allocate(600 * MiB))
        with pytest.raises(kvbudget.DeviceOutOfMemoryError):
            device.allocate(700 * MiB)

    graph = device.capture_graph(workload)
    held = kvbudget.snapshot(device).reserved_bytes
    device.release_graph(graph)
    return held - kvbudget.snapshot(device).reserved_bytes


def test_nothing_is_released_to_make_room_during_a_capture(vendor, device):
    with leaving_free(device, GiB):
        held = outgrow_a_capture(device)
    assert held == outgrow_a_capture(FakeDevice(GiB, allocator=vendor.backend)) >= 600 * MiB
