"""Recording what a vendor's allocator does with random operations, and holding the fake to it.

`python -m tests.backends.recordings BACKEND FILE` saves a recording of every scenario.
"""

import gzip
import itertools
import json
import os
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import kvbudget
from kvbudget_fake import FakeDevice
from tests.backends.operations import SCENARIOS, STREAMS, Player, generate
from tests.backends.vendors import VENDORS, in_fresh_process


def record(backend, *, seeds, steps):
    """Play every scenario on a real allocator, which reads its settings once in a process."""
    runs = []
    possible = [name for name in SCENARIOS if backend in SCENARIOS[name].backends]
    for (settings, _), names in itertools.groupby(possible, key=_process_for):
        variables = {VENDORS[backend].settings_variable: settings} if settings else {}
        runs += in_fresh_process(_record_here, backend, list(names), seeds, steps, **variables)
    return runs


def save(backend, path):
    text = json.dumps(record(backend, seeds=[0], steps=600), separators=(",", ":"))
    path.write_bytes(gzip.compress(text.encode(), mtime=0))


def load(path):
    return json.loads(gzip.decompress(path.read_bytes()))


def fake_for(run, **options):
    options.setdefault("allocator", run["backend"])
    total_bytes = run.get("total_bytes", run["room_bytes"])
    fake = FakeDevice(total_bytes, **options)
    fake.malloc(total_bytes - run["room_bytes"])
    settings = {"PYTORCH_ALLOC_CONF": SCENARIOS[run["scenario"]].settings}
    with mock.patch.dict(os.environ, settings, clear=True):
        fake.process.read_environment()
    return fake


def first_difference(run, fake):
    """Say where the fake first departs from the recording, or return None."""
    fake.statistics()  # Starts the totals.
    counters = Player(fake).play(run["operations"])
    for step, (ours, theirs) in enumerate(zip(counters, run["counters"], strict=True)):
        if ours != theirs:
            return f"{run['scenario']}, step {step} {run['operations'][step]}: {ours} != {theirs}"
    # Once settings have changed, the vendors' own counts of these drift, and go below zero.
    drifting = ("inactive_split", "oversize") if SCENARIOS[run["scenario"]].changes else ()
    for name, ours in fake.statistics().items():
        theirs = run["statistics"].get(name, ours)  # Releases add counters.
        if ours != theirs and not name.startswith(drifting):
            return f"{run['scenario']}, {name}: {ours} != {theirs}"
    return None


def _process_for(name):
    """A change of settings lasts, so a scenario that makes any has a process to itself."""
    scenario = SCENARIOS[name]
    return scenario.settings, (scenario.changes or scenario.fraction) and name


def _record_here(backend, names, seeds, steps):
    warnings.filterwarnings("ignore", ".*Graph is empty")
    device = _WithStreams(kvbudget.open_device(f"{backend}:0"))
    return [
        {"backend": backend, "scenario": name}
        | _record_run(device, generate(SCENARIOS[name], seed, steps), SCENARIOS[name].room_bytes)
        for name in names
        for seed in seeds
    ]


def _record_run(device, operations, room_bytes):
    runtime = device.runtime
    with leaving_free(device, room_bytes):
        free, total = device.mem_get_info()
        if any(name == "configure" for name, *_ in operations):
            device.process.change_settings("expandable_segments:False")  # Undo the last run's.
        device.reset_peaks()
        runtime.reset_accumulated_memory_stats()
        runtime.memory._record_memory_history(context=None, max_entries=10**6)
        counters = list(Player(device).play(operations))
        history = runtime.memory._snapshot()["device_traces"][0]
        runtime.memory._record_memory_history(None)
    statistics = runtime.memory_stats_as_nested_dict()
    statistics.pop("reserved_bytes_by_private_pools", None)  # Its keys are not JSON.
    return {
        "room_bytes": free,
        "total_bytes": total,
        "operations": operations,
        "counters": counters,
        "statistics": statistics,
        "segment_addresses": [row["addr"] for row in history if row["action"] == "segment_alloc"],
    }


@contextmanager
def leaving_free(device, room_bytes):
    ballast = device.malloc(0 if room_bytes is None else device.mem_get_info()[0] - room_bytes)
    yield
    device.free(ballast)


class _WithStreams:
    """A real device whose `allocate` takes a stream's number, as the fake's does."""

    def __init__(self, device):
        self._device = device
        self.controls = SimpleNamespace(set_fraction=device.runtime.set_per_process_memory_fraction)
        self.process = SimpleNamespace(
            change_settings=device.runtime.memory._set_allocator_settings
        )
        self._streams = [None, *(device.runtime.Stream() for _ in range(STREAMS - 1))]

    def __getattr__(self, name):
        return getattr(self._device, name)

    def allocate(self, nbytes, stream):
        with self._device.runtime.stream(self._streams[stream]):
            return self._device.allocate(nbytes)


if __name__ == "__main__":
    from tests.backends import recordings  # So that child processes can import it by name.

    recordings.save(sys.argv[1], Path(sys.argv[2]))
