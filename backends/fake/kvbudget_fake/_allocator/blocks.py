"""Blocks, which are ranges of a segment, and the index of the free ones."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from sortedcontainers import SortedList

if TYPE_CHECKING:
    from kvbudget_fake._allocator.pools import Pool

ORDER_BITS = 128


class Block:
    """One link of a segment's chain. Of two free blocks of a size, the lower ``order`` is taken."""

    __slots__ = ("address", "mapped", "next", "order", "pool", "previous", "size", "used")

    def __init__(self, pool: "Pool", address: int, size: int, order: int, mapped: bool) -> None:
        self.pool = pool
        self.address = address
        self.size = size
        self.order = order
        self.mapped = mapped
        self.used = False
        self.previous: Block | None = None
        self.next: Block | None = None

    def split(self, size: int) -> "Block":
        """Keep the first ``size`` bytes, and return the rest."""
        rest = Block(
            self.pool, self.address + size, self.size - size, self.order + size, self.mapped
        )
        rest.previous = self
        rest.next = following = self.next
        if following:
            following.previous = rest
        self.next = rest
        self.size = size
        return rest

    def absorb(self, following: "Block") -> None:
        self.size += following.size
        self.next = beyond = following.next
        if beyond:
            beyond.previous = self

    def onwards(self) -> Iterator["Block"]:
        block: Block | None = self
        while block:
            yield block
            block = block.next


class FreeBlocks:
    """Free blocks by size and then order, packed in one integer since those compare fastest."""

    def __init__(self) -> None:
        self._keys: SortedList[int] = SortedList()
        self._blocks: dict[int, Block] = {}

    def add(self, block: Block) -> None:
        key = block.size << ORDER_BITS | block.order
        self._keys.add(key)
        self._blocks[key] = block

    def remove(self, block: Block) -> None:
        key = block.size << ORDER_BITS | block.order
        self._keys.remove(key)
        del self._blocks[key]

    def first_from(self, size: int, order: int = 0) -> Block | None:
        for key in self._keys.irange(size << ORDER_BITS | order):
            return self._blocks[key]
        return None

    def ascending(self) -> list[Block]:
        return [self._blocks[key] for key in self._keys]
