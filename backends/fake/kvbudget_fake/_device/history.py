"""The allocator's state and history, in the format of torch's memory snapshots."""

import sys
import time
from collections import deque
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

from kvbudget_fake._allocator.blocks import Block
from kvbudget_fake._allocator.caching import CachingAllocator, PoolSet, blocks_of
from kvbudget_fake._allocator.pools import Pool

Stack = list[dict[str, Any]]


class History:
    """Records as ``_record_memory_history`` asks.

    ``stacks`` is None, or "state", "alloc" or "all" for live blocks, allocations or every event.
    """

    is_permanent = False
    """The run records for its own snapshot, so the program cannot stop it."""

    def __init__(self, most_entries: int, *, traces: bool, stacks: str | None) -> None:
        self.entries: deque[dict[str, Any]] = deque(maxlen=max(most_entries, 1) if traces else 0)
        self.live_stacks: dict[int, Stack] = {}
        self.segment_stacks: dict[int, Stack] = {}
        self.metadata = ""
        self._stacks = stacks
        # Equal stacks are one object, which keeps the history and its pickle small.
        self._known: dict[tuple[tuple[CodeType, int], ...], Stack] = {}
        self._frames: dict[tuple[CodeType, int], dict[str, Any]] = {}

    def continue_from(self, earlier: "History") -> None:
        self.entries.extend(earlier.entries)
        self.live_stacks, self.segment_stacks = earlier.live_stacks, earlier.segment_stacks

    def allocated(self, address: int, nbytes: int, stream: int) -> None:
        stack = self.live_stacks[address] = self._stack()
        self._add("alloc", address, nbytes, stream, stack)

    def released(self, address: int, nbytes: int, stream: int) -> None:
        born = self.live_stacks.pop(address, [])
        stack = self._stack() if self._stacks == "all" else born
        for action in "free_requested", "free_completed":
            self._add(action, address, nbytes, stream, stack)

    def reserved(self, pool: Pool, address: int, change: int) -> None:
        stack = self._stack()
        if change > 0:
            self.segment_stacks[address] = stack
        else:
            self.segment_stacks.pop(address, None)
        actions = ("unmap", "map") if pool.is_expandable(address) else ("free", "alloc")
        self._add(f"segment_{actions[change > 0]}", address, abs(change), pool.stream, stack)

    def refused(self, nbytes: int, free_bytes: int, stream: int) -> None:
        self._add("oom", free_bytes, nbytes, stream, self._stack(), key="device_free")

    def _add(
        self, action: str, address: int, size: int, stream: int, stack: Stack, key: str = "addr"
    ) -> None:
        self.entries.append(
            {
                "action": action,
                key: address,
                "size": size,
                "stream": stream,
                "time_us": time.time_ns() // 1000,
                "user_metadata": self.metadata,
                "frames": [] if self._stacks == "state" else stack,
            }
        )

    def _stack(self) -> Stack:
        if self._stacks is None:
            return []
        lines = tuple(_callers_lines(sys._getframe()))
        if lines not in self._known:
            self._known[lines] = [self._frame(*line) for line in lines]
        return self._known[lines]

    def _frame(self, code: CodeType, line: int) -> dict[str, Any]:
        made = {"name": code.co_name, "filename": code.co_filename, "line": line}
        return self._frames.setdefault((code, line), made)


def _callers_lines(frame: FrameType | None) -> Iterator[tuple[CodeType, int]]:
    while frame is not None:
        if not str(frame.f_globals.get("__name__")).startswith("kvbudget_fake."):
            yield frame.f_code, frame.f_lineno
        frame = frame.f_back


def segments(
    allocator: CachingAllocator, requested: Mapping[Any, int], history: History | None
) -> Iterator[dict[str, Any]]:
    """Describe each segment, or mapped run of an expandable one, apart from its device."""
    history = history or History(0, traces=False, stacks=None)
    for pools in allocator.pool_sets():
        runs: list[list[Block]] = []
        for block in (each for each in blocks_of(pools) if each.mapped):
            if not (block.previous and block.previous.mapped):
                runs.append([])
            runs[-1].append(block)
        yield from (_segment(run, pools, requested, history) for run in runs)


def _segment(
    blocks: list[Block], pools: PoolSet, requested: Mapping[Any, int], history: History
) -> dict[str, Any]:
    pool, address = blocks[0].pool, blocks[0].address
    used = sum(block.size for block in blocks if block.used)
    return {
        "address": address,
        "stream": pool.stream,
        "segment_type": "small" if pool.small else "large",
        "segment_pool_id": pools.id,
        "is_expandable": pool.is_expandable(address),
        "total_size": sum(block.size for block in blocks),
        "allocated_size": used,
        "active_size": used,
        "requested_size": sum(requested.get(block, 0) for block in blocks),
        "frames": history.segment_stacks.get(address, []),
        "blocks": [
            {
                "address": block.address,
                "size": block.size,
                "requested_size": requested.get(block, 0),
                "state": "active_allocated" if block.used else "inactive",
                "frames": history.live_stacks.get(block.address, []),
            }
            for block in blocks
        ],
    }
