"""One plan: the two readings, the pools that follow from them, and what is left over."""

from typing import NamedTuple

from kvbudget import format_size
from kvbudget.models import ceil_div
from kvbudget.planning import Cache, Figure, Memory, Plan, Request, Stage
from kvbudget.planning.toolkit import added, known
from kvbudget_sglang._attention import missing_kernels
from kvbudget_sglang._deployment import Deployment, settle
from kvbudget_sglang._estimates import Outside, estimate_baseline, estimate_outside
from kvbudget_sglang._pools.sizing import Pools, Sizer
from kvbudget_sglang._releases import Release
from kvbudget_sglang._settings import Settings
from kvbudget_sglang._weights import RankWeights, weights_on_rank


class Outcome(NamedTuple):
    """A bare plan, with the working that advice and notes need."""

    plan: Plan
    deployment: Deployment
    pools: Pools
    weights: RankWeights
    outside: Outside


def solve(request: Request, release: Release, settings: Settings) -> Outcome:
    deployment = settle(request, release, settings)
    weights, sizer = weights_on_rank(request, deployment), Sizer(deployment)
    total, context = request.card.total_bytes, estimate_baseline(request, deployment)

    def pools_at(end: str) -> Pools:
        before = total - getattr(context, end)
        return sizer.size(before, before - getattr(weights.figure, end))

    # The pools are smallest when the costs are highest.
    pools, smallest, largest = pools_at("bytes"), pools_at("high"), pools_at("low")
    outside = estimate_outside(request, deployment, pools)
    # A draft frees its copies of the target's tables once the pools are made.
    non_torch = added(outside.non_torch, known(-weights.borrowed_bytes, "exact"))
    others = added(outside.activations, non_torch, outside.graphs)
    left = total - context.bytes - weights.figure.bytes - pools.nbytes
    ends = pools.nbytes, smallest.nbytes, largest.nbytes
    capped = settings.max_total_tokens and len(set(ends)) == 1
    memory = Memory(
        total=known(total, "measured" if request.measured else "given"),
        requested=known(int((total - context.bytes) * deployment.fraction), "estimated"),
        context=context,
        weights=weights.figure,
        activations=outside.activations,
        non_torch=non_torch,
        graphs=outside.graphs,
        kv_cache=Figure(
            bytes=pools.nbytes,
            low=min(ends),
            high=max(ends),
            basis="given" if capped else "estimated",
        ),
        headroom=Figure(
            bytes=left - others.bytes,
            low=left - others.high,
            high=left - others.low,
            basis="estimated",
        ),
    )
    problem, shortfall = pools.problem, pools.shortfall_bytes
    if not problem and memory.headroom.high < 0:
        shortfall = -memory.headroom.bytes
        problem = (
            f"The pools leave {format_size(left)} free, too little for the graphs and for a "
            f"table of {format_size(outside.table_bytes)} that indexes each request's tokens."
        )
    if missing := missing_kernels(deployment.kernels, deployment.hardware, deployment.loaded):
        problem, shortfall = missing, 0
    plan = Plan(
        fits=problem is None,
        marginal=problem is None and bool(smallest.problem or memory.headroom.low < 0),
        device=request.card.name,
        engine=release.name,
        cards=deployment.cards,
        settings=_settings(deployment, pools),
        memory=memory,
        cache=_cache(deployment, sizer, pools),
        stages=tuple(
            Stage(layers=len(layers), parameter_bytes=nbytes, block_bytes=pool.page_bytes)
            for layers, nbytes, pool in zip(
                deployment.stages, weights.stage_bytes, sizer.stages, strict=True
            )
        ),
        problem=problem,
        shortfall_bytes=shortfall,
    )
    return Outcome(plan, deployment, pools, weights, outside)


def _settings(deployment: Deployment, pools: Pools) -> dict[str, int | float | str]:
    """Those that every engine has go by their usual names, and are for one attention group."""
    settings, kernels = deployment.settings, deployment.kernels
    return {
        "max_model_len": deployment.context,
        "max_num_batched_tokens": deployment.chunk,
        "max_num_seqs": pools.requests,
        "gpu_memory_utilization": deployment.fraction,
        "tensor_parallel_size": settings.tp_size,
        "pipeline_parallel_size": settings.pp_size,
        "dtype": deployment.dtype,
        "kv_cache_dtype": kernels.cache_dtype,
        "attention_backend": kernels.backend,
        "mem_fraction_static": deployment.fraction,
        "attn_dp_size": settings.attn_dp_size,
        "swa_tokens": pools.window_tokens,
        "max_mamba_cache_size": pools.slots,
    }


def _cache(deployment: Deployment, sizer: Sizer, pools: Pools) -> Cache:
    page, length, state = deployment.kernels.page, deployment.context, sizer.state
    return Cache(
        block_size=page,
        num_blocks=pools.tokens // page,
        kv_tokens=pools.tokens,
        max_concurrency=round(pools.tokens / length, 4),
        resident_requests=sizer.resident_requests(pools, length),
        largest_model_len=min(pools.tokens, max(length, deployment.loaded.longest)),
        blocks_per_request=ceil_div(length, page),
        block_bytes=max(stage.page_bytes for stage in sizer.stages),
        state_bytes=state.slot_bytes * state.slots_per_request if state else 0,
    )
