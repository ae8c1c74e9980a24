"""The fake allocator: against the prototype, with many blocks live, and over a long run."""

import random
import runpy
import sys
import time
import tracemalloc
from pathlib import Path

from kvbudget_fake import FakeDevice
from kvbudget_fake._allocator.caching import CachingAllocator
from kvbudget_fake._driver.ledger import Account, Ledger
from tests.fake import traces

SHARED = Path(__file__).resolve().parents[2] / "shared"
ROUNDS = 15
ROOM = 1 << 48


def _least_seconds(*runs):
    """Time the runs in turn, so that a busy machine slows all alike."""
    best = [float("inf")] * len(runs)
    for _ in range(ROUNDS):
        for index, run in enumerate(runs):
            started = time.process_time()
            run()
            best[index] = min(best[index], time.process_time() - started)
    return best


def _play(trace, allocate, release, empty_cache):
    live = {}
    for row in trace:
        if row[0] == traces.ALLOCATE:
            live[row[1]] = allocate(row[2], row[3])
        elif row[0] == traces.FREED and row[1] in live:
            release(live.pop(row[1]))
        elif row[0] in traces.SHRINK:
            empty_cache()


def _against_prototype():
    prototype = runpy.run_path(str(SHARED / "prototypes/fake-device/alloc.py"))["Alloc"]
    recorded = [traces.load(path) for path in sorted(SHARED.glob("data/traces/*.jsonl.gz"))]

    def both_times(trace):
        config = traces.config_of(trace)

        def ours():
            allocator = CachingAllocator(
                Account(Ledger(ROOM), descending_addresses=True), config, ROOM
            )
            _play(trace, allocator.allocate, allocator.release, allocator.empty_cache)

        def theirs():
            allocator = prototype(pad=config.padding, exp=config.expandable)
            _play(trace, allocator.malloc, allocator.free, allocator.empty_cache)

        return _least_seconds(ours, theirs)

    our_seconds, their_seconds = map(sum, zip(*map(both_times, recorded), strict=True))
    return our_seconds / their_seconds


def _churn(live_blocks):
    """Allocate and release on a card where each live block lies between two free ones."""
    device, rng = FakeDevice(ROOM), random.Random(0)
    handles = [device.allocate(512 * rng.randint(1, 2000)) for _ in range(2 * live_blocks)]
    for handle in handles[::2]:
        device.release(handle)
    sizes = [512 * rng.randint(1, 2000) for _ in range(20_000)]

    def run():
        for size in sizes:
            device.release(device.allocate(size))

    return run


def _host_memory_growth():
    device, rng = FakeDevice(ROOM), random.Random(0)
    tracemalloc.start()
    live = [device.allocate(rng.randrange(1 << 26)) for _ in range(1000)]
    levels = []
    for pairs in (100_000, 900_000):
        for _ in range(pairs):
            index = rng.randrange(len(live))
            device.release(live[index])
            live[index] = device.allocate(rng.randrange(1 << 26))
        levels.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    return levels[1] / levels[0]


def measure():
    many, few = _least_seconds(_churn(100_000), _churn(1000))
    rows = [
        ("one fake allocation with 100,000 blocks live / with 1,000", many / few, "<= 2"),
        ("fake's host memory after 1,000,000 pairs / 100,000", _host_memory_growth(), "<= 1.1"),
    ]
    if not SHARED.is_dir():
        print("The traces and the prototype in ../shared are absent.", file=sys.stderr)
        return rows
    return [("fake allocator on recorded traces / prototype", _against_prototype(), "<= 1"), *rows]
