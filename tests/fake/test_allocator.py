"""The allocator's rules. tests/backends compares it with the vendors' own allocators."""

from contextlib import suppress
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from kvbudget import DeviceOutOfMemoryError, GiB, MiB
from kvbudget_fake import FakeDevice
from kvbudget_fake._allocator import blocks


@pytest.mark.parametrize(
    ("nbytes", "cuda", "ascend"),
    [
        (0, (0, 0), (0, 0)),
        (512, (512, 2 * MiB), (1024, 2 * MiB)),
        (MiB, (MiB, 2 * MiB), (MiB + 512, 20 * MiB)),
        (10 * MiB, (10 * MiB, 10 * MiB), (10 * MiB + 512, 12 * MiB)),
        (11 * MiB, (12 * MiB, 12 * MiB), (12 * MiB, 12 * MiB)),
        (GiB, (GiB, GiB), (GiB + 512, 1026 * MiB)),
    ],
)
def test_a_first_request_takes_what_the_real_allocators_take(nbytes, cuda, ascend):
    for allocator, expected in {"cuda": cuda, "ascend": ascend}.items():
        device = FakeDevice(total_bytes=8 * GiB, allocator=allocator)
        device.allocate(nbytes)
        assert (device.allocated(), device.reserved()) == expected


@pytest.mark.parametrize("tie_break", ["age", "address"])
def test_equal_blocks_go_by_age_or_by_address(tie_break):
    device = FakeDevice(total_bytes=GiB, tie_break=tie_break)
    older, newer = device.allocate(32 * MiB), device.allocate(32 * MiB)
    device.release(older), device.release(newer)
    assert newer.address < older.address
    assert device.allocate(32 * MiB).address == (older if tie_break == "age" else newer).address


def test_a_refusal_empties_the_cache_and_retries():
    device = FakeDevice(total_bytes=GiB)
    device.release(device.allocate(600 * MiB, stream=1))
    device.allocate(600 * MiB)
    counters = device.statistics()
    assert (device.reserved(), counters["num_alloc_retries"], counters["num_ooms"]) == (
        600 * MiB,
        1,
        0,
    )


@given(st.lists(st.tuples(st.integers(1, 40), st.booleans()), max_size=200))
def test_the_free_index_finds_what_a_search_of_every_block_finds(steps):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "_RUN", 2)
        index, present = blocks.FreeBlocks(), []
        for order, (size, taking) in enumerate(steps):
            if taking:
                fitting = [block for block in present if block.size >= size]
                best = min(fitting, key=lambda block: block.size, default=None)
                assert index.take_best_fit(size) is best
                present = [block for block in present if block is not best]
            else:
                present.append(blocks.Block(None, order, size, order, True))
                index.add(present[-1])
        assert index.ascending() == sorted(present, key=lambda block: block.size)


sizes = st.integers(0, 27).flatmap(lambda power: st.integers(1 << power, 2 << power))
variants = st.sampled_from([{}, {"expandable_segments": True}, {"max_split_size_bytes": 64 * MiB}])


class Allocator(RuleBasedStateMachine):
    TOTAL = 600 * MiB

    @initialize(allocator=st.sampled_from(["cuda", "ascend"]), variant=variants)
    def open(self, allocator, variant):
        self.device = FakeDevice(total_bytes=self.TOTAL, allocator=allocator, **variant)
        self.pools, self.live = [None, self.device.create_pool()], []

    @rule(nbytes=sizes, stream=st.integers(0, 1), private=st.booleans())
    def allocate(self, nbytes, stream, private):
        with suppress(DeviceOutOfMemoryError):
            self.live.append(self.device.allocate(nbytes, stream=stream, pool=self.pools[private]))

    @precondition(lambda self: self.live)
    @rule(which=st.integers(0, 99))
    def release(self, which):
        self.device.release(self.live.pop(which % len(self.live)))

    @rule()
    def empty_cache(self):
        allocated = self.device.allocated()
        self.device.empty_cache()
        assert self.device.allocated() == allocated

    @invariant()
    def live_blocks_never_overlap(self):
        placed = sorted(self.live, key=lambda handle: handle.address)
        assert all(low.address + low.nbytes <= high.address for low, high in pairwise(placed))

    @invariant()
    def memory_is_conserved(self):
        stats, requested = self.device.allocator_stats(), sum(each.nbytes for each in self.live)
        assert requested <= stats.allocated_bytes <= stats.reserved_bytes
        assert stats.allocated_bytes <= stats.peak_allocated_bytes <= stats.peak_reserved_bytes
        assert self.device.mem_get_info()[0] + stats.reserved_bytes == self.TOTAL

    @invariant()
    def free_neighbours_are_merged(self):
        for block in self.device.context.allocator.blocks():
            if block.next and not (block.used or block.next.used):
                assert block.mapped != block.next.mapped

    @invariant()
    def running_counters_equal_a_fresh_count(self):
        running = self.device.statistics()
        recounted = [block for block in self.device.context.allocator.blocks() if block.mapped]
        idle = [each for each in recounted if not each.used and (each.previous or each.next)]
        if self.device.settings.expandable_segments:
            idle = []
        assert running["inactive_split"]["all"]["current"] == len(idle)
        assert running["inactive_split_bytes"]["all"]["current"] == sum(each.size for each in idle)
        assert running["reserved_bytes"]["all"]["current"] == sum(each.size for each in recounted)
        assert running["allocation"]["all"]["current"] == len(self.live)

    def teardown(self):
        if not hasattr(self, "device"):
            return
        for handle in self.live:
            self.device.release(handle)
        self.device.release_pool(self.pools[1])
        self.device.empty_cache()
        assert self.device.mem_get_info()[0] == self.TOTAL


Allocator.TestCase.settings = settings(max_examples=60, stateful_step_count=50)
TestAllocatorKeepsItsInvariants = Allocator.TestCase
