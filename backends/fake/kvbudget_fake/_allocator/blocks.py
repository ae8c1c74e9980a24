"""Blocks, which are ranges of a segment, and the index of the free ones."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator
from typing import Any

ORDER_BITS = 128
_RUN = 256


class Block:
    """One link of a segment's chain. Of two free blocks of a size, the lower ``order`` is taken."""

    __slots__ = ("address", "key", "mapped", "next", "order", "pool", "previous", "size", "used")
    key: int

    @property
    def is_whole_segment(self) -> bool:
        return not (self.previous or self.next)

    def __init__(
        self,
        pool: Any,
        address: int,
        size: int,
        order: int,
        mapped: bool,
        previous: "Block | None" = None,
        following: "Block | None" = None,
    ) -> None:
        self.pool = pool
        self.address = address
        self.size = size
        self.order = order
        self.mapped = mapped
        self.used = False
        self.previous = previous
        self.next = following

    def split(self, size: int) -> "Block":
        """Keep the first ``size`` bytes, and return the rest."""
        following = self.next
        self.next = rest = Block(
            self.pool,
            self.address + size,
            self.size - size,
            self.order + size,
            self.mapped,
            self,
            following,
        )
        if following:
            following.previous = rest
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
    """Free blocks by size and then order, packed in one integer since those compare fastest.

    Keys lie in short sorted runs, so an insertion moves little however many there are. With
    sortedcontainers, which works alike, the whole allocator takes 1.8 times as long.
    """

    def __init__(self) -> None:
        self._runs: list[list[int]] = [[]]
        self._run_starts: list[int] = []
        self._blocks: dict[int, Block] = {}

    def add(self, block: Block) -> None:
        block.key = key = block.size << ORDER_BITS | block.order
        self._blocks[key] = block
        number = bisect_right(self._run_starts, key) if self._run_starts else 0
        run = self._runs[number]
        insort(run, key)
        if len(run) > 2 * _RUN:
            self._runs[number : number + 1] = run[:_RUN], run[_RUN:]
            self._run_starts.insert(number, run[_RUN])

    def remove(self, block: Block) -> None:
        key = block.key
        del self._blocks[key]
        number = bisect_right(self._run_starts, key) if self._run_starts else 0
        run = self._runs[number]
        del run[bisect_left(run, key)]
        if not run and self._run_starts:
            del self._runs[number], self._run_starts[max(number - 1, 0)]

    def take_best_fit(self, size: int) -> Block | None:
        """Do what ``first_from`` and ``remove`` would, in one search where there is one run."""
        if self._run_starts:
            if block := self.first_from(size):
                self.remove(block)
            return block
        run = self._runs[0]
        position = bisect_left(run, size << ORDER_BITS)
        return self._blocks.pop(run.pop(position)) if position < len(run) else None

    def first_from(self, size: int, order: int = 0) -> Block | None:
        key = size << ORDER_BITS | order
        number = bisect_right(self._run_starts, key) if self._run_starts else 0
        run = self._runs[number]
        position = bisect_left(run, key)
        if position < len(run):
            return self._blocks[run[position]]
        return self._blocks[self._runs[number + 1][0]] if number < len(self._run_starts) else None

    def ascending(self) -> list[Block]:
        return [self._blocks[key] for run in self._runs for key in run]

    def ascending_from(self, size: int) -> Iterator[Block]:
        block = self.first_from(size)
        while block:
            yield block
            block = self.first_from(block.size, block.order + 1)
