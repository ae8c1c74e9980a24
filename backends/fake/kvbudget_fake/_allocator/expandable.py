"""An expandable segment: one range of addresses, mapped a page at a time."""

from collections.abc import Callable

from kvbudget_fake._allocator.blocks import Block, FreeBlocks
from kvbudget_fake._driver.ledger import round_up

# torch starts a further range after 9/8 of the card's size; one that never ends keeps the
# allocator's choices apart from the card's capacity.
ADDRESS_RANGE = 1 << 52


class ExpandableSegment:
    """``reserve`` takes an address and a change in what is mapped, and may refuse a rise."""

    def __init__(
        self, first: Block, free: FreeBlocks, page: int, reserve: Callable[[int, int], bool]
    ) -> None:
        self.addresses = range(first.address, first.address + first.size)
        self.unmapped = {first.address: first}
        self._free, self._page, self._reserve = free, page, reserve

    def grow(self, size: int) -> Block | None:
        start = self._lowest_room(size)
        block = start if start.mapped else self.map(start, size)
        while block and block.next and block.size < size:
            block = self.map(block.next, size - block.size)
        if block is None or block.size < size:
            return None
        self._free.remove(block)
        return block

    def map(self, gap: Block, size: int) -> Block | None:
        size = min(round_up(size, self._page), gap.size)
        if not self._reserve(gap.address, size):
            return None
        del self.unmapped[gap.address]
        if size < gap.size:
            rest = gap.split(size)
            self.unmapped[rest.address] = rest
        gap.mapped = True
        merged: Block = gap.pool.put_back(gap)
        return merged

    def unmap_pages_of(self, block: Block) -> None:
        """Give back the whole pages of a free block."""
        offset = block.address - self.addresses.start
        skip = -offset % self._page
        size = (block.size - skip) // self._page * self._page
        if size <= 0:
            return
        self._free.remove(block)
        if skip:
            kept, block = block, block.split(skip)
            self._free.add(kept)
        if size < block.size:
            self._free.add(block.split(size))
        block.mapped = False
        if block.next and not block.next.mapped:
            block.absorb(self.unmapped.pop(block.next.address))
        if block.previous and not block.previous.mapped:
            block.previous.absorb(block)
        else:
            self.unmapped[block.address] = block
        self._reserve(block.address, -size)

    def _lowest_room(self, size: int) -> Block:
        """Find the first run of unused blocks that has a gap and could hold ``size``."""
        for _, gap in sorted(self.unmapped.items()):
            start = gap.previous if gap.previous and not gap.previous.used else gap
            room = 0
            for block in start.onwards():
                if block.used:
                    break
                room += block.size
                if room >= size:
                    return start
        return gap  # Larger than any card, so the driver refuses it.


def expanded_size(block: Block) -> int:
    return block.size + (block.next.size if block.next and not block.next.mapped else 0)
