"""Who sizes the cache: the user's flags, the profile run, or the warm-up."""

import functools
from typing import NamedTuple

from kvbudget import InputError, MiB
from kvbudget.models import ceil_div
from kvbudget.planning.toolkit import BudgetRule
from kvbudget_vllm import _rules
from kvbudget_vllm._paging.pool import NULL_BLOCKS, BlockCost
from kvbudget_vllm._release import Release
from kvbudget_vllm._settings import Settings
from kvbudget_vllm._variables import Variables


class Sizing(NamedTuple):
    """An ``extensible`` cache is mapped after warm-up, and need not be free at the start."""

    rule: BudgetRule
    utilization: float
    extensible: bool
    reserves_graphs: bool

    @property
    def granule_bytes(self) -> int:
        """The driver maps an extensible cache in pieces."""
        return 2 * MiB if self.extensible else 1


def choose_sizing(settings: Settings, variables: Variables, release: Release) -> Sizing:
    sizes = (settings.kv_cache_memory_bytes, settings.num_gpu_blocks_override, settings.kv_tokens)
    if settings.kv_tokens and (sizes[0] or sizes[1]):
        raise InputError("--kv-tokens sets the cache's size; drop the other flag that does")
    possible = release.extensible and not any(sizes)
    if settings.enable_extensible_kv_cache and not possible:
        cause = "a fixed cache size" if release.extensible else release.name
        raise InputError(f"--enable-extensible-kv-cache cannot be used with {cause}; drop it")
    if possible and settings.enable_extensible_kv_cache is not False:
        rule = functools.partial(_rules.after_warmup, margin_floor_bytes=release.margin_floor_bytes)
        return Sizing(
            rule, settings.gpu_memory_utilization or 1.0, extensible=True, reserves_graphs=True
        )
    utilization = settings.gpu_memory_utilization or release.utilization
    if variables.vllm_memory_profiler_estimate_cudagraphs:
        return Sizing(release.rule, utilization, False, release.reserves_graphs)
    return Sizing(functools.partial(_rules.without_graphs, release.rule), utilization, False, False)


def given_bytes(
    settings: Settings,
    release: Release,
    costs: list[BlockCost],
    length: int,
    blocks_per_request: int,
) -> list[int | None]:
    """The cache that the user's flags fix on each stage. All take the fewest blocks."""
    blocks, nbytes = settings.num_gpu_blocks_override, settings.kv_cache_memory_bytes
    if settings.kv_tokens:
        wanted = ceil_div(settings.kv_tokens * blocks_per_request, length)
        blocks = max(blocks_per_request, wanted) + NULL_BLOCKS
    if blocks:
        return [blocks * cost.block_bytes for cost in costs]
    if nbytes is None or not release.reads_cache_bytes:
        return [None] * len(costs)
    own = [cost.usable_bytes(nbytes) for cost in costs]
    counts = [
        each // cost.block_bytes if cost.block_bytes else nbytes
        for each, cost in zip(own, costs, strict=True)
    ]
    return [
        each if count == min(counts) else min(counts) * cost.block_bytes
        for each, count, cost in zip(own, counts, costs, strict=True)
    ]
