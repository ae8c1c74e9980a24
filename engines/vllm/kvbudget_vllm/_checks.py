"""vLLM's checks of memory as it starts. Each gives the reason for a refusal, or None."""

from collections.abc import Sequence
from typing import NamedTuple

from kvbudget import format_size
from kvbudget.planning import Memory
from kvbudget_vllm._cache_size import Sizing
from kvbudget_vllm._paging.pool import NULL_BLOCKS
from kvbudget_vllm._rank import Rank
from kvbudget_vllm._release import Release


class Problem(NamedTuple):
    reason: str
    shortfall_bytes: int


def request_is_free(sizing: Sizing, memory: Memory) -> Problem | None:
    free = memory.total.bytes - memory.context.bytes
    if sizing.extensible or memory.requested.bytes <= free:
        return None
    return Problem(
        f"A utilization of {sizing.utilization:g} asks for {format_size(memory.requested.bytes)}, "
        f"but only {format_size(max(free, 0))} is free.",
        memory.requested.bytes - free,
    )


def spare_bytes(release: Release, ranks: Sequence[Rank]) -> int:
    """Headroom as far as it decides a plan. Graphs that go unreserved only earn a warning."""
    return min(
        rank.memory.headroom.bytes + (0 if release.reserves_graphs else rank.memory.graphs.bytes)
        for rank in ranks
    )


def cache_has_room(release: Release, ranks: Sequence[Rank]) -> Problem | None:
    lacking = -spare_bytes(release, ranks)
    if lacking <= 0:
        return None
    return Problem(f"With this cache size, each card needs {format_size(lacking)} more.", lacking)


def cache_holds_a_request(
    sizing: Sizing, ranks: Sequence[Rank], blocks_per_request: int, length: int
) -> Problem | None:
    blocks = blocks_per_request + NULL_BLOCKS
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
