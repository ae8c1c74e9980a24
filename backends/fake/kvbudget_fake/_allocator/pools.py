"""A pool: the small or the large blocks of one stream.

Settings may change while it holds memory, so it can have fixed segments beside an expandable one.
"""

from collections.abc import Callable
from typing import Protocol

from kvbudget import MiB
from kvbudget_fake._allocator.blocks import Block, FreeBlocks
from kvbudget_fake._allocator.config import UNLIMITED, Config
from kvbudget_fake._allocator.expandable import ADDRESS_RANGE, ExpandableSegment, expanded_size
from kvbudget_fake._driver.ledger import round_up

LEAST_BLOCK = 512
LARGEST_SMALL_BLOCK = MiB
SMALL_SEGMENT = 2 * MiB
_OWN_SEGMENT_FROM = 10 * MiB
_ALIGNED_FROM = 2 * MiB


class Source(Protocol):
    """Where a pool gets memory and addresses."""

    def reserve(self, pool: "Pool", size: int) -> bool: ...

    def count_reserved(self, pool: "Pool", address: int, change: int) -> None: ...

    def unreserve(self, pool: "Pool", address: int, size: int) -> None: ...

    def new_segment(self, pool: "Pool", size: int, *, mapped: bool) -> Block: ...


class Pool:
    """``reuse(size)`` takes the free block that suits a request, if there is one.

    ``trim(block, size)`` gives back the part that the request does not need, if it is worth having.
    """

    reuse: Callable[[int], Block | None]
    trim: Callable[[Block, int], Block]

    def __init__(self, source: Source, config: Config, *, small: bool, stream: int) -> None:
        self.small, self.stream = small, stream
        self.free = FreeBlocks()
        self.segments: dict[int, Block] = {}
        self.expandable: ExpandableSegment | None = None
        self._source = source
        self.configure(config)

    def configure(self, config: Config) -> None:
        self._config = config
        finely = self.small or config.expandable
        self._least_remainder = LEAST_BLOCK if finely else LARGEST_SMALL_BLOCK + 1
        self._split_below = UNLIMITED if finely else config.max_split_size
        plain = not (config.expandable or self.expandable) and config.max_split_size == UNLIMITED
        self.reuse = self.free.take_best_fit if plain else self._take_suitable
        self.trim = self._align if config.expandable and config.alignment > 1 else self._split

    def is_expandable(self, address: int) -> bool:
        return self.expandable is not None and address in self.expandable.addresses

    def segment_size(self, size: int) -> int:
        if self.small:
            return SMALL_SEGMENT
        if self._config.huge_pages:
            return round_up(size, self._config.page)
        if size < _OWN_SEGMENT_FROM:
            return self._config.large_segment
        return round_up(size, SMALL_SEGMENT)

    def grow(self, size: int) -> Block | None:
        """Get a block of at least ``size`` from the driver, or None if it refuses."""
        if self._config.expandable:
            return (self.expandable or self.start_expandable()).grow(size)
        size = self.segment_size(size)
        if not self._source.reserve(self, size):
            return None
        block = self._source.new_segment(self, size, mapped=True)
        self.segments[block.address] = block
        self._source.count_reserved(self, block.address, size)
        return block

    def start_expandable(self) -> ExpandableSegment:
        first = self._source.new_segment(self, ADDRESS_RANGE, mapped=False)
        self.segments[first.address] = first
        page = SMALL_SEGMENT if self.small else self._config.page
        self.expandable = ExpandableSegment(first, self.free, page, self._change_mapping)
        return self.expandable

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
        expandable = self.expandable
        for block in self.free.ascending():
            if expandable and block.address in expandable.addresses:
                expandable.unmap_pages_of(block)
            elif not (block.previous or block.next):
                self.release_segment(block)

    def release_oversize(self, size: int) -> bool:
        """Release just enough oversize segments for a request, and say if there were enough."""
        limit = self._config.max_split_size
        if limit == UNLIMITED:
            return False
        wanted = max(size, limit)
        if (block := self.free.first_from(wanted)) and block.is_whole_segment:
            self.release_segment(block)
            return True
        for block in reversed([each for each in self.free.ascending() if each.size < wanted]):
            if wanted <= 0 or block.size < limit:
                break
            if block.is_whole_segment:
                wanted -= block.size
                self.release_segment(block)
        return wanted <= 0

    def release_segment(self, block: Block) -> None:
        self.free.remove(block)
        del self.segments[block.address]
        self._source.unreserve(self, block.address, block.size)

    def _change_mapping(self, address: int, change: int) -> bool:
        if change < 0:
            self._source.unreserve(self, address, -change)
        elif self._source.reserve(self, change):
            self._source.count_reserved(self, address, change)
        else:
            return False
        return True

    def _take_suitable(self, size: int) -> Block | None:
        """Take the best fit, counting a block that could grow as large as it could become."""
        free, config, expandable = self.free, self._config, self.expandable
        block = free.first_from(size)
        if block and expandable and not config.expandable:
            fixed = (b for b in free.ascending_from(size) if b.address not in expandable.addresses)
            block = next(fixed, None)
        if block is None:
            return None
        while block.next and not block.next.mapped:
            rival = free.first_from(block.size, block.order + 1)
            if rival is None or expanded_size(rival) >= expanded_size(block):
                break
            block = rival
        limit = config.max_split_size
        if block.size >= (limit if size < limit else size + config.max_non_split_rounding):
            return None
        free.remove(block)
        return block

    def _split(self, block: Block, size: int) -> Block:
        if block.size - size >= self._least_remainder and size < self._split_below:
            self.free.add(block.split(size))
        return block

    def _align(self, block: Block, size: int) -> Block:
        skip = -block.address % self._config.alignment
        if skip and size >= _ALIGNED_FROM and skip + size <= block.size:
            skipped, block = block, block.split(skip)
            self.free.add(skipped)
        return self._split(block, size)
