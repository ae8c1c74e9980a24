"""The allocator: which pool serves a request, and what happens when the driver refuses."""

from collections.abc import Callable, Iterator
from itertools import count
from typing import Protocol

from kvbudget_fake._allocator.blocks import ORDER_BITS, Block
from kvbudget_fake._allocator.config import Config
from kvbudget_fake._allocator.pools import LARGEST_SMALL_BLOCK, LEAST_BLOCK, Pool
from kvbudget_fake._driver.ledger import round_up

_ADDRESS_BITS = ORDER_BITS - 40


class Driver(Protocol):
    def take(self, nbytes: int) -> bool: ...

    def give_back(self, nbytes: int) -> None: ...

    def is_within(self, nbytes: int, fraction: float) -> bool: ...

    def addresses(self, nbytes: int) -> int: ...


class PoolSet(dict[tuple[int, bool], Pool]):
    """Pools by stream and smallness: the allocator's own, or a graph's private ones."""

    id = (0, 0)


class CachingAllocator:
    """Each of ``on_reserve`` is told the pool, address and size of each change in what is held."""

    def __init__(self, driver: Driver, config: Config, total_bytes: int) -> None:
        self.allocated = self.reserved = self.peak_allocated = self.peak_reserved = 0
        self.retries = self.failures = self.rejections = 0
        self.on_reserve: list[Callable[[Pool, int, int], None]] = []
        self.own = PoolSet()
        self._driver, self._total_bytes = driver, total_bytes
        self._ages = count()
        self._private: dict[int, PoolSet] = {}
        self._abandoned: list[PoolSet] = []
        self._searches = 0
        self._idle_since: dict[int, int] = {}
        self.configure(config)

    def configure(self, config: Config) -> None:
        self.config = config
        self._rounding = config.padding + LEAST_BLOCK - 1
        self._collects = config.collects_garbage
        self._is_plain = not (config.divisions or self._collects)
        for pools in self.pool_sets():
            for pool in pools.values():
                pool.configure(config)

    @property
    def most_reserved(self) -> int | None:
        """The limit that ``set_per_process_memory_fraction`` or the settings have set."""
        config = self.config
        fraction = min(config.fraction, config.stated_fraction if config.rejects_early else 1)
        return int(fraction * self._total_bytes) if fraction < 1 else None

    def allocate(
        self, nbytes: int, stream: int = 0, private: PoolSet | None = None
    ) -> Block | None:
        """Serve a request of one byte or more, or return None when memory has run out."""
        if self._is_plain:
            size = (nbytes + self._rounding) & -LEAST_BLOCK
        else:
            size = self._rounded(nbytes + self.config.padding)
            self._searches += self._collects and private is None and size > LARGEST_SMALL_BLOCK
        pools = self.own if private is None else private
        key = stream, size <= LARGEST_SMALL_BLOCK
        pool = pools.get(key) or self.new_pool(pools, *key)
        block = pool.reuse(size) or self._obtain(pool, size, private)
        if block is None:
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
        block = block.pool.put_back(block)
        if self._collects and block.is_whole_segment:
            self._idle_since[block.address] = self._searches

    def empty_cache(self) -> None:
        for pools in (self.own, *self._abandoned):
            for pool in pools.values():
                pool.release_unused()
        self._abandoned = [
            pools for pools in self._abandoned if any(block.mapped for block in blocks_of(pools))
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
        return [self.own, *self._private.values(), *self._abandoned]

    def blocks(self) -> Iterator[Block]:
        for pools in self.pool_sets():
            yield from blocks_of(pools)

    def new_pool(self, pools: PoolSet, stream: int, small: bool) -> Pool:
        pool = pools[stream, small] = Pool(self, self.config, small=small, stream=stream)
        return pool

    def reserve(self, pool: Pool, size: int) -> bool:
        return self._driver.take(size)

    def unreserve(self, pool: Pool, address: int, size: int) -> None:
        self._driver.give_back(size)
        self._idle_since.pop(address, None)
        self.count_reserved(pool, address, -size)

    def count_reserved(self, pool: Pool, address: int, change: int) -> None:
        self.reserved += change
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        for listener in self.on_reserve:
            listener(pool, address, change)

    def new_segment(self, pool: Pool, size: int, *, mapped: bool) -> Block:
        address = self._driver.addresses(size)
        age = next(self._ages) if self.config.oldest_first else 0
        return Block(pool, address, size, age << _ADDRESS_BITS | address, mapped)

    def _rounded(self, size: int) -> int:
        """Round up to one of so many equal steps between two powers of two."""
        intervals = self.config.divisions or (0,)
        divisions = intervals[min(max(size.bit_length() - 21, 0), len(intervals) - 1)]
        if divisions > 1 and size > LEAST_BLOCK * divisions:
            return round_up(size, (1 << size.bit_length() - 1) // divisions)
        return round_up(size, LEAST_BLOCK)

    def _obtain(self, pool: Pool, size: int, private: PoolSet | None) -> Block | None:
        """Freeing device memory synchronises, which a capture into a private pool forbids."""
        config = self.config
        if self._collects:
            self._collect_garbage()
        wanted = pool.segment_size(size)
        if (
            config.rejects_early
            and self._may_reserve(wanted, config.fraction)
            and not self._driver.is_within(self.reserved + wanted, config.stated_fraction)
        ):
            self.rejections += 1
            return None
        block = self._grow(pool, size) or (pool.release_oversize(size) and self._grow(pool, size))
        if not block and private is None:
            self.retries += 1
            self.empty_cache()
            block = self._grow(pool, size)
        self.failures += not block
        return block or None

    def _grow(self, pool: Pool, size: int) -> Block | None:
        allowed = self._may_reserve(pool.segment_size(size), self.config.fraction)
        return pool.grow(size) if allowed else None

    def _may_reserve(self, size: int, fraction: float) -> bool:
        return fraction >= 1 or self._driver.is_within(self.reserved + size, fraction)

    def _collect_garbage(self) -> None:
        """Above the threshold, release the segments that have lain idle for longer than most."""
        allowed = int(self.config.fraction * self._total_bytes)
        threshold = int(self.config.collection_threshold * allowed)
        ages = {
            block: self._searches - self._idle_since.get(block.address, 0)
            for pool in self.own.values()
            if not pool.small and self.reserved > threshold
            for block in pool.free.ascending()
            if block.is_whole_segment
        }
        while ages and self.reserved > threshold:
            mean = sum(ages.values()) / len(ages)
            for block in [block for block, age in ages.items() if age >= mean]:
                del ages[block]
                block.pool.release_segment(block)


def blocks_of(pools: PoolSet) -> Iterator[Block]:
    for pool in pools.values():
        for first in pool.segments.values():
            yield from first.onwards()
