"""A pool: the small or the large blocks of one stream, in segments of fixed size."""

from collections.abc import Callable
from typing import Protocol

from kvbudget import MiB
from kvbudget_fake._allocator.blocks import Block, FreeBlocks

LEAST_BLOCK = 512
LARGEST_SMALL_BLOCK = MiB
SMALL_SEGMENT = 2 * MiB
LARGE_SEGMENT = 20 * MiB
OWN_SEGMENT_FROM = 10 * MiB
OVERSIZE_EXCESS = 20 * MiB


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


class Source(Protocol):
    """Where a pool gets memory and addresses."""

    def reserve(self, pool: "Pool", size: int) -> bool: ...

    def unreserve(self, pool: "Pool", size: int) -> None: ...

    def new_segment(self, pool: "Pool", size: int, *, mapped: bool) -> Block: ...


class Pool:
    """``reuse(size)`` takes the free block that suits a request, if there is one."""

    def __init__(self, source: Source, *, small: bool) -> None:
        self.small = small
        self.free = FreeBlocks()
        self.segments: dict[int, Block] = {}
        self.reuse: Callable[[int], Block | None] = self.free.take_best_fit
        self._source = source
        self._least_remainder = LEAST_BLOCK if small else LARGEST_SMALL_BLOCK + 1

    def grow(self, size: int) -> Block | None:
        """Get a block of at least ``size`` from the driver, or None if it refuses."""
        if self.small:
            size = SMALL_SEGMENT
        else:
            size = LARGE_SEGMENT if size < OWN_SEGMENT_FROM else round_up(size, SMALL_SEGMENT)
        if not self._source.reserve(self, size):
            return None
        block = self._source.new_segment(self, size, mapped=True)
        self.segments[block.address] = block
        return block

    def trim(self, block: Block, size: int) -> Block:
        """Give back the part of a block that a request does not need, if it is worth having."""
        if block.size - size >= self._least_remainder:
            self.free.add(block.split(size))
        return block

    def put_back(self, block: Block) -> Block:
        """Merge a mapped block with its free neighbours."""
        free, before, after = self.free, block.previous, block.next
        if after and not after.used and after.mapped:
            free.remove(after)
            block.absorb(after)
        if before and not before.used and before.mapped:
            free.remove(before)
            before.absorb(block)
            block = before
        free.add(block)
        return block

    def release_unused(self) -> None:
        for block in self.free.ascending():
            if not (block.previous or block.next):
                self._release_segment(block)

    def _release_segment(self, block: Block) -> None:
        self.free.remove(block)
        del self.segments[block.address]
        self._source.unreserve(self, block.size)


class SplitLimitedPool(Pool):
    """A pool under ``max_split_size_mb``, whose oversize blocks are kept whole."""

    def __init__(self, source: Source, *, small: bool, limit: int) -> None:
        super().__init__(source, small=small)
        self.reuse = self._take_close_fit
        self._limit = limit

    def trim(self, block: Block, size: int) -> Block:
        return super().trim(block, size) if size < self._limit else block

    def release_oversize(self, size: int) -> bool:
        """Release just enough oversize blocks for a request, and say if there were enough."""
        wanted = max(size, self._limit)
        if block := self.free.first_from(wanted):
            self._release_segment(block)
            return True
        for block in reversed(self.free.ascending()):
            if wanted <= 0 or block.size < self._limit:
                break
            wanted -= block.size
            self._release_segment(block)
        return wanted <= 0

    def _take_close_fit(self, size: int) -> Block | None:
        block = self.free.first_from(size)
        too_large = self._limit if size < self._limit else size + OVERSIZE_EXCESS
        if block is None or block.size >= too_large:
            return None
        self.free.remove(block)
        return block
