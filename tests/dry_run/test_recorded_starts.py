"""Start-ups that the reference data's own, separately written stand-ins ran to a result."""

import json
import shlex
from pathlib import Path
from typing import NamedTuple

import pytest

from kvbudget import GiB
from kvbudget.planning import dry_run
from kvbudget.planning.emulated import Session
from tests.conftest import SHARED
from tests.dry_run.logs import dry_runs, read_logs, with_processor

pytestmark = [pytest.mark.dry_run, pytest.mark.timeout(1800)]

RECORDED = SHARED / "prototypes" / "engine-on-fake"
_NOT_VLLMS = "--stop-after", "--rank"  # Here every stage runs, and to the end.
_LOGGED = "--dtype float16 --max-model-len 32768 --gpu-memory-utilization 0.6"
_FEW = "--max-num-seqs 16"
# The model, its flags, and the recorded weights and cache in GiB.
ASCEND = {
    "eager": ("models/Qwen--Qwen3-0.6B", "--enforce-eager", 1.14, 54.58),
    "offline": ("models/Qwen--Qwen3-0.6B", "", 1.14, 54.57),
    "half": ("more-models/qwen2.5-14b-instruct", "--dtype float16 --enforce-eager", 27.51, 28.19),
    "graphs": ("more-models/qwen2.5-14b-instruct", _LOGGED, 27.51, 8.68),
    "experts": ("models/Qwen--Qwen3-30B-A3B", f"-tp 2 {_FEW}", 28.48, 27.44),
    "spread": ("models/Qwen--Qwen3-30B-A3B", f"-tp 4 -ep {_FEW}", 14.27, 41.64),
    "latent": ("more-models/deepseek-ai--DeepSeek-V2-Lite", _FEW, 29.42, 26.49),
    "tower": (
        "more-models/Qwen--Qwen2.5-VL-7B-Instruct",
        _LOGGED + """ --limit-mm-per-prompt '{"image": 1}'""",
        15.57,
        15.70,
    ),
    "recurrent": ("models/Qwen--Qwen3.5-27B", f"-tp 2 {_FEW}", 25.52, 28.46),
    "window": ("models/gemma-3-27b-text", f"-tp 2 --max-model-len 32768 {_FEW}", 25.50, 4.89),
}


class Start(NamedTuple):
    name: str
    release: str
    card: str
    words: list
    recorded: dict


def cuda_starts():
    if not RECORDED.is_dir():
        return
    results = map(json.loads, (RECORDED / "results.jsonl").read_text().splitlines())
    ran = {(r["case"], r["vllm"], r["card"]): r for r in results if "error" not in r}
    for path in sorted((RECORDED / "cases").glob("*.txt")):
        release, _, card = path.stem.partition("-")
        for name, *words in map(shlex.split, path.read_text().splitlines()):
            if result := ran.pop((name, release, card), None):
                yield Start(name, release, card, words, result)
    assert not ran


def model_folder(word, shared, folder):
    """A word under stubs/ names a config with a stand-in processor, or one that a log carries."""
    if word.startswith("data/"):
        return shared / word
    name = Path(word).name
    for model in (shared / "data").glob(f"*models/{name}"):
        return with_processor(shared, model, folder)
    return next(log.model for log in read_logs(shared, folder) if log.name == name)


@pytest.fixture(scope="module")
def session():
    with Session() as kept:
        yield kept


def show(result):
    assert result.fits, result.problem
    weights, cache = result.memory.weights.bytes / GiB, result.memory.kv_cache.bytes / GiB
    print(f"weights {weights:.3f} GiB, cache {cache:.3f} GiB")
    return weights, cache


@pytest.mark.parametrize(
    "start", list(cuda_starts()), ids=lambda each: f"{each.release}-{each.card}-{each.name}"
)
def test_a_start_on_cuda(start, shared, session, tmp_path, monkeypatch):
    monkeypatch.chdir(shared)  # Drafts are named from there.
    words, variables = list(start.words), {}
    while "=" in words[0]:
        variables.update([words.pop(0).split("=", 1)])
    for flag in set(_NOT_VLLMS).intersection(words):
        del words[words.index(flag) : words.index(flag) + 2]
    result = dry_run(
        model_folder(words[0], shared, tmp_path),
        start.card,
        engine=f"vllm-{start.release}",
        args=words[1:],
        compile_cache="warm" if start.name.endswith("-warm") else "cold",
        environment=variables,
        session=session,
    )
    recorded = start.recorded
    if "--stop-after" in start.words and "exceeds available Mamba" in (result.problem or ""):
        assert recorded["blocks"] < result.settings["max_num_seqs"]  # It stopped before this check.
        return
    weights, _ = show(result)
    assert recorded["parameter_bytes"] in [each.parameter_bytes for each in result.stages]
    # The recorded runs took symmetric memory from the allocator, and so counted it as weights.
    symmetric = 0.55 * any("Indexer" in each for each in result.backends)
    assert -0.01 - symmetric <= weights - recorded["weights_gib"] <= 0.01


@pytest.mark.parametrize("name", ASCEND)
def test_a_start_on_ascend(name, shared, session, tmp_path):
    """The recorded caches leave out what the allocator cannot see."""
    model, flags, recorded_weights, recorded_cache = ASCEND[name]
    result = dry_run(
        with_processor(shared, shared / "data" / model, tmp_path),
        "ascend-910b-64gb",
        engine="vllm-ascend-0.35.0rc1",
        args=shlex.split(flags),
        offline=name == "offline",
        environment={},
        session=session,
    )
    weights, cache = show(result)
    assert weights == pytest.approx(recorded_weights, abs=0.03)
    assert cache <= recorded_cache + 0.05
    assert cache + result.memory.non_torch.bytes / GiB >= recorded_cache - 0.3


def test_the_logged_starts_on_ascend(shared, tmp_path):
    logs = [log for log in read_logs(shared, tmp_path) if log.card.platform == "ascend"]
    for log, result, _ in dry_runs(logs):
        print(log.name, end=": ")
        weights, cache = show(result)
        assert weights == pytest.approx(log.figures["weights_gib"], abs=0.03)
        assert cache == pytest.approx(log.kv_gib, abs=1.05)  # The recorded runs' worst.
