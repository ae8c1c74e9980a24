"""vLLM's checks of memory as it starts. Each gives the reason for a refusal, or None."""

from collections.abc import Sequence
from typing import NamedTuple

from kvbudget import format_size
from kvbudget.planning import Memory
from kvbudget_vllm._cache_size import Sizing
from kvbudget_vllm._features import Features
from kvbudget_vllm._hardware import cuda_generation
from kvbudget_vllm._rank import Rank
from kvbudget_vllm._release import Release
from kvbudget_vllm._settings import Settings


class Problem(NamedTuple):
    reason: str
    shortfall_bytes: int


def kernels_run(release: Release, features: Features, settings: Settings) -> Problem | None:
    """What no amount of memory mends."""
    card, least = features.card, release.least_capability
    if (cuda_generation(card) or least) < least:
        return Problem(
            f"The wheels of {release.name} have no kernels for {card.name}; they need compute "
            f"capability {least[0]}.{least[1]} or above.",
            0,
        )
    faults = (features.kernels.fault, *(fault(features, settings) for fault in release.faults))
    fault = next(filter(None, faults), None)
    return Problem(f"{release.name} does not start: {fault}.", 0) if fault else None


def request_is_free(sizing: Sizing, memory: Memory) -> Problem | None:
    free = memory.total.bytes - memory.context.bytes
    if sizing.extensible or memory.requested.bytes <= free:
        return None
    return Problem(
        f"A utilization of {sizing.utilization:g} asks for {format_size(memory.requested.bytes)}, "
        f"but only {format_size(max(free, 0))} is free.",
        memory.requested.bytes - free,
    )


def spare_bytes(sizing: Sizing, ranks: Sequence[Rank]) -> int:
    """Headroom as far as it decides a plan. Graphs that go unreserved only earn a warning."""
    return min(
        rank.memory.headroom.bytes + (0 if sizing.reserves_graphs else rank.memory.graphs.bytes)
        for rank in ranks
    )


def cache_has_room(sizing: Sizing, ranks: Sequence[Rank]) -> Problem | None:
    lacking = -spare_bytes(sizing, ranks)
    if lacking <= 0:
        return None
    cause = "With this cache size"
    if ranks[0].memory.kv_cache.basis != "given":
        cause = f"At a utilization of {sizing.utilization:g}, once the cache has its size"
    return Problem(f"{cause}, each card needs {format_size(lacking)} more.", lacking)


def cache_holds_a_request(
    sizing: Sizing, ranks: Sequence[Rank], blocks: int, length: int
) -> Problem | None:
    need, left = max(
        (
            (rank.cost.mapped_bytes(blocks, sizing.granule_bytes), rank.memory.kv_cache.bytes)
            for rank in ranks
        ),
        key=lambda pair: pair[0] - pair[1],
    )
    if left >= need:
        return None
    state = f"has {format_size(left)}" if left > 0 else "has no room at all"
    return Problem(
        f"One request of {length:,} tokens needs {format_size(need)} of cache, and the cache "
        f"{state}: {format_size(need - left)} short.",
        need - left,
    )


def blocks_for_graphs(features: Features) -> int:
    """A full decode graph gives every sequence of its batch a block of recurrent state."""
    full = features.recurrent and features.compilation.full_graphs
    return features.batch.sequences if full else 0


def blocks_at_capture(sizing: Sizing, ranks: Sequence[Rank], end: str = "bytes") -> int:
    """The pool's size while graphs are captured, when an extensible one is still at its ceiling."""
    return min(
        max(0, getattr(rank.ceiling if sizing.extensible else rank.memory.kv_cache, end))
        // rank.cost.block_bytes
        for rank in ranks
        if rank.cost.block_bytes
    )


def sequences_have_blocks(features: Features, ranks: Sequence[Rank]) -> Problem | None:
    wanted = blocks_for_graphs(features)
    if not wanted or (blocks := blocks_at_capture(features.sizing, ranks)) >= wanted:
        return None
    return Problem(
        f"Decode graphs need a block of recurrent state for each of {wanted:,} sequences "
        f"(--max-num-seqs), and the cache has {blocks:,} blocks when they are captured.",
        (wanted - blocks) * max(rank.cost.block_bytes for rank in ranks),
    )


def may_lack_blocks_for_graphs(features: Features, ranks: Sequence[Rank]) -> bool:
    wanted = blocks_for_graphs(features)
    return bool(wanted) and blocks_at_capture(features.sizing, ranks, "low") < wanted
