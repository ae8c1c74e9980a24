"""Narrowing the gap between a value that fails and one that passes."""

from collections.abc import Callable

from kvbudget._units import MiB
from kvbudget.fitting._trials import Findings, SearchStopped, Status, Value, show_value

DEFAULT_STEP = 16 * MiB


def midpoint(low: Value, high: Value, step: Value) -> Value:
    """Return the value about halfway that is a whole number of steps above ``low``."""
    return low + step * max(1, (high - low) // step // 2)


def bisect(known: Findings, passes: Callable[[Value], bool], step: Value) -> tuple[Value, Value]:
    """Bring ``failed_at`` and ``passed_at`` within a step, and return them."""
    assert known.failed_at is not None and known.passed_at is not None
    while known.passed_at - known.failed_at > step:
        value = midpoint(known.failed_at, known.passed_at, step)
        if passes(value):
            known.passed_at = value
        else:
            known.failed_at = value
    return known.failed_at, known.passed_at


def confirm(passes: Callable[[Value], bool], value: Value, *, expected: bool) -> Value:
    """Run again with a value that has been tried.

    One chance failure sends a bisection far too high, and only repeating it shows that.
    """
    if passes(value) != expected:
        raise SearchStopped(
            Status.FLAKY,
            f"the command is flaky: with {show_value(value)} it passed once and ran short of "
            "memory once; check that it allocates alike in each run, on a quiet device",
        )
    return value
