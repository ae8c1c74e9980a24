import pickle

import pytest

from kvbudget import GiB, InputError, MiB, profile
from kvbudget.testing import MemoryGuardError, memory_guard
from kvbudget_fake import FakeDevice
from tests.testing.devices import Quiet, bare

pytestmark = pytest.mark.usefixtures("quick_gc")


@pytest.fixture(params=["reporting", "quiet"])
def device(request):
    return FakeDevice(total_bytes=8 * GiB) if request.param == "reporting" else Quiet()


def test_a_spike_counts_although_it_is_gone_by_the_end(device):
    device.allocate(GiB)
    with memory_guard("400MiB", tolerance=1.3, leak=0, device=device) as guard:
        device.release(device.allocate(520 * MiB))
        device.empty_cache()
    assert (guard.used_bytes, guard.leaked_bytes) == (520 * MiB, 0)


def test_the_message_gives_used_allowed_and_baseline(device):
    with (
        pytest.raises(MemoryGuardError, match=r"used 522.00 MiB.*520.00 MiB.*400.00 MiB") as caught,
        memory_guard(400 * MiB, tolerance=1.3, device=device),
    ):
        device.release(device.allocate(522 * MiB))
    assert isinstance(caught.value, AssertionError)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_warm_cache_hides_nothing(device):
    device.release(device.allocate(GiB))
    device.allocate(2 * MiB)  # This pins the cached segment.
    with memory_guard(GiB, device=device) as guard:
        device.release(device.allocate(500 * MiB))
    assert guard.used_bytes == 500 * MiB


@pytest.mark.parametrize("take", ["allocate", "malloc"])
def test_a_leak_fails_only_where_a_limit_is_set(device, take):
    with memory_guard(GiB, device=device):
        getattr(device, take)(64 * MiB)
    with (
        pytest.raises(MemoryGuardError, match=r"leaked 64.00 MiB.*keep 32.00 MiB"),
        memory_guard(leak="32MiB", device=device),
    ):
        getattr(device, take)(64 * MiB)


def test_a_neighbour_is_not_charged(device):
    with memory_guard(64 * MiB, leak=0, device=device) as guard:
        device.neighbour().malloc(GiB)
        device.release(device.allocate(64 * MiB))
    assert guard.used_bytes == 64 * MiB


def test_a_profile_inside_does_not_erase_the_peak(device):
    with memory_guard(GiB, device=device) as guard:
        device.release(device.allocate(GiB))
        profile(device, lambda: None)
    assert guard.used_bytes == GiB


@pytest.mark.parametrize("make", [bare, lambda: FakeDevice(total_bytes=GiB)])
def test_a_raw_spike_is_seen_without_a_peak_counter(make):
    device = make()
    with memory_guard(GiB, leak=0, device=device) as guard:
        handle = device.malloc(256 * MiB)
        device.free(handle)
    assert guard.used_bytes == 256 * MiB


def test_device_wide_figures_are_called_so():
    device = bare()
    with pytest.raises(MemoryGuardError, match="others"), memory_guard(MiB, device=device):
        device.malloc(GiB)


def test_a_guard_on_the_wrong_device_warns(device):
    with pytest.warns(RuntimeWarning, match="took no memory"), memory_guard(GiB, device=device):
        FakeDevice(total_bytes=8 * GiB).allocate(2 * GiB)


def test_the_blocks_own_error_passes_through(device):
    with pytest.raises(KeyError), memory_guard(MiB, device=device):
        raise KeyError(device.allocate(GiB))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "nothing to check"),
        ({"baseline": 0.2}, "write '0.2GiB'"),
        ({"baseline": -1}, "0 or more"),
        ({"baseline": GiB, "tolerance": 0.3}, "1 or more"),
        ({"baseline": GiB, "section": "capture", "device": object()}, "memory_section"),
    ],
)
def test_bad_limits_are_refused_before_the_block_runs(arguments, cause):
    with pytest.raises(InputError, match=cause), memory_guard(**arguments):
        pytest.fail("the block ran")
