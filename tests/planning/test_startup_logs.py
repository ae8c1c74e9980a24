"""The estimates against public start-up logs. Run with -rP to see the figures that the docs give.

The logs' figures are model-transcribed. Those of vLLM 0.27 to 0.32 are planned as 0.33 with their
own sampler, which made no copy of the logits, and those of vllm-ascend as 0.23. An unknown compile
cache counts as cold.
"""

import statistics

import attrs
import pytest

from kvbudget import GiB
from kvbudget_vllm import engines
from kvbudget_vllm._releases import v0_33
from kvbudget_vllm._tensors import plain_sampler
from tests.planning.models import HERE, QWEN3_8B, json_lines

LOGS = json_lines(HERE / "startup-logs.jsonl")
[UNIFIED] = [log for log in LOGS if "gb10" in log["args"]]


@pytest.fixture
def errors(cli, model, monkeypatch):
    """How far the estimate, and the two ends of its range, lie above what was logged."""

    [engine] = (each for each in engines if each.name == "vllm-0.33")
    older = attrs.evolve(v0_33.RELEASE, sampler=plain_sampler, card_sampler=lambda *_: None)
    monkeypatch.setattr(engine, "_release", older)

    def planned(log):
        result = cli("plan", model(log["config"]), *log["args"].split(), "--json")
        cache = result.json["memory"]["kv_cache"]
        return [cache[key] / GiB - log["kv_gib"] for key in ("bytes", "low", "high")]

    return planned


def test_cache_sizes_match_the_logs(errors):
    rows = [errors(log) for log in LOGS if log is not UNIFIED]
    sizes = [abs(error) for error, _, _ in rows]
    inside = [low <= 0 <= high for _, low, high in rows]
    median, width = statistics.median(sizes), statistics.median(high - low for _, low, high in rows)
    print(f"median error {median:.2f} GiB, worst {max(sizes):.2f}")
    print(f"{sum(inside)} of {len(inside)} in range, median width {width:.2f}")
    assert median <= 0.25
    assert max(sizes) <= 1
    assert statistics.mean(inside) >= 0.9
    assert width <= 1.5


def test_unified_memory_is_in_range_and_warned_of(errors, cli):
    error, low, high = errors(UNIFIED)
    assert low <= 0 <= high
    assert "shares the host's memory" in cli("plan", QWEN3_8B, "--device", "gb10").err
    print(f"unified memory: error {error:.2f} GiB, width {high - low:.2f}")
