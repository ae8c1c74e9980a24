"""Work that was not measured never counts as fitting."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import kvbudget
from kvbudget import DeviceOutOfMemoryError, GiB
from kvbudget_fake import FakeDevice
from tests.core.instances import spike
from tests.core.unlike_cuda import ResettablePeak, UsedAndFree

pytestmark = pytest.mark.usefixtures("quick_gc")


@pytest.fixture
def device():
    return FakeDevice(24 * GiB)


@pytest.mark.parametrize("kind", [FakeDevice, ResettablePeak])
def test_a_peak_outlasts_the_workloads_own_reset(kind):
    device = kind(24 * GiB)

    def batch():
        spike(device, 20 * GiB)
        device.reset_peaks()
        spike(device, GiB)

    with kvbudget.watch_peaks(device) as peaks:
        assert kvbudget.profile(device, batch).transient_bytes == 20 * GiB
    assert peaks.allocated_bytes == 20 * GiB
    assert "reset_peaks" not in vars(device)


def test_a_peak_outlasts_torchs_reset(device):
    torch = pytest.importorskip("torch")
    from kvbudget_fake import emulate

    def batch():
        torch.empty(GiB, device="cuda")
        torch.accelerator.reset_peak_memory_stats()

    with emulate(device):
        assert kvbudget.profile(device, batch).transient_bytes == 4 * GiB


@pytest.mark.parametrize("method", ["allocate", "malloc"])
def test_running_out_in_a_pools_thread_is_raised(device, method):
    def batch():
        with ThreadPoolExecutor() as pool:
            pool.submit(getattr(device, method), 40 * GiB)

    with pytest.raises(DeviceOutOfMemoryError, match="another thread"):
        kvbudget.profile(device, batch)


def test_running_out_is_excused_only_in_the_warm_up(device):
    def search():
        with suppress(DeviceOutOfMemoryError):
            device.allocate(40 * GiB)

    assert kvbudget.profile(device, lambda: None, warmup=search).transient_bytes == 0
    with pytest.raises(DeviceOutOfMemoryError, match="as the warm-up"):
        kvbudget.profile(device, search)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_thread_that_dies_fails_the_profile_on_any_device():
    device, hook = UsedAndFree(), threading.excepthook
    with pytest.raises(DeviceOutOfMemoryError, match="exhausted"):
        kvbudget.profile(device, threading.Thread(target=device.allocate, args=[99 * GiB]).start)
    assert threading.excepthook is hook


def test_work_that_the_workload_does_not_wait_for_is_measured(device):
    def late():
        time.sleep(0.1)
        spike(device, GiB)

    with ThreadPoolExecutor() as pool:
        for batch in threading.Thread(target=late).start, lambda: [pool.submit(late)]:
            assert kvbudget.profile(device, batch).transient_bytes == GiB


def test_a_thread_that_runs_on_is_noted(device):
    done = threading.Event()
    measured = kvbudget.profile(device, threading.Thread(target=done.wait, name="server").start)
    done.set()
    with pytest.warns(RuntimeWarning, match="'server' running"):
        kvbudget.kv_budget(measured, 0.9)


def test_a_task_that_the_workload_only_scheduled_is_refused(device):
    async def main():
        kvbudget.profile(device, lambda: asyncio.ensure_future(asyncio.sleep(0)) and None)

    with pytest.raises(kvbudget.InputError, match="did not run"):
        asyncio.run(main())


async def stream():
    yield


@pytest.mark.parametrize(
    "workload",
    [
        *(stream, lambda: asyncio.sleep(0), lambda: (_ for _ in "a"), lambda: map(print, "a")),
        lambda: {"output": asyncio.sleep(0)},
    ],
    ids=["async generator", "coroutine", "generator", "map", "in a dict"],
)
@pytest.mark.parametrize("measure", [kvbudget.profile, kvbudget.graph_cost])
def test_work_that_has_not_started_is_refused(device, workload, measure):
    with pytest.raises(kvbudget.InputError, match="did not run"):
        measure(device, workload)


def test_a_batch_that_fragments_only_a_warm_cache_is_covered_by_repeating_it():
    card = kvbudget.open_device("fake:l4")
    card.allocate(8 * GiB)

    def batch():
        for handle in [card.allocate(mebibytes << 20) for mebibytes in (2, 11, 12, 2048)]:
            card.release(handle)

    measured = kvbudget.profile(card, lambda: (batch(), batch()))
    card.allocate(kvbudget.kv_budget(measured, utilization=0.98).available_bytes)
    for _ in range(8):
        batch()
    assert card.mem_get_info()[0] < GiB
