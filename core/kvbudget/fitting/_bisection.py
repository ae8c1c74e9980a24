"""Narrowing the gap between a value that fails and one that passes."""

from collections.abc import Callable

from kvbudget._units import MiB
from kvbudget.fitting._trials import SearchStopped, Status, Trials, Value, show_value

DEFAULT_STEP = 16 * MiB


def midpoint(low: Value, high: Value, step: Value) -> Value:
    """Return the value about halfway that is a whole number of steps above ``low``."""
    return low + step * max(1, (high - low) // step // 2)


def bisect(trials: Trials, passes: Callable[[Value], bool], step: Value) -> None:
    """Bring ``failed_at`` and ``passed_at`` within a step, and confirm the answer with a run."""
    known = trials.findings
    assert known.failed_at is not None and known.passed_at is not None
    while known.passed_at - known.failed_at > step:
        value = midpoint(known.failed_at, known.passed_at, step)
        if passes(value):
            known.passed_at = value
        else:
            known.failed_at = value
    if not passes(known.passed_at):
        raise SearchStopped(
            Status.FLAKY,
            f"the command is flaky: with {show_value(known.passed_at)} it passed once and then ran "
            "short of memory; check that it allocates alike in each run, on a quiet device",
        )
    known.least = known.passed_at
