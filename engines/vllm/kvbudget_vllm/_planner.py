"""One plan: each stage's memory, the blocks that all can hold, and whether the engine starts."""

import math
from typing import NamedTuple

from kvbudget.models import ModelFiles
from kvbudget.planning import Cache, Plan, Request, Stage
from kvbudget_vllm import _checks
from kvbudget_vllm._cache_size import given_bytes
from kvbudget_vllm._features import Features, read_model_files, settle
from kvbudget_vllm._paging.pool import BlockPool
from kvbudget_vllm._rank import Rank, size_rank
from kvbudget_vllm._release import Release
from kvbudget_vllm._settings import Settings


class Outcome(NamedTuple):
    """A bare plan, with the working that advice and notes need."""

    plan: Plan
    settings: Settings
    features: Features
    ranks: list[Rank]
    tightest: Rank


def solve(
    request: Request, release: Release, settings: Settings, files: ModelFiles | None = None
) -> Outcome:
    """Every rank takes the fewest blocks that any can hold."""
    features = settle(request, release, settings, files or read_model_files(request, settings))
    pool, sizing, length = features.pool, features.sizing, features.context.length
    costs = pool.costs()
    block_bytes = [cost.block_bytes for cost in costs]
    given = given_bytes(settings, release, costs, length, pool.blocks_per_request(length))
    ranks = [
        size_rank(request, release, settings, features, *stage)
        for stage in zip(features.parallel.stages, costs, given, strict=True)
    ]

    caching = [rank for rank in ranks if rank.cost.block_bytes]
    blocks, fewest = (
        min(
            rank.cost.blocks_within(getattr(rank.memory.kv_cache, end), sizing.granule_bytes)
            for rank in caching
        )
        for end in ("bytes", "low")
    )
    tightest = min(caching, key=lambda rank: rank.memory.kv_cache.bytes / rank.cost.block_bytes)
    if tightest.memory.kv_cache.basis == "given":
        tightest = min(ranks, key=lambda rank: rank.memory.headroom.bytes)
    if settings.max_model_len == -1:
        length = pool.longest_request(blocks, length) or length
    cache = _cache(pool, blocks, length, features.context.longest, max(block_bytes))

    needed = cache.blocks_per_request + pool.reserved_blocks
    problem = (
        _checks.kernels_run(release, features, settings)
        or _checks.request_is_free(sizing, tightest.memory)
        or _checks.cache_has_room(sizing, ranks)
        or _checks.cache_holds_a_request(sizing, ranks, needed, length)
        or _checks.sequences_have_blocks(features, ranks)
    )
    least = pool.blocks_per_request(1 if settings.max_model_len == -1 else length)
    strained = (
        fewest - pool.reserved_blocks < least
        or any(rank.memory.headroom.low < 0 for rank in ranks)
        or _checks.may_lack_blocks_for_graphs(features, ranks)
    )
    plan = Plan(
        fits=problem is None,
        marginal=problem is None and strained,
        device=request.card.name,
        engine=release.name,
        cards=features.parallel.cards,
        settings={
            "max_model_len": length,
            "max_num_batched_tokens": features.batch.tokens,
            "max_num_seqs": features.batch.sequences,
            "gpu_memory_utilization": sizing.utilization,
            "tensor_parallel_size": features.parallel.split.ranks,
            "pipeline_parallel_size": len(ranks),
            "dtype": features.dtypes.model,
            "kv_cache_dtype": features.dtypes.cache,
            "attention_backend": ", ".join(features.kernels.names),
        },
        memory=tightest.memory,
        cache=cache,
        stages=tuple(
            Stage(
                layers=len(layers),
                parameter_bytes=rank.startup.parameter_bytes,
                block_bytes=rank.cost.block_bytes,
            )
            for layers, rank in zip(features.parallel.stages, ranks, strict=True)
        ),
        problem=problem.reason if problem else None,
        shortfall_bytes=problem.shortfall_bytes if problem else 0,
    )
    return Outcome(plan, settings, features, ranks, tightest)


def _cache(pool: BlockPool, blocks: int, length: int, longest: int, block_bytes: int) -> Cache:
    concurrency = pool.concurrency(blocks, length)
    return Cache(
        block_size=pool.block_size,
        num_blocks=blocks,
        kv_tokens=math.floor(concurrency * length),
        max_concurrency=round(concurrency, 4),
        resident_requests=pool.resident_requests(blocks, length),
        largest_model_len=pool.longest_request(blocks, longest),
        blocks_per_request=pool.blocks_per_request(length),
        block_bytes=block_bytes,
        state_bytes=block_bytes * sum(group.state_blocks for group in pool.groups),
    )
