"""What each rule requests, and what it charges to that request."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple, get_args

from kvbudget import rules
from kvbudget._errors import CapabilityError, InputError, InsufficientMemoryError
from kvbudget._profile import Profile
from kvbudget._units import checked_bytes, format_size

RuleName = Literal["default", "additive", "after_warmup", "fraction_of_remaining"]
Rule = RuleName | Callable[[Profile, float], int | Mapping[str, int]]

_UTILIZATION_STEPS = 10_000


class Demand(NamedTuple):
    """What the rules work from. The batch's part of an unemptied cache counts as free."""

    profile: Profile
    utilization: float | None
    cap_bytes: int | None
    free_bytes: int
    transient_bytes: int
    headroom_bytes: int
    margin_bytes: int | None

    @property
    def consumed_bytes(self) -> int:
        profile = self.profile
        return profile.consumed_bytes + profile.preloaded_bytes - profile.cached_bytes

    @property
    def requested_bytes(self) -> int:
        if self.utilization is None:
            return checked_bytes(self.cap_bytes, "cap_bytes", least=1)
        return rules.requested(self.profile.after.total_bytes, self.utilization)


class Terms(NamedTuple):
    rule: str
    requested_bytes: int
    costs: Mapping[str, int]
    margin_bytes: int = 0


def check_share(rule: Rule, utilization: float | None, cap_bytes: int | None) -> None:
    """Refuse a rule or a share that no profile could make right."""
    if not callable(rule) and rule not in get_args(RuleName):
        names = ", ".join(map(repr, get_args(RuleName)))
        raise InputError(f"unknown rule {rule!r}; choose one of {names}, or pass a function")
    if (utilization is None) == (cap_bytes is None):
        raise InputError("give either utilization, such as 0.9, or cap_bytes, but not both")
    if utilization is not None:
        rules.requested(1, utilization)
    elif callable(rule) or rule == "fraction_of_remaining":
        raise InputError("this rule takes a utilization, such as 0.9, and not a size in bytes")
    else:
        checked_bytes(cap_bytes, "cap_bytes", least=1)


def apply_rule(rule: Rule, demand: Demand) -> Terms:
    if callable(rule):
        return _own_rule(rule, demand)
    if rule == "fraction_of_remaining":
        return _fraction_of_remaining(demand)
    if rule == "after_warmup":
        return _after_warmup(demand)
    costs = {"consumed": demand.consumed_bytes, "transient": demand.transient_bytes}
    if rule == "additive":
        costs = _additive_costs(demand)
    room = max(demand.profile.baseline.free_bytes, demand.free_bytes + demand.consumed_bytes)
    _check_request(demand.requested_bytes, room, demand.profile)
    return Terms(rule=rule, requested_bytes=demand.requested_bytes, costs=costs)


def _additive_costs(demand: Demand) -> dict[str, int]:
    profile = demand.profile
    weights, non_torch = profile.weights_bytes, profile.non_torch_bytes
    first, last = profile.before.allocated_bytes, profile.after.allocated_bytes
    if weights is None or non_torch is None or first is None or last is None:
        raise CapabilityError(
            "the additive rule needs the allocator_stats capability, which the device lacks; "
            "use the default rule with transient_bytes=N"
        )
    peak = last - first + demand.transient_bytes
    non_torch += profile.preloaded_bytes
    return {"weights": weights, "peak_increase": peak, "non_torch": non_torch}


def _after_warmup(demand: Demand) -> Terms:
    """The request is only a ceiling here, so it need not be free."""
    floor = rules.MARGIN_FLOOR_BYTES if demand.margin_bytes is None else demand.margin_bytes
    return Terms(
        rule="after_warmup",
        requested_bytes=demand.requested_bytes,
        costs={"consumed": demand.consumed_bytes, "transient": demand.headroom_bytes},
        margin_bytes=rules.warmup_margin(demand.transient_bytes, floor),
    )


def _fraction_of_remaining(demand: Demand) -> Terms:
    total, free = demand.profile.after.total_bytes, demand.free_bytes
    transient = demand.transient_bytes
    cache = rules.fraction_of_remaining(
        free_bytes=free, transient_bytes=transient, fraction=demand.utilization or 0
    )
    costs = {"in use": total - free, "transient": transient, "left free": free - transient - cache}
    return Terms(rule="fraction_of_remaining", requested_bytes=total, costs=costs)


def _own_rule(rule: Callable[[Profile, float], object], demand: Demand) -> Terms:
    total = demand.profile.after.total_bytes
    name = getattr(rule, "__name__", "")
    if not name.isidentifier() or name in get_args(RuleName):
        name = "own"
    result = rule(demand.profile, demand.utilization or 0)
    if not isinstance(result, Mapping):
        cache = checked_bytes(result, "the rule's result", least=-(1 << 63))
        consumed = demand.consumed_bytes
        result = {"consumed": consumed, "left out by the rule": total - consumed - cache}
    return Terms(rule=name, requested_bytes=total, costs=result)


def _check_request(requested_bytes: int, free_bytes: int, profile: Profile) -> None:
    """Refuse a request above what is free, naming the highest utilization that would work."""
    total_bytes, quota = profile.after.total_bytes, profile.limits.quota
    if requested_bytes <= free_bytes:
        return
    steps = min(free_bytes, total_bytes) * _UTILIZATION_STEPS // max(total_bytes, 1)
    if steps and rules.requested(total_bytes, steps / _UTILIZATION_STEPS) > free_bytes:
        steps -= 1  # The floating-point product can land just above a whole number.
    highest = steps / _UTILIZATION_STEPS
    fix = f"lower the utilization to {highest:g} or less, or " if steps else ""
    fix += f"raise {quota}" if quota else "stop other processes on the device"
    if requested_bytes > total_bytes:
        fix = f"lower the cap to {format_size(free_bytes)} or less"
    raise InsufficientMemoryError(
        f"{format_size(requested_bytes)} was requested, but only {format_size(free_bytes)} of "
        f"{format_size(total_bytes)} is free; {fix}",
        requested_bytes=requested_bytes,
        free_bytes=free_bytes,
        highest_utilization=highest or None,
    )
