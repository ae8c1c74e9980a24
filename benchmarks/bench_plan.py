"""The planner against kvfit and against vLLM's own planning code, and at ten times the size.

kvfit is installed into a temporary folder and needs the Hub. vLLM runs under the interpreter that
VLLM_PYTHON names, or under this one. A comparison that cannot run is left out, with the reason.
"""

import functools
import gc
import json
import operator
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path

from kvbudget.cards import list_cards
from kvbudget.planning import plan
from tests.planning.models import CONFIGS, GEMMA3_27B, LLAMA_8B, LLAMA_70B, QWEN3_SMALL

ROOT = Path(__file__).parents[1]
MODELS = ROOT / "examples" / "models"
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Dense, windowed, routed, latent and recurrent models, at their published depths.
MIX = (
    QWEN3_SMALL,
    LLAMA_8B,
    LLAMA_70B,
    GEMMA3_27B,
    CONFIGS["qwen3-moe"] | {"num_hidden_layers": 48},
    CONFIGS["deepseek-v3"] | {"num_hidden_layers": 61},
    CONFIGS["qwen3-next"] | {"num_hidden_layers": 48},
)

Row = tuple[str, float, str]


def measure() -> list[Row]:
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for comparison in (_against_kvfit, _against_vllm, _layout_search, _at_ten_times):
            try:
                rows += comparison(Path(scratch))
            except subprocess.CalledProcessError as error:
                reason = error.stderr.strip().rpartition("\n")[2]
                print(f"skipped {comparison.__name__}: {reason}", file=sys.stderr)
    return rows


def _run(*command: object, stdin: str = "", **environment: str) -> str:
    return subprocess.run(
        [str(word) for word in command],
        input=stdin,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=True,
    ).stdout


def _best_seconds(*calls: Callable[[], object], rounds: int) -> list[float]:
    """Taking turns exposes every side to the same load."""
    times = [
        [timeit.timeit(call, "gc.enable()", number=1) for call in calls] for _ in range(rounds)
    ]
    return [min(column) for column in zip(*times, strict=True)]


def _against_kvfit(scratch: Path) -> Iterator[Row]:
    python = sys.executable
    _run(python, "-m", "pip", "install", "--target", scratch / "kvfit", "kvfit==0.3.0")
    fetch = (
        f"import huggingface_hub as hub; print(hub.hf_hub_download({HUB_MODEL!r}, 'config.json'))"
    )
    local = _run(python, "-c", fetch).strip()
    ours = (python, "-m", "kvbudget", "plan", "--device", "h100-80gb", "--max-model-len", 4096)
    theirs = (python, "-m", "kvfit", HUB_MODEL, "--hardware", "h100-80", "--context", 4096)
    # An installed package has its bytecode, which a checkout may lack.
    compiled = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(scratch / "bytecode")}
    kvfit, from_config, from_hub = _best_seconds(
        lambda: _run(*theirs, PYTHONPATH=str(scratch / "kvfit"), **compiled),
        lambda: _run(*ours, local, **compiled),
        lambda: _run(*ours, HUB_MODEL, **compiled),
        rounds=15,
    )
    print(f"kvfit {kvfit:.2f} s, config {from_config:.2f} s, Hub {from_hub:.2f} s", file=sys.stderr)
    yield "plan, whole process, local config: time against kvfit", from_config / kvfit, "<= 1"
    yield "plan, whole process, Hub id: time against kvfit", from_hub / kvfit, ""


def _against_vllm(scratch: Path) -> Iterator[Row]:
    """A batch of cases, in CPU time. Both sides read the config afresh and count resident requests.

    Imports are left out, by running each model once beforehand. Advice is off, as vLLM gives none.
    """
    cases = []
    for number, config in enumerate(MIX):
        folder = scratch / str(number)
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        for length, ranks, stages in ((2048, 4, 1), (8192, 2, 2), (32768, 1, 1)):
            settings = {"tensor_parallel_size": ranks, "pipeline_parallel_size": stages}
            settings |= {"kv_cache_memory_bytes": 20 << 30, "max_model_len": length}
            cases.append((str(folder), "h100-80gb", settings))
    lines = "".join(json.dumps(case) + "\n" for case in [*cases[2::3], *cases])
    python = os.environ.get("VLLM_PYTHON", sys.executable)
    output = _run(python, ROOT / "tools" / "_vllm_reference.py", stdin=lines)
    answers = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    theirs, ours = [], []
    for (folder, card, settings), answer in zip(cases, answers[len(MIX) :], strict=True):
        job = functools.partial(plan, folder, card, advice=False, **settings)
        assert job().cache.num_blocks == answer["cache"]["num_blocks"]
        theirs.append(answer["seconds"])
        ours.append(timeit.timeit(job, "gc.enable()", time.process_time, number=5) / 5)
    means = (statistics.mean(side) * 1e3 for side in (theirs, ours))
    print("a case: vLLM {:.0f} ms, kvbudget {:.1f} ms".format(*means), file=sys.stderr)
    label = "plan in a running process: times faster than vLLM's code"
    yield label, sum(theirs) / sum(ours), ">= 100"
    yield f"{label}, least in any case", min(map(operator.truediv, theirs, ours)), ""


def _layout_search(scratch: Path) -> Iterator[Row]:
    every_card = ",".join(card.key for card in list_cards())
    routed = scratch / "routed.json"
    routed.write_text(json.dumps(CONFIGS["deepseek-v3"] | {"num_hidden_layers": 61}))
    compiled = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(scratch / "bytecode")}
    for kind, model, ranks in (("dense", MODELS / "qwen3-32b", 1), ("routed", routed, 8)):
        command = (sys.executable, "-m", "kvbudget", "plan", model, "--max-model-len", 8192)
        whole = functools.partial(_run, *command, **compiled)
        one, search = _best_seconds(
            functools.partial(whole, "--device", "h200", "--tensor-parallel-size", ranks),
            functools.partial(whole, "--device", every_card, "--requests", 200),
            rounds=5,
        )
        yield f"layouts of a {kind} model on every card: time / one plan", search / one, "<= 10"


def _at_ten_times(scratch: Path) -> Iterator[Row]:
    config = json.loads((MODELS / "qwen3-32b" / "config.json").read_text())

    def job(layers: int, stages: int) -> Callable[[], object]:
        path = scratch / f"{layers}.json"
        path.write_text(json.dumps(config | {"num_hidden_layers": layers}))
        return lambda: plan(
            path, "h200", tensor_parallel_size=2, pipeline_parallel_size=stages, advice=False
        )

    for grown, pair in {
        "layers": (job(64, 1), job(640, 1)),
        "ranks": (job(64, 4), job(64, 40)),
        "layers and ranks": (job(64, 4), job(640, 40)),
    }.items():
        usual, large = _best_seconds(*pair, rounds=5)
        yield f"plan with ten times the {grown}: time", large / usual, "<= 10"
        usual, large = map(_peak_bytes, pair)
        yield f"plan with ten times the {grown}: host memory", large / usual, "<= 10"


def _peak_bytes(call: Callable[[], object]) -> int:
    gc.collect()  # This empties the free lists, which would hide a small run's objects.
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


if __name__ == "__main__":
    for label, ratio, target in measure():
        print(f"{ratio:8.2f}  {target:<7} {label}")
