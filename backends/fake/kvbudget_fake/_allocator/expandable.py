"""A pool with expandable segments: one range of addresses, mapped a page at a time."""

from kvbudget import MiB
from kvbudget_fake._allocator.blocks import Block
from kvbudget_fake._allocator.pools import (
    LARGE_SEGMENT,
    LEAST_BLOCK,
    SMALL_SEGMENT,
    Pool,
    Source,
    round_up,
)

# torch starts a further range after 9/8 of the card's size; one that never ends keeps the
# allocator's choices apart from the card's capacity.
_ADDRESS_RANGE = 1 << 52
_ALIGNED_FROM = 2 * MiB


class ExpandablePool(Pool):
    def __init__(self, source: Source, *, small: bool, alignment: int) -> None:
        super().__init__(source, small=small)
        self.reuse = self._take_least_expandable
        self._page = SMALL_SEGMENT if small else LARGE_SEGMENT
        self._alignment = alignment
        self._least_remainder = LEAST_BLOCK
        self._first = source.new_segment(self, _ADDRESS_RANGE, mapped=False)
        self.segments[self._first.address] = self._first
        self._unmapped = {self._first.address: self._first}

    def _take_least_expandable(self, size: int) -> Block | None:
        """Take the best fit, counting a block as large as it could grow."""
        block = self.free.first_from(size)
        if block is None:
            return None
        while rival := self.free.first_from(block.size, block.order + 1):
            if _expanded_size(rival) >= _expanded_size(block):
                break
            block = rival
        self.free.remove(block)
        return block

    def grow(self, size: int) -> Block | None:
        start = self._lowest_room(size)
        block = start if start.mapped else self._map(start, size)
        while block and block.next and block.size < size:
            block = self._map(block.next, size - block.size)
        if block is None or block.size < size:
            return None
        self.free.remove(block)
        return block

    def trim(self, block: Block, size: int) -> Block:
        skip = -block.address % self._alignment
        if skip and size >= _ALIGNED_FROM and skip + size <= block.size:
            skipped, block = block, block.split(skip)
            self.free.add(skipped)
        return super().trim(block, size)

    def release_unused(self) -> None:
        for block in self.free.ascending():
            offset = block.address - self._first.address
            start = round_up(offset, self._page)
            end = (offset + block.size) // self._page * self._page
            if start < end:
                self._unmap(block, skip=start - offset, size=end - start)

    def _lowest_room(self, size: int) -> Block:
        """Find the first run of unused blocks that has a gap and could hold ``size``."""
        for _, gap in sorted(self._unmapped.items()):
            start = gap.previous if gap.previous and not gap.previous.used else gap
            room = 0
            for block in start.onwards():
                if block.used:
                    break
                room += block.size
                if room >= size:
                    return start
        return gap  # Larger than any card, so the driver refuses it.

    def _map(self, gap: Block, size: int) -> Block | None:
        size = min(round_up(size, self._page), gap.size)
        if not self._source.reserve(self, size):
            return None
        del self._unmapped[gap.address]
        if size < gap.size:
            rest = gap.split(size)
            self._unmapped[rest.address] = rest
        gap.mapped = True
        return self.put_back(gap)

    def _unmap(self, block: Block, *, skip: int, size: int) -> None:
        self.free.remove(block)
        if skip:
            kept, block = block, block.split(skip)
            self.free.add(kept)
        if size < block.size:
            self.free.add(block.split(size))
        block.mapped = False
        if block.next and not block.next.mapped:
            block.absorb(self._unmapped.pop(block.next.address))
        if block.previous and not block.previous.mapped:
            block.previous.absorb(block)
        else:
            self._unmapped[block.address] = block
        self._source.unreserve(self, size)


def _expanded_size(block: Block) -> int:
    return block.size + (block.next.size if block.next and not block.next.mapped else 0)
