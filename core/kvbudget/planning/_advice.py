"""The smallest changes that make a model fit, each confirmed by planning it again."""

import bisect
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import attrs

from kvbudget._errors import InputError, UnsupportedError
from kvbudget._layout.pool import NULL_BLOCKS
from kvbudget._units import format_size
from kvbudget.planning._planner import Outcome, Planner, spare_bytes
from kvbudget.planning._records import Advice
from kvbudget.planning._settings import as_args

Changes = dict[str, Any]

_CARDS_IN_A_NODE = 8
_MOST_CARDS = 64
_FEWEST_BATCH_TOKENS = 256
_USEFUL_CONTEXT = 2048


class _Lever(NamedTuple):
    """A setting, and the values to try from the smallest change to the largest."""

    name: str
    values: Sequence[Any]


def advise(planner: Planner, failed: Outcome) -> tuple[Advice, ...]:
    """Single changes first, then a combination if none of them keeps the context."""
    adviser = _Adviser(planner, failed)
    # Whatever else changes, the engine must first be able to claim its share of the card.
    base = _claimable(failed)
    if base and adviser.fits(base):
        return (adviser.describe(base),)
    levers = [lever for lever in _levers(failed) if lever.values and lever.name not in base]
    shorter = adviser.shorten(base)
    singles = [found for lever in levers if (found := adviser.smallest(base, lever))]
    combined = None if singles else adviser.combine(base, levers, shorten=not shorter)
    options = [shorter, *singles, combined]
    options += adviser.spread(base, shorten=not any(options))
    return tuple(adviser.describe(changes) for changes in options if changes)


def longest_context(planner: Planner, outcome: Outcome) -> int:
    return _Adviser(planner, outcome).longest({})


def pin(outcome: Outcome) -> Changes:
    """The settings that give the same blocks without profiling."""
    plan, settings = outcome.plan, outcome.deployment.settings
    changes: Changes = {"kv_cache_memory_bytes": plan.cache.num_blocks * plan.cache.block_bytes}
    if settings.enable_extensible_kv_cache:
        changes["enable_extensible_kv_cache"] = False
    # A byte count turns the extensible cache off, and the check on free memory back on.
    share = settings.gpu_memory_utilization or outcome.deployment.request.engine.utilization
    highest = _highest_percent(outcome)
    if outcome.deployment.extensible and share > highest / 100:
        changes["gpu_memory_utilization"] = highest / 100
    return changes


def _highest_percent(outcome: Outcome) -> int:
    """The highest utilization that passes the engine's check on free memory."""
    memory = outcome.plan.memory
    return max(1, 100 * (memory.total.bytes - memory.context.high - 1) // memory.total.bytes)


def _claimable(outcome: Outcome) -> Changes:
    memory = outcome.plan.memory
    free = memory.total.bytes - memory.context.bytes
    if outcome.deployment.extensible or memory.requested.bytes <= free:
        return {}
    return {"gpu_memory_utilization": _highest_percent(outcome) / 100}


def _halvings(value: int, least: int) -> list[int]:
    powers = (1 << exponent for exponent in reversed(range((value - 1).bit_length())))
    return [power for power in powers if power >= least]


def _levers(outcome: Outcome) -> Iterator[_Lever]:
    deployment, cache = outcome.deployment, outcome.plan.cache
    settings = deployment.settings
    needed = cache.blocks_per_request + NULL_BLOCKS
    spare = min(spare_bytes(deployment, rank.memory) for rank in outcome.ranks)
    blocks = max(needed, cache.num_blocks + min(0, spare) // cache.block_bytes)
    if settings.num_gpu_blocks_override:
        yield _Lever("num_gpu_blocks_override", [blocks])
    elif settings.kv_cache_memory_bytes:
        yield _Lever("kv_cache_memory_bytes", [blocks * cache.block_bytes])
    elif not settings.kv_tokens:
        highest = 100 if deployment.extensible else min(98, _highest_percent(outcome))
        percents = range(math.floor(round(deployment.utilization * 100, 6)) + 1, highest + 1)
        yield _Lever("gpu_memory_utilization", [percent / 100 for percent in percents])
    yield _Lever("max_num_seqs", _halvings(deployment.sequences, 1))
    if settings.enable_chunked_prefill:
        fewest = max(_FEWEST_BATCH_TOKENS, settings.max_num_seqs or 0)
        yield _Lever("max_num_batched_tokens", _halvings(deployment.batch_tokens, fewest))
    if not settings.enforce_eager:
        yield _Lever("enforce_eager", [True])
    if deployment.model.tower:
        yield _Lever("language_model_only", [True])
    if deployment.split.cache_element_bytes > 1 and deployment.has_fp8_kernel:
        yield _Lever("kv_cache_dtype", ["fp8"])


class _Adviser:
    def __init__(self, planner: Planner, original: Outcome) -> None:
        self._planner = planner
        self._original = original
        self._tried: dict[frozenset[tuple[str, Any]], Outcome | None] = {frozenset(): original}

    def attempt(self, changes: Changes) -> Outcome | None:
        """Plan again; None if the engine would refuse the settings."""
        key = frozenset(changes.items())
        if key not in self._tried:
            try:
                settings = attrs.evolve(self._original.deployment.settings, **changes)
                self._tried[key] = self._planner.solve(settings)
            except (InputError, UnsupportedError):
                self._tried[key] = None
        return self._tried[key]

    def fits(self, changes: Changes) -> bool:
        outcome = self.attempt(changes)
        return outcome is not None and outcome.plan.fits

    def smallest(self, base: Changes, lever: _Lever) -> Changes | None:
        def fits(value: Any) -> bool:
            return self.fits(base | {lever.name: value})

        if not (lever.values and fits(lever.values[-1])):
            return None
        # Bisection ends on a value that it has seen to fit, even where fit is not monotonic.
        index = bisect.bisect_left(lever.values, True, hi=len(lever.values) - 1, key=fits)
        return base | {lever.name: lever.values[index]}

    def longest(self, base: Changes) -> int:
        """The longest context for which the cache holds a request; 0 if there is none.

        The context can change the profile run, and with it the cache, so each is planned afresh.
        """
        start = self.attempt(base)
        if start is None:
            return 0
        guess, limit = start.plan.cache.largest_model_len, start.deployment.longest_length
        if start.plan.memory.kv_cache.basis == "given" or guess == limit == start.deployment.length:
            return guess

        def too_long(length: int) -> bool:
            outcome = self.attempt(base | {"max_model_len": length})
            return outcome is None or outcome.plan.cache.largest_model_len < length

        if not (guess and too_long(guess)) and (guess == limit or too_long(guess + 1)):
            return guess
        return bisect.bisect_left(range(1, limit + 1), True, key=too_long)

    def shorten(self, base: Changes) -> Changes | None:
        length = self.longest(base)
        changes = base | {"max_model_len": length}
        useful = self._original.plan.cache.block_size <= length < self._original.deployment.length
        return changes if useful and self.fits(changes) else None

    def combine(self, base: Changes, levers: list[_Lever], *, shorten: bool) -> Changes | None:
        """Pull every lever fully, then ease off each one as far as the others allow."""
        changes = base | {lever.name: lever.values[-1] for lever in levers}
        changes = {
            name: value
            for name, value in changes.items()
            if self.attempt({name: value}) is not None
        }
        if not self.fits(changes):
            shortened = self.shorten(changes) if shorten else None
            if shortened is None:
                return None
            # Half of the longest context leaves room to keep a batch worth serving.
            length = shortened["max_model_len"]
            changes = shortened | {"max_model_len": max(_halvings(length, 1), default=length)}
        for lever in sorted(levers, key=lambda lever: lever.name != "max_num_seqs"):
            if lever.name in changes:
                without = {name: value for name, value in changes.items() if name != lever.name}
                changes = (
                    without if self.fits(without) else self.smallest(without, lever) or changes
                )
        return changes if self.fits(changes) else None

    def spread(self, base: Changes, *, shorten: bool) -> list[Changes]:
        """The fewest cards by tensor parallelism, and by pipeline stages if that needs fewer.

        With ``shorten``, also fewer cards than that, if a shorter context would do.
        """
        deployment, plan = self._original.deployment, self._original.plan
        ranks, stages = deployment.split.ranks, len(deployment.stages)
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
            if self.fits(changes):
                found.append(changes)
                if depth == stages:
                    break
            elif shorten and not shortened and (depth == stages or width == widths[-1]):
                shortened = self.shorten(changes)
                if shortened and shortened["max_model_len"] < _USEFUL_CONTEXT:
                    shortened = None
        return [*found, shortened] if shortened else found

    def describe(self, changes: Changes) -> Advice:
        outcome = self.attempt(changes)
        assert outcome is not None
        plan = outcome.plan
        cards = outcome.deployment.split.ranks * len(plan.stages)
        count = plan.cache.resident_requests
        summary = (
            f"{format_size(plan.memory.kv_cache.bytes)} of cache"
            f"{f' on each of {cards} cards' if cards > 1 else ''}, holding {count:,} "
            f"request{'s' * (count != 1)} of {plan.settings['max_model_len']:,} tokens"
        )
        return Advice(args=as_args(changes), summary=summary, marginal=plan.marginal)
