"""From the stages' reports to the verdict that ``plan`` would print."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs

from kvbudget import format_size
from kvbudget.planning import Advice, Memory, Plan, Stage, Verdict, config_fingerprint
from kvbudget.planning.emulated import Failure, Host, Job
from kvbudget.rules import requested as share_of_card
from kvbudget_vllm._dry_run import blocks
from kvbudget_vllm._dry_run.stage import Report

_TOKENS = re.compile(r"KV cache size: ([\d,]+) tokens")
_CHOICE = re.compile(
    r"(Using .{1,80}?(?:[Bb]ackend|Kernel|sampling)\b(?: for \w+)?|Selected \w+ for \w+)"
)
_TABLED = re.compile(r"^ +(?:linear|moe) +\| +\d+ \| (?!unquantized)(\w+)", re.MULTILINE)
_LONGEST = re.compile(r"estimated maximum model length is (\d+)")
_SHORT_BY = re.compile(r"([\d.]+) GiB KV cache is needed.*?\(([\d.]+) GiB")


@attrs.define(kw_only=True)
class Outcome:
    """As much as is known of one start-up. ``pool`` is the scheduler's config of the cache."""

    host: Host
    job: Job
    messages: list[str]
    warnings: list[str] = attrs.field(factory=list)
    config: Any = None
    cards: int = 1
    pool: Any = None
    worker_configs: list[Any] = attrs.field(factory=list)
    reports: list[Report] = attrs.field(factory=list)
    failure: Failure | None = None


def verdict(outcome: Outcome) -> Verdict:
    host, reports = outcome.host, outcome.reports
    chosen = [found[1] for found in map(_CHOICE.match, outcome.messages) if found]
    chosen = [each.partition(" ")[2] for each in chosen]
    chosen += [name for each in outcome.messages for name in _TABLED.findall(each)]
    common: dict[str, Any] = {
        "device": host.card.name,
        "engine": host.engine,
        "settings": _settings(outcome.config) if outcome.config else {},
        "cards": outcome.cards,
        "backends": tuple(
            dict.fromkeys([*(b for each in reports for b in each.backends), *chosen])
        ),
        "warnings": (*dict.fromkeys(outcome.warnings), *_unloaded(host)),
    }
    measured = bool(reports) and all(each.meter.has_profile for each in reports)
    costs = [blocks.block_bytes(each) for each in outcome.worker_configs] or [0] * len(reports)
    memories = [_memory(outcome, *each) for each in zip(reports, costs, strict=False) if measured]
    tightest = min(range(len(memories)), key=lambda at: _room(outcome, at, costs), default=None)
    common["assumptions"] = reports[tightest or 0].assumptions if reports else host.assumptions()
    profile = None if tightest is None else reports[tightest].meter.profile(_labels(outcome))
    host.keep(profile, [each.history for each in reports if each.history])
    if outcome.failure:
        return _refusal(
            outcome, outcome.failure, None if tightest is None else memories[tightest], common
        )
    assert tightest is not None
    printed = [found[1] for found in map(_TOKENS.search, outcome.messages) if found]
    tokens = int(printed[-1].replace(",", "")) if printed else None
    cache = blocks.describe(outcome.config, outcome.pool, max(costs), tokens)
    least = (cache.blocks_per_request + 1) * costs[tightest]
    memory = memories[tightest]
    return Plan(
        fits=True,
        marginal=(memory.kv_cache.basis != "given" and 0 < least > memory.kv_cache.low)
        or any(each.headroom.low < 0 for each in memories),
        memory=memory,
        cache=cache,
        stages=tuple(
            Stage(layers=each.layers, parameter_bytes=each.parameter_bytes, block_bytes=cost)
            for each, cost in zip(reports, costs, strict=True)
        ),
        **common,
    )


def _refusal(outcome: Outcome, failure: Failure, memory: Memory | None, common: Any) -> Verdict:
    shortfall = max(0, -memory.kv_cache.bytes) if memory else 0
    if found := _SHORT_BY.search(failure.message):
        shortfall = round((float(found[1]) - float(found[2])) * 2**30)
    if memory and 0 < shortfall < memory.kv_cache.high - memory.kv_cache.bytes:
        doubt = f"It is only {format_size(shortfall)} short, which is within the estimates' range."
        common["warnings"] += (doubt,)
    advice = []
    if outcome.job.advice and (found := _LONGEST.search(failure.message)):
        summary = "the longest context that vLLM says would fit"
        advice.append(Advice(args=("--max-model-len", found[1]), summary=summary, marginal=True))
    return Verdict(
        fits=False,
        memory=memory,
        problem=failure.message,
        phase=outcome.host.phase,
        shortfall_bytes=shortfall,
        advice=tuple(advice),
        **common,
    )


def _room(outcome: Outcome, place: int, costs: list[int]) -> float:
    """How many blocks a stage's profile run left room for."""
    available = outcome.reports[place].available_bytes or 0
    return (
        available / costs[place] if costs[place] else available if not any(costs) else float("inf")
    )


def _memory(outcome: Outcome, report: Report, block_cost: int) -> Memory:
    cache_config = outcome.config.cache_config
    pool_bytes = outcome.pool.num_blocks * block_cost if outcome.pool else 0
    extensible = getattr(cache_config, "enable_extensible_kv_cache", False)
    overridden = cache_config.num_gpu_blocks_override is not None
    sized_late = outcome.pool and (extensible or overridden)
    charged = ["weights", "activations", "non_torch", *["graphs"] * report.charges_graphs]
    requested = share_of_card(outcome.host.card.total_bytes, _utilization(outcome.config))
    if extensible and _utilization(outcome.config) == 1:
        charged.append("context")
    return report.meter.memory(
        requested_bytes=report.requested_bytes or requested,
        cache_bytes=pool_bytes if sized_late else report.available_bytes or 0,
        cache_taken_bytes=pool_bytes,
        padding_bytes=max(0, (report.tensor_bytes or 0) - pool_bytes) if outcome.pool else 0,
        charged=() if overridden or cache_config.kv_cache_memory_bytes else charged,
        graph_bytes=report.graph_bytes,
        charges_unused=report.charges_unused,
        assumptions=report.assumptions,
    )


def _utilization(config: Any) -> float:
    cache = config.cache_config
    return float(getattr(cache, "resolved_gpu_memory_utilization", cache.gpu_memory_utilization))


def _settings(config: Any) -> dict[str, Any]:
    dtype = str(config.model_config.dtype).removeprefix("torch.")
    cache_dtype = config.cache_config.cache_dtype
    return {
        "max_model_len": config.model_config.max_model_len,
        "max_num_batched_tokens": config.scheduler_config.max_num_batched_tokens,
        "max_num_seqs": config.scheduler_config.max_num_seqs,
        "gpu_memory_utilization": _utilization(config),
        "tensor_parallel_size": config.parallel_config.tensor_parallel_size,
        "pipeline_parallel_size": config.parallel_config.pipeline_parallel_size,
        "dtype": dtype,
        "kv_cache_dtype": dtype if cache_dtype == "auto" else cache_dtype,
    }


def _labels(outcome: Outcome) -> dict[str, str]:
    settings = _settings(outcome.config)
    names = ["dtype", "max_num_batched_tokens", "max_num_seqs"]
    names += ["tensor_parallel_size", "pipeline_parallel_size"]
    labels = {name: str(settings[name]) for name in names}
    labels |= {"device": outcome.host.card.name, "dry_run": outcome.host.engine}
    if (path := Path(outcome.config.model_config.model, "config.json")).exists():
        labels["model"] = config_fingerprint(json.loads(path.read_bytes()))
    return labels


def _unloaded(host: Host) -> Iterator[str]:
    for remark in host.simulation.remarks:
        if remark.kind == "library":
            yield f"{remark.subject} did not load, so vLLM may have chosen other kernels."
