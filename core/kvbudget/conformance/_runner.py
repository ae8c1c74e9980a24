"""Running rules against a device."""

from typing import Literal

import attrs

from kvbudget._capabilities import why_missing
from kvbudget._errors import InputError
from kvbudget._registry.devices import open_device
from kvbudget.conformance import _allocator_rules, _driver_rules, _reading_rules
from kvbudget.conformance._sequences import generated_sequences_keep_the_counters_right
from kvbudget.conformance._trial import (
    USUAL_SEQUENCES,
    Mismatch,
    Rule,
    Skipped,
    Trial,
    describe_failure,
    retrying,
)
from kvbudget.protocols import Device

RULES = (
    *_reading_rules.RULES,
    *_driver_rules.RULES,
    *_allocator_rules.RULES,
    generated_sequences_keep_the_counters_right,
)


@attrs.frozen(kw_only=True)
class RuleResult:
    """How a device fared under one rule. ``reason`` is None exactly when it passed."""

    rule: str
    outcome: Literal["passed", "failed", "skipped"]
    reason: str | None = None


def check_device(device: Device | str, *, sequences: int = USUAL_SEQUENCES) -> list[RuleResult]:
    """Run every rule on a device, or on the one of that name, which allows a few more rules.

    The rules hold at most 512 MiB, and half of the free memory, and give it all back. They empty
    the allocator's cache and reset its peaks. The last result is that of ``sequences`` generated
    sequences of calls, which are the same in every run.
    """
    if type(sequences) is not int or sequences < 1:
        raise InputError(f"the number of sequences must be 1 or more, not {sequences!r}")
    opened, name = resolve(device)
    return [run_rule(rule, opened, name, sequences) for rule in RULES]


def resolve(device: Device | str) -> tuple[Device, str | None]:
    return (open_device(device), device) if isinstance(device, str) else (device, None)


def run_rule(rule: Rule, device: Device, name: str | None, sequences: int) -> RuleResult:
    try:
        for capability in rule.needs:
            if reason := why_missing(device, capability):
                raise Skipped(f"no {capability}: {reason}")
        try:
            retrying(lambda: _run_settled(rule, Trial(device, name, sequences)))
        except Mismatch:
            Trial(device, name).skip_if_disturbed()
            raise
    except Skipped as skip:
        return RuleResult(rule=rule.name, outcome="skipped", reason=str(skip))
    except Exception as error:
        return RuleResult(rule=rule.name, outcome="failed", reason=describe_failure(error))
    return RuleResult(rule=rule.name, outcome="passed")


def _run_settled(rule: Rule, trial: Trial) -> None:
    trial.settle()
    try:
        rule.run(trial)
    finally:
        trial.settle()
