"""Random allocator operations, played alike on a vendor's allocator and on the fake."""

import random
import warnings
from contextlib import contextmanager

import attrs

import kvbudget
from kvbudget import GiB, KiB, MiB
from tests.backends.vendors import in_fresh_process

# Sizes at which the allocator changes its mind, and distances from them.
EDGES_MIB = (1, 2, 9, 10, 11, 19, 20, 21, 44, 64, 84)
NUDGES = (-16 * KiB, -512, -32, -31, 0, 1)
STREAMS = 3


@attrs.frozen(kw_only=True)
class Scenario:
    settings: str = ""
    streams: int = 1
    graphs: bool = False
    room_bytes: int | None = None


EXPANDABLE = "expandable_segments:True"
MAX_SPLIT = "max_split_size_mb:64"
SCENARIOS = {
    "plain": Scenario(),
    "streams": Scenario(streams=STREAMS),
    "tight": Scenario(streams=2, room_bytes=GiB),
    "graphs": Scenario(graphs=True),
    "expandable": Scenario(settings=EXPANDABLE),
    "expandable-streams": Scenario(settings=EXPANDABLE, streams=STREAMS),
    "expandable-tight": Scenario(settings=EXPANDABLE, room_bytes=GiB),
    "expandable-graphs": Scenario(settings=EXPANDABLE, graphs=True),
    "max-split": Scenario(settings=MAX_SPLIT),
    "max-split-tight": Scenario(settings=MAX_SPLIT, room_bytes=GiB),
}


def generate(scenario, seed, steps):
    """Operations as JSON lists. One that gives something back names the step that took it."""
    rng = random.Random(seed)

    def size():
        if rng.random() < 0.5:
            return int(2 ** rng.uniform(0, 28))
        return rng.choice(EDGES_MIB) * MiB + rng.choice(NUDGES)

    operations, blocks, graphs = [], [], []
    for step in range(steps):
        roll = rng.random()
        if roll < 0.02:
            operations.append(["empty_cache"])
        elif roll < 0.04 and scenario.graphs:
            operations.append(["capture_graph", [size() for _ in range(rng.randint(1, 8))]])
            graphs.append(step)
        elif roll < 0.06 and graphs:
            operations.append(["release_graph", graphs.pop(rng.randrange(len(graphs)))])
        elif roll < 0.49 and blocks:
            operations.append(["release", blocks.pop(rng.randrange(len(blocks)))])
        else:
            operations.append(["allocate", size(), rng.randrange(scenario.streams)])
            blocks.append(step)
    operations += [["release", step] for step in blocks]
    operations += [["release_graph", step] for step in graphs]
    return [*operations, ["empty_cache"]]


def play(operations, device):
    """Yield `[allocated, reserved]` after each operation. A refusal shows as no growth."""
    handles = {}
    for step, (name, *arguments) in enumerate(operations):
        if name == "allocate":
            try:
                handles[step] = device.allocate(arguments[0], stream=arguments[1])
            except kvbudget.DeviceOutOfMemoryError:
                handles[step] = None
        elif name == "capture_graph":
            handles[step] = device.capture_graph(lambda sizes=arguments[0]: _relay(device, sizes))
        elif name == "empty_cache":
            device.empty_cache()
        elif (handle := handles.pop(arguments[0])) is not None:
            getattr(device, name)(handle)
        stats = device.allocator_stats()
        yield [stats.allocated_bytes, stats.reserved_bytes]


def _relay(device, sizes):
    """Like a forward pass, hold each result until the next one exists."""
    held = device.allocate(sizes[0])
    for size in sizes[1:]:
        held, previous = device.allocate(size), held
        device.release(previous)
    device.release(held)


class _WithStreams:
    """A real device whose `allocate` takes a stream's number, as the fake's does."""

    def __init__(self, device):
        self._device = device
        self._streams = [None, *(device.runtime.Stream() for _ in range(STREAMS - 1))]

    def __getattr__(self, name):
        return getattr(self._device, name)

    def allocate(self, nbytes, stream=0):
        with self._device.runtime.stream(self._streams[stream]):
            return self._device.allocate(nbytes)


@contextmanager
def _leaving_free(device, room_bytes):
    free, _ = device.mem_get_info()
    ballast = device.malloc(0 if room_bytes is None else free - room_bytes)
    yield device.mem_get_info()[0]
    device.free(ballast)


def _record_here(backend, names, seeds, steps):
    warnings.filterwarnings("ignore", ".*Graph is empty")
    device = _WithStreams(kvbudget.open_device(f"{backend}:0"))
    runs = []
    for name in names:
        for seed in seeds:
            operations = generate(SCENARIOS[name], seed, steps)
            with _leaving_free(device, SCENARIOS[name].room_bytes) as room_bytes:
                device.runtime.memory._record_memory_history(context=None, max_entries=10**6)
                counters = list(play(operations, device))
                history = device.runtime.memory._snapshot()["device_traces"][0]
                device.runtime.memory._record_memory_history(None)
            segments = [event["addr"] for event in history if event["action"] == "segment_alloc"]
            runs.append(
                {
                    "scenario": name,
                    "room_bytes": room_bytes,
                    "operations": operations,
                    "counters": counters,
                    "segment_addresses": segments,
                }
            )
    return runs


def record(backend, *, seeds, steps):
    """Play every scenario on a real allocator, which reads its settings once in a process."""
    runs = []
    for settings in dict.fromkeys(scenario.settings for scenario in SCENARIOS.values()):
        names = [name for name, scenario in SCENARIOS.items() if scenario.settings == settings]
        variable = f"PYTORCH_{'NPU' if backend == 'ascend' else 'CUDA'}_ALLOC_CONF"
        variables = {variable: settings} if settings else {}
        runs += in_fresh_process(_record_here, backend, names, seeds, steps, **variables)
    return runs
