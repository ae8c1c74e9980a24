"""Running rules against a device."""

from contextlib import suppress
from typing import Literal

import attrs

from kvbudget._capabilities import why_missing
from kvbudget._registry.devices import open_device
from kvbudget.conformance import _allocator_rules, _driver_rules, _reading_rules
from kvbudget.conformance._trial import Broken, Mismatch, Rule, Skipped, Trial
from kvbudget.protocols import Device

RULES = (*_reading_rules.RULES, *_driver_rules.RULES, *_allocator_rules.RULES)

# Free memory is device-wide, so only a mismatch that keeps coming back is the backend's.
_RETRIES = 3


@attrs.frozen(kw_only=True)
class RuleResult:
    """How a device fared under one rule. ``reason`` is None exactly when it passed."""

    rule: str
    outcome: Literal["passed", "failed", "skipped"]
    reason: str | None = None


def check_device(device: Device | str) -> list[RuleResult]:
    """Run every rule on a device, or on the one of that name, which allows a few more rules.

    The rules hold at most 512 MiB, and half of the free memory, and give it all back. They empty
    the allocator's cache and reset its peaks.
    """
    opened, name = resolve(device)
    return [run_rule(rule, opened, name) for rule in RULES]


def resolve(device: Device | str) -> tuple[Device, str | None]:
    return (open_device(device), device) if isinstance(device, str) else (device, None)


def run_rule(rule: Rule, device: Device, name: str | None) -> RuleResult:
    try:
        for capability in rule.needs:
            if reason := why_missing(device, capability):
                raise Skipped(f"no {capability}: {reason}")
        _attempt(rule, device, name)
    except Skipped as skip:
        return RuleResult(rule=rule.name, outcome="skipped", reason=str(skip))
    except Exception as error:
        reason = str(error) if isinstance(error, Broken) else f"{type(error).__name__}: {error}"
        return RuleResult(rule=rule.name, outcome="failed", reason=reason)
    return RuleResult(rule=rule.name, outcome="passed")


def _attempt(rule: Rule, device: Device, name: str | None) -> None:
    for _ in range(_RETRIES):
        with suppress(Mismatch):
            return _run_settled(rule, Trial(device, name))
    return _run_settled(rule, Trial(device, name))


def _run_settled(rule: Rule, trial: Trial) -> None:
    trial.settle()
    try:
        rule.run(trial)
    finally:
        trial.settle()
