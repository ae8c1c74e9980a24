"""The allocator: which pool serves a request, and what happens when the driver refuses."""

from collections.abc import Callable, Iterator
from itertools import count
from typing import Protocol

import attrs

from kvbudget_fake._allocator.blocks import ORDER_BITS, Block
from kvbudget_fake._allocator.expandable import ExpandablePool
from kvbudget_fake._allocator.pools import LARGEST_SMALL_BLOCK, LEAST_BLOCK, Pool, SplitLimitedPool

_ADDRESS_BITS = ORDER_BITS - 40


class Driver(Protocol):
    def take(self, nbytes: int) -> bool: ...

    def give_back(self, nbytes: int) -> None: ...

    def addresses(self, nbytes: int) -> int: ...


@attrs.frozen(kw_only=True)
class Rules:
    """``alignment`` applies to large blocks in expandable segments."""

    padding: int = 0
    alignment: int = 1
    oldest_first: bool = False
    expandable: bool = False
    max_split_size: int | None = None


class PoolSet(dict[tuple[int, bool], Pool]):
    """Pools by stream and smallness: the allocator's own, or a graph's private ones."""


class CachingAllocator:
    def __init__(self, driver: Driver, rules: Rules) -> None:
        self.rules = rules
        self.allocated = self.reserved = self.peak_allocated = self.peak_reserved = 0
        self.retries = self.failures = 0
        self.most_reserved: int | None = None  # As set_per_process_memory_fraction sets it.
        self.on_reserve: Callable[[Pool, int], None] | None = None
        self._driver = driver
        self._rounding = rules.padding + LEAST_BLOCK - 1
        self._ages = count()
        self._own = PoolSet()
        self._private: dict[int, PoolSet] = {}
        self._abandoned: list[PoolSet] = []

    def allocate(
        self, nbytes: int, stream: int = 0, private: PoolSet | None = None
    ) -> Block | None:
        """Serve a request of one byte or more, or return None when memory has run out."""
        size = (nbytes + self._rounding) & -LEAST_BLOCK
        pools = self._own if private is None else private
        key = stream, size <= LARGEST_SMALL_BLOCK
        pool = pools.get(key) or pools.setdefault(key, self.new_pool(small=key[1]))
        block = pool.reuse(size) or pool.grow(size) or self._retry(pool, size, private)
        if block is None:
            self.failures += 1
            return None
        if block.size > size:
            block = pool.trim(block, size)
        block.used = True
        self.allocated = allocated = self.allocated + block.size
        if allocated > self.peak_allocated:
            self.peak_allocated = allocated
        return block

    def release(self, block: Block) -> None:
        block.used = False
        self.allocated -= block.size
        block.pool.put_back(block)

    def empty_cache(self) -> None:
        for pools in (self._own, *self._abandoned):
            for pool in pools.values():
                pool.release_unused()
        self._abandoned = [
            pools for pools in self._abandoned if any(block.mapped for block in _blocks(pools))
        ]

    def reset_peaks(self) -> None:
        self.peak_allocated, self.peak_reserved = self.allocated, self.reserved

    def open_private(self) -> PoolSet:
        pools = PoolSet()
        self._private[id(pools)] = pools
        return pools

    def is_open(self, pools: object) -> bool:
        return id(pools) in self._private

    def abandon(self, pools: PoolSet) -> None:
        """Let ``empty_cache`` have a private pool's memory, as its blocks are released."""
        self._abandoned.append(self._private.pop(id(pools)))

    def pool_sets(self) -> list[PoolSet]:
        return [self._own, *self._private.values(), *self._abandoned]

    def blocks(self) -> Iterator[Block]:
        for pools in self.pool_sets():
            yield from _blocks(pools)

    def new_pool(self, *, small: bool) -> Pool:
        if self.rules.expandable:
            return ExpandablePool(self, small=small, alignment=self.rules.alignment)
        if self.rules.max_split_size:
            return SplitLimitedPool(self, small=small, limit=self.rules.max_split_size)
        return Pool(self, small=small)

    def reserve(self, pool: Pool, size: int) -> bool:
        capped = self.most_reserved is not None and self.reserved + size > self.most_reserved
        if capped or not self._driver.take(size):
            return False
        self._count_reserved(pool, size)
        return True

    def unreserve(self, pool: Pool, size: int) -> None:
        self._driver.give_back(size)
        self._count_reserved(pool, -size)

    def new_segment(self, pool: Pool, size: int, *, mapped: bool) -> Block:
        address = self._driver.addresses(size)
        age = next(self._ages) if self.rules.oldest_first else 0
        return Block(pool, address, size, age << _ADDRESS_BITS | address, mapped)

    def _count_reserved(self, pool: Pool, change: int) -> None:
        self.reserved += change
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        if self.on_reserve:
            self.on_reserve(pool, change)

    def _retry(self, pool: Pool, size: int, private: PoolSet | None) -> Block | None:
        released = isinstance(pool, SplitLimitedPool) and pool.release_oversize(size)
        if released and (block := pool.grow(size)):
            return block
        if private is not None:
            return None  # Freeing device memory synchronises, which a capture forbids.
        self.retries += 1
        self.empty_cache()
        return pool.grow(size)


def _blocks(pools: PoolSet) -> Iterator[Block]:
    for pool in pools.values():
        for first in pool.segments.values():
            yield from first.onwards()
