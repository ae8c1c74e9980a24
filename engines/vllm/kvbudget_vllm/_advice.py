"""The smallest changes that make a model fit, each confirmed by planning it again."""

import bisect
import math
from collections.abc import Iterator
from typing import Any

import attrs

from kvbudget.planning import Advice, Memory, Plan, Request
from kvbudget.planning.toolkit import Option, Search
from kvbudget_vllm._checks import blocks_for_graphs, request_is_free, spare_bytes
from kvbudget_vllm._paging.pool import NULL_BLOCKS
from kvbudget_vllm._planner import Outcome, solve
from kvbudget_vllm._release import Release

Changes = dict[str, Any]
_CARDS_IN_A_NODE = 8
_MOST_CARDS = 64
_FEWEST_BATCH_TOKENS = 256
_USEFUL_CONTEXT = 2048


def pin(release: Release, outcome: Outcome) -> Changes:
    """The settings that give the same blocks without profiling."""
    plan, settings = outcome.plan, outcome.settings
    blocks = plan.cache.num_blocks
    changes: Changes = {"kv_cache_memory_bytes": _budget_bytes(outcome, blocks)}
    if not release.reads_cache_bytes:
        changes = {"num_gpu_blocks_override": blocks}
    # A fixed cache has only its final blocks when graphs are captured.
    if blocks_for_graphs(outcome.features) > blocks:
        changes["max_num_seqs"] = blocks
    if settings.enable_extensible_kv_cache:
        changes["enable_extensible_kv_cache"] = False
    # A byte count turns the extensible cache off, and the check on free memory back on.
    share = settings.gpu_memory_utilization or release.utilization
    highest = _highest_percent(plan.memory)
    if outcome.features.sizing.extensible and share > highest / 100:
        changes["gpu_memory_utilization"] = highest / 100
    return changes


def _budget_bytes(outcome: Outcome, blocks: int) -> int:
    return max(rank.cost.budget_bytes(blocks * rank.cost.block_bytes) for rank in outcome.ranks)


def _highest_percent(memory: Memory) -> int:
    """The highest utilization that passes the engine's check on free memory."""
    return max(1, 100 * (memory.total.bytes - memory.context.high - 1) // memory.total.bytes)


def _halvings(value: int, least: int) -> list[int]:
    powers = (1 << exponent for exponent in reversed(range((value - 1).bit_length())))
    return [power for power in powers if power >= least]


class Adviser:
    def __init__(self, request: Request, release: Release, outcome: Outcome) -> None:
        def replan(changes: Changes) -> Plan:
            settings = attrs.evolve(outcome.settings, **changes)
            return solve(request, release, settings, outcome.features.files).plan

        self._release, self._outcome = release, outcome
        self._search = Search(replan, outcome.plan)

    def advise(self) -> tuple[Advice, ...]:
        """Single changes first, then a combination if none of them keeps the context."""
        search, memory = self._search, self._outcome.plan.memory
        sizing = self._outcome.features.sizing
        # Whatever else changes, the engine must first be able to claim its share of the card.
        base: Changes = {}
        if request_is_free(sizing, memory) or self._warm_up_lacks_room():
            base = {"gpu_memory_utilization": self._safe_percent() / 100}
            if search.fits(base):
                return (search.describe(base),)
        options = [each for each in self._options() if each.values and each.name not in base]
        shorter = self._shorten(base)
        singles = [found for option in options if (found := search.smallest(base, option))]
        combined = None if singles else self._combine(base, options, shorten=not shorter)
        found_so_far = [shorter, *singles, combined]
        spread = self._spread(base, shorten=not any(found_so_far))
        return tuple(search.describe(changes) for changes in [*found_so_far, *spread] if changes)

    def longest_context(self, base: Changes) -> int:
        """The longest context for which the cache holds a request; 0 if there is none.

        The context can change the profile run, and with it the cache, so each is planned afresh.
        """
        start = self._search.attempt(base)
        if start is None:
            return 0
        guess, (length, limit) = start.cache.largest_model_len, self._outcome.features.context
        if start.memory.kv_cache.basis == "given" or guess == limit == length:
            return guess

        def too_long(length: int) -> bool:
            plan = self._search.attempt(base | {"max_model_len": length})
            return plan is None or plan.cache.largest_model_len < length

        if not (guess and too_long(guess)) and (guess == limit or too_long(guess + 1)):
            return guess
        return bisect.bisect_left(range(1, limit + 1), True, key=too_long)

    def _warm_up_lacks_room(self) -> bool:
        """A cache sized before the warm-up leaves it only the rest of the card."""
        plan, _, features, ranks, _ = self._outcome
        return plan.memory.kv_cache.basis != "given" and spare_bytes(features.sizing, ranks) < 0

    def _safe_percent(self) -> int:
        """The highest utilization that is free, and that leaves the warm-up what it takes."""
        plan, _, features, ranks, _ = self._outcome
        percent = _highest_percent(plan.memory)
        if not self._warm_up_lacks_room():
            return percent
        room = plan.memory.requested.bytes + spare_bytes(features.sizing, ranks)
        return max(1, min(percent, 100 * room // plan.memory.total.bytes))

    def _options(self) -> Iterator[Option]:
        plan, settings, features, ranks, _ = self._outcome
        cache, batch, sizing = plan.cache, features.batch, features.sizing
        lacking = min(0, spare_bytes(sizing, ranks)) // _budget_bytes(self._outcome, 1)
        least = max(cache.blocks_per_request + NULL_BLOCKS, blocks_for_graphs(features))
        blocks = max(least, cache.num_blocks + lacking)
        # Fewer sequences come first where they are what the blocks fall short of.
        fewer = Option("max_num_seqs", _halvings(batch.sequences, 1))
        if blocks_for_graphs(features):
            yield fewer
        if settings.num_gpu_blocks_override:
            yield Option("num_gpu_blocks_override", [blocks])
        elif settings.kv_cache_memory_bytes and self._release.reads_cache_bytes:
            yield Option("kv_cache_memory_bytes", [_budget_bytes(self._outcome, blocks)])
        elif not settings.kv_tokens:
            highest = 100 if sizing.extensible else min(98, self._safe_percent())
            percents = range(math.floor(round(sizing.utilization * 100, 6)) + 1, highest + 1)
            yield Option("gpu_memory_utilization", [percent / 100 for percent in percents])
        if not blocks_for_graphs(features):
            yield fewer
        if settings.enable_chunked_prefill:
            fewest = max(_FEWEST_BATCH_TOKENS, settings.max_num_seqs or 0)
            yield Option("max_num_batched_tokens", _halvings(batch.tokens, fewest))
        if not settings.enforce_eager:
            yield Option("enforce_eager", [True])
        if features.model.tower:
            yield Option("language_model_only", [True])
        if not features.dtypes.quantized_cache:
            yield Option("kv_cache_dtype", ["fp8"])

    def _shorten(self, base: Changes) -> Changes | None:
        length = self.longest_context(base)
        changes = base | {"max_model_len": length}
        least, present = self._outcome.plan.cache.block_size, self._outcome.features.context.length
        return changes if least <= length < present and self._search.fits(changes) else None

    def _combine(self, base: Changes, options: list[Option], *, shorten: bool) -> Changes | None:
        changes = self._search.utmost(base, options)
        if not self._search.fits(changes):
            shortened = self._shorten(changes) if shorten else None
            if shortened is None:
                return None
            # Half of the longest context leaves room to keep a batch worth serving.
            length = shortened["max_model_len"]
            changes = shortened | {"max_model_len": max(_halvings(length, 1), default=length)}
        return self._search.relaxed(
            changes, sorted(options, key=lambda option: option.name != "max_num_seqs")
        )

    def _spread(self, base: Changes, *, shorten: bool) -> list[Changes]:
        """The fewest cards by tensor parallelism, and by pipeline stages if that needs fewer.

        With ``shorten``, also fewer cards than that, if a shorter context would do.
        """
        plan = self._outcome.plan
        ranks, stages = self._outcome.features.parallel.split.ranks, len(plan.stages)
        parameters = ranks * sum(stage.parameter_bytes for stage in plan.stages)
        fewest = max(ranks * stages + 1, parameters / plan.memory.total.bytes / 2)
        widths = [ranks, *(size for size in (2, 4, _CARDS_IN_A_NODE) if size > ranks)]
        depths = [stages, *(size for size in (2, 3, 4, 6, 8) if size > stages)]
        layouts = sorted(
            (width * depth, depth, width)
            for width in widths
            for depth in depths
            if fewest <= width * depth <= _MOST_CARDS
        )
        found: list[Changes] = []
        shortened: Changes | None = None
        for _, depth, width in layouts:
            if found and depth > stages:
                continue
            sizes = {
                "tensor_parallel_size": (width, ranks),
                "pipeline_parallel_size": (depth, stages),
            }
            changes = base | {name: new for name, (new, old) in sizes.items() if new != old}
            if self._search.fits(changes):
                found.append(changes)
                if depth == stages:
                    break
            elif shorten and not shortened and (depth == stages or width == widths[-1]):
                shortened = self._shorten(changes)
                if shortened and shortened["max_model_len"] < _USEFUL_CONTEXT:
                    shortened = None
        return [*found, shortened] if shortened else found
