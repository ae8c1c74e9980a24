"""Replaying allocation traces, recorded on real cards, on the fake's allocator."""

import gzip
import json

from kvbudget_fake import FakeDevice
from kvbudget_fake._allocator.caching import CachingAllocator
from kvbudget_fake._allocator.config import Config

ALLOCATE, FREED, SEGMENT, LIVE_BLOCK, TOTALS = 1, 3, 10, 11, 12
GROW, SHRINK = (4, 6), (5, 7)


def load(path):
    with gzip.open(path) as file:
        return [json.loads(line) for line in file]


def config_of(trace):
    _, _, padding, expandable, _ = trace[0]
    settings = FakeDevice(
        1 << 40,
        allocator="ascend" if padding else "cuda",
        expandable_segments=bool(expandable),
        tie_break="address",  # Every trace is older than the other order.
    ).settings
    return Config.of(settings)


class RecordedDriver:
    """Gives the addresses that the real driver gave, and notes what it is asked."""

    def __init__(self):
        self.next_address = None
        self.taken, self.given_back = [], []

    def take(self, nbytes):
        self.taken.append(nbytes)
        return True

    def give_back(self, nbytes):
        self.given_back.append(nbytes)

    def addresses(self, nbytes):
        assert self.next_address is not None, "the real allocator made no segment here"
        return self.next_address


class Replay:
    def __init__(self, trace):
        self.driver = RecordedDriver()
        self.allocator = CachingAllocator(self.driver, config_of(trace), 1 << 40)
        self.misplaced = 0
        self._live = {}
        self._place_prologue(trace)
        self.driver.taken.clear()
        self._play(trace)

    def _place_prologue(self, trace):
        for kind, *fields in trace:
            if kind == SEGMENT:
                rest = self._place_segment(*fields)
            elif kind == LIVE_BLOCK:
                rest = self._place_block(rest, *fields)

    def _place_segment(self, address, size, stream, small):
        allocator, key = self.allocator, (stream, bool(small))
        self.driver.next_address = address
        pool = allocator.own.get(key) or allocator.new_pool(allocator.own, *key)
        if allocator.config.expandable:
            segment = pool.expandable or pool.start_expandable()
            gap = segment.unmapped[max(segment.unmapped)]
            if address > gap.address:
                gap = segment.unmapped[address] = gap.split(address - gap.address)
            return segment.map(gap, size)
        allocator.count_reserved(pool, address, size)
        pool.segments[address] = allocator.new_segment(pool, size, mapped=True)
        return pool.put_back(pool.segments[address])

    def _place_block(self, block, address, size):
        free = block.pool.free
        free.remove(block)
        if address > block.address:
            before, block = block, block.split(address - block.address)
            free.add(before)
        if block.size > size:
            free.add(block.split(size))
        block.used = True
        self.allocator.allocated += size
        self._live[address] = block
        return block.next

    def _play(self, trace):
        self.driver.next_address = previous = None
        for kind, *fields in trace:
            if kind == ALLOCATE:
                address, size, stream = fields
                self._live[address] = self.allocator.allocate(size, stream)
                self.misplaced += self._live[address].address != address
                self.driver.next_address = None
            elif kind == FREED and fields[0] in self._live:
                self.allocator.release(self._live.pop(fields[0]))
            elif kind in GROW and self.driver.next_address is None:
                self.driver.next_address = fields[0]
            elif kind in SHRINK and previous not in SHRINK:
                self.allocator.empty_cache()
            previous = kind
