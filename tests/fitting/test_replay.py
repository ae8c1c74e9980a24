"""Replay against brute force: the same calls on a real fake of every capacity."""

import math
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kvbudget import DeviceOutOfMemoryError, GiB, KiB, MiB
from kvbudget.fitting._replay import least_capacity, safe_capacity
from kvbudget_fake import FakeDevice
from kvbudget_fake._device.process import device_listeners
from kvbudget_fake._recording.recorder import Recorder
from kvbudget_fake._recording.trace import Trace

GRAIN = 2 * MiB  # Every size that these programs take from the driver is a multiple of this.

sizes = st.integers(1, 12).map(lambda n: n * 4 * MiB) | st.sampled_from([0, 1, 900 * KiB, 3 * MiB])
steps = st.one_of(
    st.tuples(st.sampled_from(["allocate"] * 5 + ["side", "malloc", "graph", "neighbour"]), sizes),
    st.tuples(st.just("undo"), st.integers(0, 9)),
    st.tuples(st.just("undo"), st.integers(0, 9)) | st.just(("empty", 0)),
    st.tuples(st.sampled_from(["limit", "switch"]), st.integers(0, 1)),
)
cards = st.sampled_from(
    [
        {},
        {"allocator": "ascend", "context_bytes": 6 * MiB},
        {"expandable_segments": True},
        {"allocator": "ascend", "expandable_segments": True},
        {"max_split_size_bytes": 24 * MiB, "graph_bytes": MiB},
        {"expandable_segments": True, "max_split_size_bytes": 24 * MiB},
    ]
)
NOT_MONOTONIC = [
    *[("allocate", 40 * MiB), ("undo", 0)],
    *[("allocate", size * MiB) for size in (70, 60, 10)],
    *[("undo", 1), ("allocate", 80 * MiB)],
]


def run(program, total_bytes, card):
    device = FakeDevice(total_bytes, page_bytes=GRAIN, **card)
    undos = []
    for step, size in program:
        if step in ("allocate", "side"):
            undos.append((device.release, device.allocate(size, stream=step == "side")))
        elif step == "malloc":
            undos.append((device.free, device.malloc(size)))
        elif step == "graph":
            graph = device.capture_graph(lambda size=size: device.release(device.allocate(size)))
            undos.append((device.release_graph, graph))
        elif step == "neighbour":
            other = device.neighbour()
            other.allocate(size)
            undos.append((FakeDevice.close, other))
        elif step == "limit":
            device.controls.set_fraction(0.5)
        elif step == "switch":
            device.process.change_settings(f"expandable_segments:{size % 2 == 0}")
        elif step == "empty":
            device.empty_cache()
        elif undos:
            undo, handle = undos.pop(size % len(undos))
            undo(handle)


def fits(program, total_bytes, card):
    try:
        run(program, total_bytes, card)
    except DeviceOutOfMemoryError:
        return False
    return True


@contextmanager
def recorded(program, card):
    with tempfile.TemporaryDirectory() as folder:
        recorder = Recorder(Trace(Path(folder)), None)
        device_listeners.append(recorder.follow)
        try:
            run(program, 8 * GiB, card)
        finally:
            device_listeners.pop()
            recorder.stop()
        yield FakeDevice(GiB).rehearsal().recording(Path(folder), 8 * GiB)


@settings(max_examples=150)
@given(st.lists(steps, min_size=3, max_size=12), cards)
@example(NOT_MONOTONIC, {})
def test_replay_agrees_with_brute_force(steps, card):
    program = [("allocate", 1), ("undo", 0), ("empty", 0), *steps]
    with recorded(program, card) as recording:
        least = least_capacity(recording, math.inf, print)
        safe_from = safe_capacity(recording, 8 * GiB, math.inf, print)
        assert safe_capacity(recording, least, math.inf, print) == safe_from
        top = (
            max(recording.levels) * (2 if ("limit", 0) in steps or ("limit", 1) in steps else 1)
            + 30 * GRAIN
        )
    capacities = range(card.get("context_bytes", GRAIN), top, GRAIN)
    passing = [capacity for capacity in capacities if fits(program, capacity, card)]
    assert least == passing[0]
    assert safe_from == max({0, *capacities} - set(passing)) + GRAIN
    assert not fits(program, least - 1, card)
    assert not fits(program, safe_from - 1, card)


@pytest.mark.parametrize("mebibytes", range(150, 260, 10))
def test_each_replay_speaks_for_its_whole_range(mebibytes):
    with recorded(NOT_MONOTONIC, {}) as recording:
        verdict, alike = recording.replay(mebibytes * MiB)
    assert mebibytes * MiB in alike
    assert {fits(NOT_MONOTONIC, edge, {}) for edge in (alike[0], alike[-1])} == {verdict}
