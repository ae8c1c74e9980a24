"""A pool: the small or the large blocks of one stream, in segments of fixed size."""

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
    def __init__(self, source: Source, *, small: bool, max_split_size: int | None) -> None:
        self.small = small
        self.free = FreeBlocks()
        self.segments: dict[int, Block] = {}
        self._source = source
        self._max_split_size = max_split_size
        self._least_remainder = LEAST_BLOCK if small else LARGEST_SMALL_BLOCK + 1

    def reuse(self, size: int) -> Block | None:
        """Take the smallest free block that fits."""
        block = self.free.take_best_fit(size)
        limit = self._max_split_size
        if limit and block and block.size >= (limit if size < limit else size + OVERSIZE_EXCESS):
            self.free.add(block)
            return None
        return block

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
        limit = self._max_split_size
        if block.size - size >= self._least_remainder and not (limit and size >= limit):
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

    def release_oversize(self, size: int) -> bool:
        """Release just enough blocks above the split limit for a request, and say if that did."""
        if not self._max_split_size:
            return False
        wanted = max(size, self._max_split_size)
        if block := self.free.first_from(wanted):
            self._release_segment(block)
            return True
        for block in reversed(self.free.ascending()):
            if wanted <= 0 or block.size < self._max_split_size:
                break
            wanted -= block.size
            self._release_segment(block)
        return wanted <= 0

    def _release_segment(self, block: Block) -> None:
        self.free.remove(block)
        del self.segments[block.address]
        self._source.unreserve(self, block.size)
