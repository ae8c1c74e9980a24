"""Looking for the smallest changes of settings that make a model fit."""

import bisect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from kvbudget._errors import InputError, UnsupportedError
from kvbudget._units import format_size
from kvbudget.planning._records import Advice, Plan
from kvbudget.planning._settings import as_args

Changes = dict[str, Any]


class Option(NamedTuple):
    """A setting, and the values to try from the smallest change to the largest."""

    name: str
    values: Sequence[Any]


class Search:
    """``replan`` plans with changed settings, and is called once for each set of changes."""

    def __init__(self, replan: Callable[[Changes], Plan], unchanged: Plan) -> None:
        self._replan = replan
        self._tried: dict[frozenset[tuple[str, Any]], Plan | None] = {frozenset(): unchanged}

    def attempt(self, changes: Changes) -> Plan | None:
        """Plan again; None if the engine would refuse the settings."""
        key = frozenset(changes.items())
        if key not in self._tried:
            try:
                self._tried[key] = self._replan(changes)
            except (InputError, UnsupportedError):
                self._tried[key] = None
        return self._tried[key]

    def fits(self, changes: Changes) -> bool:
        plan = self.attempt(changes)
        return plan is not None and plan.fits

    def smallest(self, base: Changes, option: Option) -> Changes | None:
        """Add to ``base`` the first of the option's values that fits, if its last does."""

        def fits(value: Any) -> bool:
            return self.fits(base | {option.name: value})

        if not (option.values and fits(option.values[-1])):
            return None
        # Bisection ends on a value that it has seen to fit, even where fit is not monotonic.
        index = bisect.bisect_left(option.values, True, hi=len(option.values) - 1, key=fits)
        return base | {option.name: option.values[index]}

    def utmost(self, base: Changes, options: Sequence[Option]) -> Changes:
        """Take every option that the engine accepts as far as it goes."""
        changes = base | {option.name: option.values[-1] for option in options}
        return {name: value for name, value in changes.items() if self.attempt({name: value})}

    def relaxed(self, changes: Changes, options: Sequence[Option]) -> Changes | None:
        """Take back each option in turn, as far as the others allow."""
        for option in options:
            if option.name in changes:
                without = {name: value for name, value in changes.items() if name != option.name}
                changes = (
                    without if self.fits(without) else self.smallest(without, option) or changes
                )
        return changes if self.fits(changes) else None

    def describe(self, changes: Changes) -> Advice:
        plan = self.attempt(changes)
        assert plan is not None
        return as_advice(changes, plan)


def as_advice(changes: Mapping[str, Any], plan: Plan) -> Advice:
    count = plan.cache.resident_requests
    summary = (
        f"{format_size(plan.memory.kv_cache.bytes)} of cache"
        f"{f' on each of {plan.cards} cards' if plan.cards > 1 else ''}, holding {count:,} "
        f"request{'s' * (count != 1)} of {plan.settings['max_model_len']:,} tokens"
    )
    return Advice(args=as_args(changes), summary=summary, marginal=plan.marginal)
