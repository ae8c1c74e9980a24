"""How `kvbudget fit` grows with the length of the recording, replays included."""

import contextlib
import io
import sys
import time
import tracemalloc

from kvbudget.cli._main import main

ROUNDS = 3
STEPS = 20
# A training loop whose activations are of uneven sizes, so that small cards fragment.
TRAINING = """
import random, sys, kvbudget
device, rng = kvbudget.open_device(), random.Random(0)
sizes = [rng.randrange(1 << rng.randrange(12, 28)) for _ in range(250)]
weights = [device.allocate(size) for size in sizes[:50]]
for _ in range(int(sys.argv[1])):
    kept = []
    for size in sizes:
        scratch = device.allocate(2 * size)
        kept.append(device.allocate(size))
        device.release(scratch)
    for handle in reversed(kept):
        device.release(handle)
"""


def _fit(steps: int) -> None:
    command = ["fit", "--device", "fake:0", "--", sys.executable, "-c", TRAINING, str(steps)]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        assert main(command) == 0


def _seconds(steps: int, runs: int) -> float:
    """This process's own time for a run, which leaves out the command's."""
    started = time.process_time()
    for _ in range(runs):
        _fit(steps)
    return (time.process_time() - started) / runs


def _peak_bytes(steps: int) -> int:
    tracemalloc.start()
    _fit(steps)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def measure() -> list[tuple[str, float, str]]:
    # Both sides run equally long, or only the short one could slip between bursts of other load.
    rounds = [(_seconds(10 * STEPS, runs=1), _seconds(STEPS, runs=10)) for _ in range(ROUNDS)]
    long, short = map(min, zip(*rounds, strict=True))
    memory = _peak_bytes(10 * STEPS) / _peak_bytes(STEPS)
    return [
        ("fit's time on a trace of 200,000 events / 20,000", long / short, "<= 10"),
        ("fit's host memory on a trace of 200,000 events / 20,000", memory, "<= 10"),
    ]
