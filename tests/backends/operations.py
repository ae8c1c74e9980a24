"""Random allocator operations, played alike on a vendor's allocator and on the fake."""

import random

import attrs

import kvbudget
from kvbudget import GiB, KiB, MiB

# Sizes at which the allocator changes its mind, and distances from them.
EDGES_MIB = (1, 2, 9, 10, 11, 19, 20, 21, 44, 64, 84)
NUDGES = (-16 * KiB, -512, -32, -31, 0, 1)
STREAMS = 3


@attrs.frozen(kw_only=True)
class Scenario:
    """`room_bytes` is all that is left free, so that the allocator has to release and retry.

    `settings` are in the environment, and `changes` are made at random while it runs.
    """

    settings: str = ""
    changes: tuple[str, ...] = ()
    fraction: float | None = None
    streams: int = 1
    graphs: bool = False
    room_bytes: int | None = None
    backends: tuple[str, ...] = ("cuda", "ascend")


_USES = {
    "plain": {},
    "streams": {"streams": STREAMS},
    "tight": {"streams": 2, "room_bytes": GiB},
    "graphs": {"graphs": True},
}
_EXPANDABLE, _FIXED = "expandable_segments:True", "expandable_segments:False"
_SPLIT, _SHARE = "max_split_size_mb:64", "per_process_memory_fraction:0.02"
_ON_CUDA, _ON_ASCEND = {"backends": ("cuda",)}, {"backends": ("ascend",)}
_SETTINGS = {"default": "", "expandable": _EXPANDABLE, "max-split": _SPLIT}
_RARER = {
    "both": {"settings": f"{_EXPANDABLE},{_SPLIT}", **_ON_CUDA},
    "rounding": {"settings": f"{_SPLIT},max_non_split_rounding_mb:100"},
    "divisions": {"settings": "roundup_power2_divisions:4"},
    "intervals": {"settings": f"roundup_power2_divisions:[2:8,8:1,32:2,>:16],{_EXPANDABLE}"},
    "large-segments": {"settings": "large_segment_size_mb:50"},
    "large-pages": {"settings": f"large_segment_size_mb:50,{_EXPANDABLE}"},
    "fraction": {"settings": _SHARE, **_ON_CUDA},
    "expandable-fraction": {"settings": _EXPANDABLE, "fraction": 0.02},
    "collection": {"settings": "garbage_collection_threshold:0.5", "fraction": 0.02},
    "alignment": {
        "settings": f"base_addr_aligned_kb:4,segment_size_mb:40,{_EXPANDABLE}",
        **_ON_ASCEND,
    },
    "rejection": {"changes": (f"{_SHARE},throw_on_cudamalloc_oom:True",), **_ON_CUDA},
    "switching": {"changes": (_EXPANDABLE, _FIXED)},
    "changing": {"changes": ("max_split_size_mb:20", "", "roundup_power2_divisions:2"), **_ON_CUDA},
}
SCENARIOS = {
    f"{name}-{use}": Scenario(settings=settings, **_USES[use])
    for name, settings in _SETTINGS.items()
    for use in _USES
} | {
    f"{name}-{use}": Scenario(**options, **_USES[use])
    for name, options in _RARER.items()
    for use in ("streams", "tight")
    if (name, use) not in [("changing", "tight")]
}


def generate(scenario, seed, steps):
    """Operations as JSON lists. One that gives something back names the step that took it."""
    rng = random.Random(seed)

    def size():
        if rng.random() < 0.5:
            return int(2 ** rng.uniform(0, 28))
        return rng.choice(EDGES_MIB) * MiB + rng.choice(NUDGES)

    operations, blocks, graphs = [], [], []
    if scenario.fraction:
        operations.append(["limit", scenario.fraction])
    for step in range(len(operations), steps):
        roll = rng.random()
        if roll < 0.02:
            operations.append(["empty_cache"])
        elif roll < 0.04 and scenario.changes:
            operations.append(["configure", rng.choice(scenario.changes)])
        elif roll < 0.04 and scenario.graphs:
            operations.append(["capture_graph", [size() for _ in range(rng.randint(1, 8))]])
            graphs.append(step)
            blocks.append(step)  # Its output, which may go before the graph or outlive it.
        elif roll < 0.06 and graphs:
            graph = rng.choice(graphs)
            # Both vendors fail an internal assertion if an expandable pool is emptied in parts.
            output_first = _EXPANDABLE in scenario.settings and graph in blocks
            (blocks if output_first else graphs).remove(graph)
            operations.append(["release" if output_first else "release_graph", graph])
        elif roll < 0.49 and blocks:
            operations.append(["release", blocks.pop(rng.randrange(len(blocks)))])
        else:
            operations.append(["allocate", size(), rng.randrange(scenario.streams)])
            blocks.append(step)
    operations += [["release", step] for step in blocks]
    operations += [["release_graph", step] for step in graphs]
    return [*operations, ["empty_cache"]]


class Player:
    def __init__(self, device):
        self._device = device
        self._blocks, self._graphs = {}, {}

    def play(self, operations):
        """Yield `[allocated, reserved]` after each operation. A refusal shows as no growth."""
        for step, (name, *arguments) in enumerate(operations):
            getattr(self, f"_{name}")(step, *arguments)
            stats = self._device.allocator_stats()
            yield [stats.allocated_bytes, stats.reserved_bytes]

    def _allocate(self, step, nbytes, stream=0):
        try:
            self._blocks[step] = self._device.allocate(nbytes, stream=stream)
        except kvbudget.DeviceOutOfMemoryError:
            self._blocks[step] = None

    def _release(self, _step, taken_at):
        if (block := self._blocks.pop(taken_at)) is not None:
            self._device.release(block)

    def _capture_graph(self, step, sizes):
        def forward_pass():
            self._allocate(step, sizes[0])
            for size in sizes[1:]:
                self._blocks["input"] = self._blocks[step]
                self._allocate(step, size)
                self._release(step, "input")

        self._graphs[step] = self._device.capture_graph(forward_pass)

    def _release_graph(self, _step, taken_at):
        self._device.release_graph(self._graphs.pop(taken_at))

    def _configure(self, _step, text):
        self._device.process.change_settings(text)

    def _limit(self, _step, fraction):
        self._device.controls.set_fraction(fraction)

    def _empty_cache(self, _step):
        self._device.empty_cache()
