"""The block pool that all groups share: what a block costs, and what a number of them holds."""

import bisect
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import attrs

from kvbudget.models import ceil_div, round_up
from kvbudget_vllm._paging.groups import Group, Slot

NULL_BLOCKS = 1  # The pool never hands out its first block.


@attrs.frozen(kw_only=True, eq=False, repr=False, slots=False)
class BlockCost:
    """What a block takes on one rank: how many pages of each size its widest group has there.

    Where groups do not overlay one another, only a ``usable_share`` of a budget buys blocks.
    """

    pages: Mapping[int, int]
    usable_share: float = 1

    def usable_bytes(self, budget_bytes: int) -> int:
        return int(budget_bytes * self.usable_share) if self.usable_share < 1 else budget_bytes

    def budget_bytes(self, usable_bytes: int) -> int:
        """The budget that gives so many usable bytes, with a few to spare for its rounding."""
        if self.usable_share == 1:
            return usable_bytes
        return math.ceil((usable_bytes + 1) / self.usable_share)

    @property
    def block_bytes(self) -> int:
        return sum(size * count for size, count in self.pages.items())

    def mapped_bytes(self, blocks: int, granule_bytes: int) -> int:
        """What blocks take when each layer's pages are mapped in whole granules."""
        return sum(
            round_up(blocks * size, granule_bytes) * count for size, count in self.pages.items()
        )

    def blocks_within(self, nbytes: int, granule_bytes: int) -> int:
        candidates = range(1, nbytes // self.block_bytes + 1)
        return bisect.bisect_right(
            candidates, nbytes, key=lambda blocks: self.mapped_bytes(blocks, granule_bytes)
        )


@attrs.frozen(kw_only=True, eq=False, repr=False, slots=False)
class BlockPool:
    """A model's groups under a scheduler that has ``in_flight_tokens`` of prefill under way.

    ``stages`` has the caches of each pipeline stage, and ``usable_shares`` their ``BlockCost``'s.
    The start-up check wants ``reserved_blocks`` beside a request's. A ``packed`` block is one piece
    of memory.
    """

    groups: tuple[Group, ...]
    stages: tuple[Collection[Slot], ...]
    usable_shares: Sequence[float]
    in_flight_tokens: int
    reserved_blocks: int
    packed: bool = False

    @property
    def block_size(self) -> int:
        return min(group.block_size for group in self.groups if group.kind != "recurrent")

    def costs(self) -> list[BlockCost]:
        """A block's cost on each stage. Groups overlay one another."""
        return [self._cost(*stage) for stage in zip(self.stages, self.usable_shares, strict=True)]

    def _cost(self, slots: Collection[Slot], usable_share: float) -> BlockCost:
        shares = (
            [group.page_bytes[slot] for slot in slots if slot in group.page_bytes]
            for group in self.groups
        )
        pages = max(shares, key=sum)
        return BlockCost(
            pages=Counter([sum(pages)] if self.packed else pages), usable_share=usable_share
        )

    def blocks_per_request(self, length: int) -> int:
        return sum(group.blocks_admitted(length, self.in_flight_tokens) for group in self.groups)

    def concurrency(self, blocks: int, length: int) -> float:
        """The figure that vLLM prints, which charges every request for its prefill."""
        return blocks / self.blocks_per_request(length)

    def resident_requests(self, blocks: int, length: int) -> int:
        """Full-length requests held at once when they are prefilled one after another."""
        admitted = sum(
            # No request is asked for more blocks than its tokens could fill.
            min(
                group.blocks_admitted(length, self.in_flight_tokens),
                max(ceil_div(length, group.block_size), group.state_blocks),
            )
            for group in self.groups
        )
        spare = blocks - NULL_BLOCKS - admitted
        return 0 if spare < 0 else 1 + spare // sum(g.blocks_held(length) for g in self.groups)

    def longest_request(self, blocks: int, limit: int) -> int:
        """The longest request, up to ``limit``, that passes the start-up check; 0 if none does."""
        lengths = range(1, limit + 1)
        return bisect.bisect_right(
            lengths, blocks - self.reserved_blocks, key=self.blocks_per_request
        )
