import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext

import pytest

from kvbudget import GiB, MiB
from kvbudget.testing import MemoryGuardError, memory_guard, memory_section
from kvbudget_fake import FakeDevice

pytestmark = pytest.mark.usefixtures("quick_gc")


def capture(pool_bytes):
    """Load weights on an Ascend fake, then capture a graph whose pool is this large."""
    device = FakeDevice(total_bytes=64 * GiB, allocator="ascend")
    device.allocate(GiB)
    with memory_section("capture", device=device):
        # Ascend pads each request, which would tip it into the next 2 MiB.
        device.capture_graph(lambda: device.release(device.allocate(pool_bytes - 512)))


def die_in_section():
    with memory_section("capture", device=FakeDevice(total_bytes=GiB)):
        os._exit(1)


def in_child(method, target, *args):
    child = multiprocessing.get_context(method).Process(target=target, args=args)
    child.start()
    child.join()


@pytest.mark.parametrize(
    ("method", "baseline", "tolerance", "mebibytes", "passes"),
    [
        ("spawn", "0.20GiB", 1.3, 266, True),  # The limit is 266.24 MiB.
        ("fork", "0.20GiB", 1.3, 268, False),
        ("fork", 0.68 * GiB, 1.5, 1044, True),  # The limit is 1044.48 MiB.
        ("spawn", 0.68 * GiB, 1.5, 1046, False),
    ],
)
def test_graph_capture_in_a_child_is_held_to_its_limit(
    method, baseline, tolerance, mebibytes, passes
):
    verdict = nullcontext() if passes else pytest.raises(MemoryGuardError, match="'capture' used")
    with verdict, memory_guard(baseline, tolerance=tolerance, section="capture") as guard:
        in_child(method, capture, mebibytes * MiB)
    assert guard.used_bytes == mebibytes * MiB


def test_a_worker_started_before_the_guard_is_reached_and_the_worst_run_counts():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(capture, 2 * GiB).result()
        with memory_guard(GiB, section="capture") as guard:
            list(pool.map(capture, [100 * MiB, 300 * MiB, 200 * MiB]))
    assert guard.used_bytes == 300 * MiB


def test_a_section_that_never_ran_fails():
    with pytest.raises(MemoryGuardError, match="never ran"), memory_guard(GiB, section="warm-up"):
        capture(100 * MiB)


def test_a_section_whose_process_died_fails_although_another_finished():
    with pytest.raises(MemoryGuardError, match="not finish"), memory_guard(GiB, section="capture"):
        capture(100 * MiB)
        in_child("fork", die_in_section)


def test_a_section_that_no_guard_awaits_leaves_the_device_alone():
    unusable = object()
    assert memory_section("capture", device=unusable)(lambda: 7)() == 7
