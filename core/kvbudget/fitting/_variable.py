"""Searching for the least value of an environment variable."""

import re
from collections.abc import Callable
from decimal import Decimal

import attrs

from kvbudget._errors import InputError
from kvbudget._units import checked_bytes, parse_size
from kvbudget.fitting._bisection import DEFAULT_STEP, bisect, confirm, midpoint
from kvbudget.fitting._output import Outcome
from kvbudget.fitting._trials import SearchStopped, Status, Trials, Value, show_value

_MOST_GUESSES = 6
_PLAIN_NUMBER = re.compile(r"\s*(\d{1,18}\.?\d{0,9}|\.\d{1,9})\s*")

Bound = int | float | Decimal | str | None


@attrs.frozen(kw_only=True)
class Variable:
    """``high_is_guess`` lets the search look lower when the top value itself fills the device."""

    name: str
    low: Value
    high: Value
    step: Value
    high_is_guess: bool = False

    def __attrs_post_init__(self) -> None:
        if not re.fullmatch(r"[^\s=$]+", self.name):
            raise InputError(f"--env takes a variable's name alone, not {self.name!r}")
        if self.step <= 0:
            raise InputError("--step must be above zero")
        if self.low + self.step > self.high:
            raise InputError(
                f"--high, {show_value(self.high)}, must be at least a --step of "
                f"{show_value(self.step)} above --low, {show_value(self.low)}; for units other "
                "than bytes, give all three as plain numbers"
            )

    def setting(self, value: Value) -> dict[str, str]:
        return {self.name: f"{Decimal(value):f}"}


def read_variable(
    name: str, low: Bound, high: Bound, step: Bound, free_bytes: Callable[[], int]
) -> Variable:
    """The bounds are sizes, unless all three are plain numbers, in the command's own units."""
    texts = [f"{Decimal(str(each)):f}" if _is_number(each) else each for each in (low, high, step)]
    plain = [isinstance(text, str) and bool(_PLAIN_NUMBER.fullmatch(text)) for text in texts]
    if all(plain):
        least, most, stride = (Decimal(str(text)) for text in texts)
        return Variable(name=name, low=least, high=most, step=stride)
    if any(bare and "." in str(text) for bare, text in zip(plain, texts, strict=True)):
        raise InputError("for units other than bytes, give all of --low, --high and --step")
    step_bytes = DEFAULT_STEP if step is None else _size(step, "step")
    return Variable(
        name=name,
        low=step_bytes if low is None else _size(low, "low"),
        high=free_bytes() if high is None else _size(high, "high"),
        step=step_bytes,
        high_is_guess=high is None,
    )


def _is_number(bound: Bound) -> bool:
    return type(bound) in (int, float, Decimal)


def _size(bound: Bound, name: str) -> int:
    return parse_size(bound) if isinstance(bound, str) else checked_bytes(bound, name)


def search_variable(trials: Trials, variable: Variable) -> None:
    known = trials.findings
    known.method = "env"

    def passes(value: Value) -> bool:
        return _probe(trials, variable, value) is Outcome.PASS

    known.passed_at = _passing_value(trials, variable)
    if known.failed_at is None:
        if passes(variable.low):
            highest, known.passed_at = known.passed_at, variable.low
            raise SearchStopped(
                Status.IGNORED,
                f"the command ignores {variable.name}, or needs no more than "
                f"{show_value(variable.low)}: it passed with that as with {show_value(highest)}; "
                "check the variable's name, or lower --low",
            )
        known.failed_at = variable.low
    failing, passing = bisect(known, passes, variable.step)
    confirm(passes, failing, expected=False)
    known.least = confirm(passes, passing, expected=True)


def _probe(trials: Trials, variable: Variable, value: Value) -> Outcome:
    label = f"{variable.name}={show_value(value)}"
    return trials.run(label, variables=variable.setting(value))


def _passing_value(trials: Trials, variable: Variable) -> Value:
    """A cache as large as the device leaves no room for weights, so guesses begin at half."""
    known, low, high, step = trials.findings, variable.low, variable.high, variable.step
    planned = [min(midpoint(low, high, step), high), high] if variable.high_is_guess else [high]
    failures: list[Value] = []
    for _ in range(_MOST_GUESSES if variable.high_is_guess else 1):
        value = planned.pop(0) if planned else midpoint(low, high, step)
        outcome = _probe(trials, variable, value)
        if outcome is Outcome.PASS:
            known.failed_at = max((each for each in failures if each < value), default=None)
            return value
        failures.append(value)
        if outcome is Outcome.EXHAUSTED:
            high = min(high, value)
        else:
            low = known.failed_at = value
        if not planned and high - low <= step:
            break
    raise SearchStopped(
        Status.TOO_LITTLE,
        f"memory ran short with every value of {variable.name} that was tried, up to "
        f"{show_value(variable.high)}; check the variable's name, use a larger device, or give "
        "a value that passes as --high",
    )
