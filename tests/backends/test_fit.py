"""`kvbudget fit`, the guard and the watcher on a vendor's own allocator, beside the fake's."""

import json
import multiprocessing
import subprocess
import sys

import pytest

import kvbudget
from kvbudget import GiB, MiB
from kvbudget.testing import MemoryGuardError, memory_guard, memory_section, watch_memory
from kvbudget_fake import FakeDevice
from tests.backends.vendors import (
    ON_ASCEND_STANDIN,
    ON_CUDA_STANDIN,
    ON_HARDWARE,
    over_standin,
    run_on,
)

anywhere = run_on(ON_ASCEND_STANDIN, ON_CUDA_STANDIN, ON_HARDWARE)
on_standins = run_on(ON_ASCEND_STANDIN, ON_CUDA_STANDIN)

RAW_BYTES = 256 * MiB - 512  # CANN pads a request, and drivers round it up to 2 MiB.
NOT_MONOTONIC = """
import os, time, kvbudget
from kvbudget import MiB
device = kvbudget.open_device()
if "ROOM_MIB" in os.environ:
    device.release(device.allocate(1))
    device.empty_cache()
    device.malloc(device.mem_get_info()[0] - int(os.environ["ROOM_MIB"]) * MiB - 512)
device.release(device.allocate(400 * MiB))
first, middle, last = [device.allocate(size * MiB) for size in (700, 600, 100)]
device.release(middle)
kept = device.allocate(800 * MiB)
time.sleep(0.5)
"""


def fit(device, *options):
    """In a process of its own, as it is really run: this one's memory is no mere context."""
    command = [sys.executable, "-m", "kvbudget", "fit", "--json", "--device", device, *options]
    finished = subprocess.run(
        [*command, "--", sys.executable, "-c", NOT_MONOTONIC], stdout=subprocess.PIPE
    )
    return json.loads(finished.stdout)


def like(vendor):
    return f"fake:24GiB,allocator={vendor.backend}"


@anywhere
def test_the_sampled_peak_is_the_fakes_plus_a_context(vendor):
    real, fake = fit(f"{vendor.backend}:0"), fit(like(vendor))
    assert (real["status"], real["method"], real["left_bytes"]) == ("found", "sampling", 0)
    assert 0 < real["peak_bytes"] - fake["peak_bytes"] < GiB
    assert "missed a spike" in real["notes"][0]
    if over_standin():  # A real driver in a container may not tell processes apart.
        assert (real["scope"], real["marker"]) == ("processes", fake["marker"])


@on_standins
def test_a_driver_that_lists_host_pids_gives_the_whole_card(vendor, monkeypatch):
    monkeypatch.setenv("STANDIN_QUIRK", "host-pids")
    real = fit(f"{vendor.backend}:0")
    assert real["scope"] == "card"
    assert "whole card" in real["notes"][1]


@on_standins
def test_the_vendors_allocator_runs_out_just_below_replays_answer(vendor):
    least = fit(like(vendor))["least"] // MiB
    bounds = ("--low", str(least - 2), "--high", str(least), "--step", "2")
    real = fit(f"{vendor.backend}:0", "--env", "ROOM_MIB", *bounds)
    assert (real["least"], real["failed_at"]) == (least, least - 2)


@anywhere
def test_the_watcher_lists_the_fakes_changes(vendor, device, cleanup):
    def changes_on(card):
        with watch_memory(card) as changes:
            spike = card.allocate(GiB)
            card.release(spike)
            card.empty_cache()
            raw = card.malloc(RAW_BYTES)
        cleanup(card.free, raw)
        return changes

    fake = FakeDevice(24 * GiB, allocator=vendor.backend, page_bytes=2 * MiB)
    changes_on(device)  # The first allocation may also load code onto the card.
    assert changes_on(device) == changes_on(fake)


def work_in_section(name):
    device = kvbudget.open_device(name)
    device.release(device.allocate(1))
    with memory_section("work", device=device):
        device.malloc(RAW_BYTES)
        device.release(device.allocate(GiB - 512))


@anywhere
def test_a_workers_section_is_held_to_its_limit(vendor):
    worker = multiprocessing.get_context("spawn").Process(
        target=work_in_section, args=(f"{vendor.backend}:0",)
    )
    with (
        pytest.raises(MemoryGuardError, match="'work' used"),
        memory_guard("1GiB", tolerance=1.2, section="work") as guard,
    ):
        worker.start()
        worker.join()
    assert (guard.used_bytes, guard.leaked_bytes) == (1280 * MiB, 256 * MiB)
