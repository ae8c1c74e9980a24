"""torch's detailed counters. They cost more than the allocator itself, so they stand apart."""

from collections.abc import Iterable
from typing import Any

import attrs

from kvbudget_fake._allocator.blocks import Block
from kvbudget_fake._allocator.caching import CachingAllocator
from kvbudget_fake._allocator.config import UNLIMITED
from kvbudget_fake._allocator.pools import Pool

_METRICS = (
    *("allocation", "segment", "inactive_split"),
    *("allocated_bytes", "reserved_bytes", "requested_bytes", "inactive_split_bytes"),
)


@attrs.define
class _Gauge:
    current: int = 0
    peak: int = 0
    allocated: int = 0
    freed: int = 0


def _move(change: int, *gauges: _Gauge) -> None:
    for gauge in gauges:
        gauge.current = current = gauge.current + change
        if change < 0:
            gauge.freed -= change
        else:
            gauge.allocated += change
            if current > gauge.peak:
                gauge.peak = current


class Statistics:
    """Counts from the allocator's present state; ``live`` has each block and its request."""

    def __init__(self, allocator: CachingAllocator, live: Iterable[tuple[Block, int]]) -> None:
        self._allocator = allocator
        self._gauges = {
            metric: {"all": _Gauge(), "small_pool": _Gauge(), "large_pool": _Gauge()}
            for metric in _METRICS
        }
        self._oversize = {"oversize_allocations": _Gauge(), "oversize_segments": _Gauge()}
        self._driver_calls = _Gauge()
        for block, requested in live:
            self._count_use(block, requested, 1)
        for block in allocator.blocks():
            if block.pool.is_expandable(block.address):
                self._move("reserved_bytes", block.pool, block.size * block.mapped)
                continue
            if not block.previous:
                size = sum(part.size for part in block.onwards())
                self._count_reserve(block.pool, block.address, size)
            if not (block.used or block.is_whole_segment):
                self._count_splits(block.pool, 1, block.size)
        allocator.on_reserve.append(self._count_reserve)

    def count(self, block: Block, requested: int, sign: int) -> None:
        """Note a block just allocated (+1), or about to be released (-1)."""
        self._count_use(block, requested, sign)
        if block.pool.is_expandable(block.address):
            return
        beside = [each for each in (block.previous, block.next) if each and not each.used]
        first = block.previous if block.previous in beside else block
        last = block.next if block.next in beside else block
        if (first and first.previous) or (last and last.next):
            self._count_splits(block.pool, sign * (len(beside) - 1), -sign * block.size)
        else:  # Without this block, the segment is one free block, which is not split.
            idle = sum(each.size for each in beside)
            self._count_splits(block.pool, sign * len(beside), sign * idle)

    def reset_peaks(self) -> None:
        for gauges in (*self._gauges.values(), self._oversize):
            for gauge in gauges.values():
                gauge.peak = gauge.current

    def reset_totals(self) -> None:
        self._allocator.retries = self._allocator.failures = self._allocator.rejections = 0
        for gauges in (*self._gauges.values(), self._oversize, {"": self._driver_calls}):
            for gauge in gauges.values():
                gauge.allocated = gauge.freed = 0

    def nested(self) -> dict[str, Any]:
        allocator, limit = self._allocator, self._allocator.config.max_split_size
        self._gauges["allocated_bytes"]["all"].peak = allocator.peak_allocated
        self._gauges["reserved_bytes"]["all"].peak = allocator.peak_reserved
        # A block stops being active when it is released, since the fake has no queued work.
        names = {name: name for name in _METRICS}
        names |= {"active": "allocation", "active_bytes": "allocated_bytes"}
        return {
            **{name: _as_dicts(self._gauges[metric]) for name, metric in names.items()},
            **_as_dicts(self._oversize),
            "num_alloc_retries": allocator.retries,
            "num_ooms": allocator.failures,
            "num_oom_rejections": allocator.rejections,
            "num_device_alloc": self._driver_calls.allocated,
            "num_device_free": self._driver_calls.freed,
            "max_split_size": -1 if limit == UNLIMITED else limit,
        }

    def _move(self, metric: str, pool: Pool, change: int) -> None:
        gauges = self._gauges[metric]
        _move(change, gauges["all"], gauges["small_pool" if pool.small else "large_pool"])

    def _count_use(self, block: Block, requested: int, sign: int) -> None:
        self._move("allocation", block.pool, sign)
        self._move("allocated_bytes", block.pool, sign * block.size)
        self._move("requested_bytes", block.pool, sign * requested)
        self._count_oversize("oversize_allocations", block.size, sign)

    def _count_reserve(self, pool: Pool, address: int, change: int) -> None:
        sign = 1 if change > 0 else -1
        self._move("reserved_bytes", pool, change)
        _move(sign, self._driver_calls)
        if not pool.is_expandable(address):
            self._move("segment", pool, sign)
            self._count_oversize("oversize_segments", abs(change), sign)

    def _count_splits(self, pool: Pool, blocks: int, nbytes: int) -> None:
        if blocks:
            self._move("inactive_split", pool, blocks)
        self._move("inactive_split_bytes", pool, nbytes)

    def _count_oversize(self, name: str, size: int, sign: int) -> None:
        if size >= self._allocator.config.max_split_size:
            _move(sign, self._oversize[name])


def _as_dicts(gauges: dict[str, _Gauge]) -> dict[str, dict[str, int]]:
    return {name: attrs.asdict(gauge) for name, gauge in gauges.items()}
