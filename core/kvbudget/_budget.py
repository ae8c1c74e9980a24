"""From a profile to a budget. Nothing here touches a device."""

from collections.abc import Mapping
from typing import Literal

import attrs

from kvbudget import _storage, rules
from kvbudget._errors import CapabilityError, InputError, InsufficientMemoryError
from kvbudget._profile import Profile
from kvbudget._records import size_field
from kvbudget._units import checked_bytes, format_size

Rule = Literal["default", "additive"]
_Terms = tuple[tuple[str, int], ...]

_COST_NAMES = {
    "default": ("consumed", "transient"),
    "additive": ("weights", "peak_increase", "non_torch"),
}
_UTILIZATION_STEPS = 10_000


def _costs(terms: Mapping[str, int]) -> _Terms:
    # A cost is negative when the instance freed what it had held at the baseline.
    return tuple(
        (name, checked_bytes(value, name, least=-(1 << 63))) for name, value in dict(terms).items()
    )


def _reserves(terms: Mapping[str, int]) -> _Terms:
    return tuple(
        (str(name), checked_bytes(value, f"the reserve {name!r}"))
        for name, value in dict(terms).items()
    )


def _cost_names(rule: str) -> tuple[str, ...]:
    if rule not in _COST_NAMES:
        raise InputError(f"unknown rule {rule!r}; choose 'default' or 'additive'")
    return _COST_NAMES[rule]


@attrs.frozen(kw_only=True)
class Budget:
    """The memory left for the KV cache, with every term that led to it.

    ``requested_bytes`` equals the costs, the reserves, ``withheld_bytes`` and ``available_bytes``
    together. ``free_bytes`` was physically free when the budget was computed, and a batch takes
    ``transient_bytes`` of that, and ``margin_bytes`` of it must stay free. ``rule`` names the
    formula that chose the costs; an engine with its own gives any other name.
    """

    rule: str
    total_bytes: int = size_field()
    requested_bytes: int = size_field()
    free_bytes: int = size_field()
    transient_bytes: int = size_field()
    margin_bytes: int = size_field(default=0)
    _costs: _Terms = attrs.field(converter=_costs)
    _reserves: _Terms = attrs.field(factory=dict, converter=_reserves)

    def __attrs_post_init__(self) -> None:
        if (names := _COST_NAMES.get(self.rule)) and set(self.costs) != set(names):
            raise InputError(f"the {self.rule} rule's costs are {', '.join(names)}")

    @property
    def costs(self) -> dict[str, int]:
        """What the rule charges, by name."""
        return dict(self._costs)

    @property
    def reserves(self) -> dict[str, int]:
        """What the caller set aside, by name."""
        return dict(self._reserves)

    @property
    def available_bytes(self) -> int:
        """What the KV cache may take. A shortfall is negative."""
        room = self.free_bytes - self.margin_bytes - self.transient_bytes
        return min(self._share_bytes, room - sum(self.reserves.values()))

    @property
    def withheld_bytes(self) -> int:
        """The part of this instance's share that is not physically free; usually zero."""
        return self._share_bytes - self.available_bytes

    @property
    def limited_by(self) -> Literal["request", "free_memory"]:
        return "free_memory" if self.withheld_bytes else "request"

    @property
    def _share_bytes(self) -> int:
        if self.rule not in _COST_NAMES:
            return self.requested_bytes - sum(size for _, size in (*self._costs, *self._reserves))
        apply = rules.default if self.rule == "default" else rules.additive
        return apply(
            requested_bytes=self.requested_bytes,
            reserve_bytes=sum(self.reserves.values()),
            **{f"{name}_bytes": cost for name, cost in self._costs},
        )

    def blocks(self, block_bytes: int) -> int:
        """Count the whole blocks that fit. There are none in a shortfall."""
        return max(0, self.available_bytes // checked_bytes(block_bytes, "block_bytes", least=1))

    def __str__(self) -> str:
        terms = [*self._costs, *self._reserves]
        if self.withheld_bytes:
            terms.append(("not physically free", self.withheld_bytes))
        charges = "".join(f" - {format_size(size)} {name}" for name, size in terms)
        return (
            f"{format_size(self.available_bytes)} for the KV cache = "
            f"{format_size(self.requested_bytes)} requested{charges}"
        )

    def to_json(self) -> str:
        names = [field.name.lstrip("_") for field in attrs.fields(Budget)]
        return _storage.to_json("budget", {name: getattr(self, name) for name in names})

    @classmethod
    def from_json(cls, text: str | bytes) -> "Budget":
        return _storage.from_json("budget", text, cls)

    def save(self, path: _storage.StrPath) -> None:
        _storage.save(path, self.to_json())

    @classmethod
    def load(cls, path: _storage.StrPath) -> "Budget":
        return _storage.load(path, cls.from_json)


def kv_budget(
    profile: Profile,
    utilization: float | None = None,
    *,
    cap_bytes: int | None = None,
    reserves: Mapping[str, int] | None = None,
    rule: Rule = "default",
    transient_bytes: int | None = None,
    free_bytes: int | None = None,
) -> Budget:
    """Work out what is left for the KV cache.

    The instance's whole share is ``utilization`` of the device, or ``cap_bytes``; give one.
    ``reserves`` names what will be allocated later, such as graphs. ``transient_bytes`` stands in
    for the measured figure, as a device without a peak counter needs. ``free_bytes`` is a reading
    of free memory newer than the profile's last.

    Raises ``InsufficientMemoryError`` if the share was free neither at the baseline nor now.
    """
    if not isinstance(profile, Profile):
        raise InputError(f"a budget needs the result of kvbudget.profile, not {profile!r}")
    if reserves is not None and not isinstance(reserves, Mapping):
        raise InputError(f"reserves are named, as in {{'graphs': N}}, not {reserves!r}")
    total = profile.after.total_bytes
    requested = _requested_bytes(total, utilization, cap_bytes)
    if free_bytes is None:
        free_bytes = profile.after.free_bytes
    if transient_bytes is None:
        transient_bytes = profile.transient_bytes
    if transient_bytes is None:
        raise CapabilityError(
            "transient memory was not measured, because the device lacks the allocator_stats "
            "capability; pass a batch's peak as kv_budget(..., transient_bytes=N), with the "
            "default rule"
        )
    budget = Budget(
        rule=rule,
        total_bytes=total,
        requested_bytes=requested,
        free_bytes=free_bytes,
        transient_bytes=transient_bytes,
        costs=_charged(profile, rule, transient_bytes),
        reserves=reserves or {},
    )
    room = max(profile.baseline.free_bytes, free_bytes + profile.consumed_bytes)
    check_request(requested, free_bytes=room, total_bytes=total)
    return budget


def _requested_bytes(total_bytes: int, utilization: float | None, cap_bytes: int | None) -> int:
    if utilization is not None and cap_bytes is None:
        return rules.requested(total_bytes, utilization)
    if cap_bytes is not None and utilization is None:
        return checked_bytes(cap_bytes, "cap_bytes", least=1)
    raise InputError("give either utilization, such as 0.9, or cap_bytes, but not both")


def _charged(profile: Profile, rule: Rule, transient_bytes: int) -> dict[str, int]:
    _cost_names(rule)
    if rule == "default":
        return {"consumed": profile.consumed_bytes, "transient": transient_bytes}
    weights, peak, non_torch = (
        profile.weights_bytes,
        profile.peak_increase_bytes,
        profile.non_torch_bytes,
    )
    if weights is None or peak is None or non_torch is None or profile.transient_bytes is None:
        raise CapabilityError(
            "the additive rule needs the allocator_stats capability, which the device lacks; "
            "use the default rule with transient_bytes=N"
        )
    peak += transient_bytes - profile.transient_bytes
    return {"weights": weights, "peak_increase": peak, "non_torch": non_torch}


def check_request(requested_bytes: int, *, free_bytes: int, total_bytes: int) -> None:
    """Refuse a request above what is free, naming the highest utilization that would work."""
    if requested_bytes <= free_bytes:
        return
    steps = min(free_bytes, total_bytes) * _UTILIZATION_STEPS // max(total_bytes, 1)
    if steps and rules.requested(total_bytes, steps / _UTILIZATION_STEPS) > free_bytes:
        steps -= 1  # The floating-point product can land just above a whole number.
    highest = steps / _UTILIZATION_STEPS
    fix = f"lower the utilization to {highest:g} or less, or " if steps else ""
    fix += "stop other processes on the device"
    if requested_bytes > total_bytes:
        fix = f"lower the cap to {format_size(free_bytes)} or less"
    raise InsufficientMemoryError(
        f"{format_size(requested_bytes)} was requested, but only {format_size(free_bytes)} of "
        f"{format_size(total_bytes)} is free; {fix}",
        requested_bytes=requested_bytes,
        free_bytes=free_bytes,
        highest_utilization=highest or None,
    )
