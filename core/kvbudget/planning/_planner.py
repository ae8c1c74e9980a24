"""One plan: each stage's memory, the blocks that all can hold, and whether the engine starts."""

import math
from collections.abc import Hashable
from typing import NamedTuple

from kvbudget._layout.groups import ceil_div
from kvbudget._layout.pool import NULL_BLOCKS, BlockCost, Pool
from kvbudget._profile import Profile
from kvbudget._units import MiB, format_size
from kvbudget.planning._deployment import Deployment, Request, deploy
from kvbudget.planning._measured import measured_startup
from kvbudget.planning._models.parts import LatentAttention
from kvbudget.planning._records import Cache, Memory, Plan, Stage
from kvbudget.planning._settings import Settings
from kvbudget.planning._sizing import size_rank
from kvbudget.planning._startup import Startup, play_startup


class Rank(NamedTuple):
    startup: Startup
    cost: BlockCost
    memory: Memory


class Outcome(NamedTuple):
    """A bare plan, with the working that advice and notes need."""

    plan: Plan
    deployment: Deployment
    ranks: list[Rank]
    tightest: Rank


class Planner:
    """Plans one request under various settings, playing each distinct start-up only once."""

    def __init__(self, request: Request, saved: Profile | None) -> None:
        self._request = request
        self._saved = saved
        self._played: dict[Hashable, Startup] = {}

    def solve(self, settings: Settings) -> Outcome:
        deployment = deploy(self._request, settings)
        pool = deployment.pool()
        costs = [pool.cost(layers) for layers in deployment.stages]
        dearest = max(cost.block_bytes for cost in costs)
        ranks = []
        for layers, cost in zip(deployment.stages, costs, strict=True):
            startup = self._startup(deployment, layers)
            given = _given_bytes(deployment, pool, cost.block_bytes, dearest)
            ranks.append(Rank(startup, cost, size_rank(deployment, startup, len(layers), given)))
        return _judge(deployment, pool, ranks)

    def _startup(self, deployment: Deployment, layers: range) -> Startup:
        if self._saved:
            return measured_startup(deployment, self._saved)
        model = deployment.model
        length_matters = model.tower or model.has(LatentAttention) or deployment.length < 1024
        key = (
            (layers, len(deployment.stages), deployment.split.ranks, model.tower),
            (deployment.batch_tokens, deployment.sequences, length_matters and deployment.length),
            (deployment.compiles, deployment.extensible),
        )
        if key not in self._played:
            self._played[key] = play_startup(deployment, layers)
        return self._played[key]


def _given_bytes(deployment: Deployment, pool: Pool, block_bytes: int, dearest: int) -> int | None:
    """The cache that the user's flags fix on a rank. The dearest stage's blocks set the count."""
    settings, length = deployment.settings, deployment.length
    blocks, nbytes = settings.num_gpu_blocks_override, settings.kv_cache_memory_bytes
    if settings.kv_tokens:
        needed = pool.blocks_per_request(length)
        blocks = max(needed, ceil_div(settings.kv_tokens * needed, length)) + NULL_BLOCKS
    if blocks:
        return blocks * block_bytes
    if nbytes is None or block_bytes == dearest:
        return nbytes
    return nbytes // dearest * block_bytes


def _granule_bytes(deployment: Deployment) -> int:
    """The driver maps an extensible cache in pieces."""
    return 2 * MiB if deployment.extensible else 1


def _blocks(deployment: Deployment, rank: Rank, cache_bytes: int) -> int:
    return rank.cost.blocks_within(cache_bytes, _granule_bytes(deployment))


def _judge(deployment: Deployment, pool: Pool, ranks: list[Rank]) -> Outcome:
    """Every rank takes the fewest blocks that any can hold."""
    caching = [rank for rank in ranks if rank.cost.block_bytes]
    tightest = min(caching, key=lambda rank: rank.memory.kv_cache.bytes / rank.cost.block_bytes)
    blocks = min(_blocks(deployment, rank, rank.memory.kv_cache.bytes) for rank in caching)
    fewest = min(_blocks(deployment, rank, rank.memory.kv_cache.low) for rank in caching)
    if tightest.memory.kv_cache.basis == "given":
        tightest = min(ranks, key=lambda rank: rank.memory.headroom.bytes)
    length = deployment.length
    if deployment.settings.max_model_len == -1:
        length = pool.longest_request(blocks, length) or length
    cache = _cache(deployment, pool, blocks, length, max(r.cost.block_bytes for r in ranks))
    problem, shortfall = _problem(deployment, cache, length, ranks, tightest)
    least = pool.blocks_per_request(1 if deployment.settings.max_model_len == -1 else length)
    strained = fewest - NULL_BLOCKS < least or any(rank.memory.headroom.low < 0 for rank in ranks)
    plan = Plan(
        fits=problem is None,
        marginal=problem is None and strained,
        device=deployment.request.card.info.name,
        engine=deployment.request.engine.name,
        settings={
            "max_model_len": length,
            "max_num_batched_tokens": deployment.batch_tokens,
            "max_num_seqs": deployment.sequences,
            "gpu_memory_utilization": deployment.utilization,
            "tensor_parallel_size": deployment.split.ranks,
            "pipeline_parallel_size": len(ranks),
            "dtype": deployment.dtype,
            "kv_cache_dtype": deployment.cache_dtype,
        },
        memory=tightest.memory,
        cache=cache,
        stages=tuple(
            Stage(
                layers=len(layers),
                parameter_bytes=rank.startup.parameter_bytes,
                block_bytes=rank.cost.block_bytes,
            )
            for layers, rank in zip(deployment.stages, ranks, strict=True)
        ),
        problem=problem,
        shortfall_bytes=shortfall,
    )
    return Outcome(plan, deployment, ranks, tightest)


def _cache(deployment: Deployment, pool: Pool, blocks: int, length: int, block_bytes: int) -> Cache:
    concurrency = pool.concurrency(blocks, length)
    return Cache(
        block_size=pool.block_size,
        num_blocks=blocks,
        kv_tokens=math.floor(concurrency * length),
        max_concurrency=round(concurrency, 4),
        resident_requests=pool.resident_requests(blocks, length),
        largest_model_len=pool.longest_request(blocks, deployment.longest_length),
        blocks_per_request=pool.blocks_per_request(length),
        block_bytes=block_bytes,
        state_bytes=block_bytes * sum(group.state_blocks for group in pool.groups),
    )


def spare_bytes(deployment: Deployment, memory: Memory) -> int:
    """Headroom as far as it decides a plan. Graphs that go unreserved only earn a warning."""
    unreserved = 0 if deployment.request.engine.reserves_graphs else memory.graphs.bytes
    return memory.headroom.bytes + unreserved


def _problem(
    deployment: Deployment, cache: Cache, length: int, ranks: list[Rank], tightest: Rank
) -> tuple[str | None, int]:
    """The reason why the engine would not start, and the bytes lacking."""
    memory = tightest.memory
    free = memory.total.bytes - memory.context.bytes
    if not deployment.extensible and memory.requested.bytes > free:
        return (
            f"A utilization of {deployment.utilization:g} asks for "
            f"{format_size(memory.requested.bytes)}, but only {format_size(max(free, 0))} is free.",
            memory.requested.bytes - free,
        )
    lacking = -min(spare_bytes(deployment, rank.memory) for rank in ranks)
    if lacking > 0:
        return f"With this cache size, each card needs {format_size(lacking)} more.", lacking
    needed = cache.blocks_per_request + NULL_BLOCKS
    need, rank = max(
        ((rank.cost.mapped_bytes(needed, _granule_bytes(deployment)), rank) for rank in ranks),
        key=lambda pair: pair[0] - pair[1].memory.kv_cache.bytes,
    )
    left = rank.memory.kv_cache.bytes
    if left >= need:
        return None, 0
    state = f"has {format_size(left)}" if left > 0 else "has no room at all"
    return (
        f"One request of {length:,} tokens needs {format_size(need)} of cache, and the cache "
        f"{state}: {format_size(need - left)} short.",
        need - left,
    )
