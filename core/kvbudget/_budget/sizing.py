"""Applying a rule to a profile, within what the device can physically give."""

import warnings
from collections.abc import Mapping, Sequence

import attrs

from kvbudget._budget.record import Budget
from kvbudget._budget.terms import Demand, Rule, apply_rule, check_share
from kvbudget._errors import CapabilityError, InputError
from kvbudget._profile import Profile
from kvbudget._records import MemoryLimits
from kvbudget._units import MiB, checked_bytes, format_size

# A caching allocator takes a segment this large for a request of a few MiB.
_LEAST_SEGMENT_BYTES = 20 * MiB
# A lone process's context, or its libraries, take less than this outside the allocator.
_USUAL_OUTSIDE_BYTES = 768 * MiB


def kv_budget(
    profile: Profile | Sequence[Profile],
    utilization: float | None = None,
    *,
    cap_bytes: int | None = None,
    reserves: Mapping[str, int] | None = None,
    rule: Rule = "default",
    transient_bytes: int | None = None,
    free_bytes: int | Sequence[int] | None = None,
    margin_bytes: int | None = None,
) -> Budget:
    """Work out what is left for the KV cache.

    The instance's whole share is ``utilization`` of the device, or ``cap_bytes``; give one.
    ``reserves`` names what will be allocated later, such as graphs. ``transient_bytes`` stands in
    for the measured figure, as a device without a peak counter needs. ``free_bytes`` is a reading
    of free memory newer than the profile's last, and ``margin_bytes`` of it stays free.

    ``rule`` is a name, or a function of the profile and the utilization. It returns the cache's
    bytes before the reserves, or else names all that it takes from the device's total.

    For a list of profiles, sizes are given for each device. The cache is taken to be split evenly,
    so the result is the tightest device's budget times their number.

    Raises ``InsufficientMemoryError`` if the share was free neither at the baseline nor now. Each
    of the budget's ``notes`` is also a ``RuntimeWarning``.
    """
    profiles = profile if isinstance(profile, Sequence) else [profile]
    if not profiles or not all(isinstance(each, Profile) for each in profiles):
        raise InputError(f"a budget needs the result of kvbudget.profile, not {profile!r}")
    frees = free_bytes if isinstance(free_bytes, Sequence) else [free_bytes] * len(profiles)
    if len(frees) != len(profiles):
        raise InputError("free_bytes needs one figure for each profile")
    if reserves is not None and not isinstance(reserves, Mapping):
        raise InputError(f"reserves are named, as in {{'graphs': N}}, not {reserves!r}")
    check_share(rule, utilization, cap_bytes)
    if margin_bytes is not None:
        margin_bytes = checked_bytes(margin_bytes, "margin_bytes")
    budgets = []
    for each, free in zip(profiles, frees, strict=True):
        transient, notes = _transient_bytes(each, transient_bytes)
        demand = Demand(
            profile=each,
            utilization=utilization,
            cap_bytes=cap_bytes,
            free_bytes=_free_bytes(each, free),
            transient_bytes=transient,
            headroom_bytes=_headroom_bytes(each, transient),
            margin_bytes=margin_bytes,
        )
        budgets.append(_size(demand, rule, reserves or {}, [*each.notes, *notes]))
    budget = _split_evenly(budgets)
    for note in budget.notes:
        warnings.warn(f"kvbudget: {note}", RuntimeWarning, stacklevel=2)
    return budget


def _size(demand: Demand, rule: Rule, reserves: Mapping[str, int], notes: list[str]) -> Budget:
    profile, limits = demand.profile, demand.profile.limits
    terms = apply_rule(rule, demand)
    allocatable = None
    if limits.most_reserved_bytes is not None:
        held = (profile.after.reserved_bytes or 0) - profile.cached_bytes
        allocatable = max(0, limits.most_reserved_bytes - held)
    budget = Budget(
        rule=terms.rule,
        total_bytes=profile.after.total_bytes,
        requested_bytes=terms.requested_bytes,
        free_bytes=demand.free_bytes,
        transient_bytes=demand.transient_bytes,
        margin_bytes=max(terms.margin_bytes, limits.margin_bytes, demand.margin_bytes or 0),
        overhead_bytes=demand.headroom_bytes - demand.transient_bytes,
        allocatable_bytes=allocatable,
        costs=terms.costs,
        reserves=reserves,
        notes=[*notes, *_notes_on_neighbours(profile)],
    )
    rounding = _lost_to_rounding(budget.room_bytes, limits)
    return attrs.evolve(budget, overhead_bytes=budget.overhead_bytes + rounding)


def _transient_bytes(profile: Profile, given: int | None) -> tuple[int, list[str]]:
    if given is not None:
        return checked_bytes(given, "transient_bytes"), []
    if profile.transient_bytes is not None:
        return profile.transient_bytes, []
    if profile.peak_bound_bytes is None:
        raise CapabilityError(
            "transient memory was not measured, because the device lacks the allocator_stats "
            "capability; pass a batch's peak as kv_budget(..., transient_bytes=N), with the "
            "default rule"
        )
    bound = max(0, profile.peak_bound_bytes - (profile.after.allocated_bytes or 0))
    return bound, [
        "the device's peak cannot be reset and the batch stayed below an earlier one, so all "
        f"{format_size(bound)} of that is charged; pass the batch's own as transient_bytes"
    ]


def _free_bytes(profile: Profile, newer: int | None) -> int:
    after = profile.after
    if newer is not None:
        return checked_bytes(newer, "free_bytes") + profile.cached_bytes
    # Own usage also bounds it, should the device-wide counter not follow allocations.
    free = min(after.free_bytes, max(0, after.total_bytes - (after.process_bytes or 0)))
    return free + profile.cached_bytes


def _headroom_bytes(profile: Profile, transient_bytes: int) -> int:
    headroom, after = profile.headroom_bytes, profile.after
    if headroom is None:  # Saved in format 1, or put together from readings.
        headroom = (after.peak_reserved_bytes or 0) - (after.reserved_bytes or 0)
    # A stand-in for the measured transient memory replaces that part of the headroom.
    measured = transient_bytes if profile.transient_bytes is None else profile.transient_bytes
    return transient_bytes + max(0, headroom - measured)


def _lost_to_rounding(room_bytes: int, limits: MemoryLimits) -> int:
    """The part of the room that one allocation cannot ask for."""
    if limits.page_bytes > 1 and room_bytes < _LEAST_SEGMENT_BYTES:
        return max(0, room_bytes)
    return max(0, min(room_bytes, room_bytes % limits.page_bytes + limits.padding_bytes))


def _notes_on_neighbours(profile: Profile) -> list[str]:
    """Device-wide readings cannot show whose memory it was, only how much is at stake."""
    if profile.method == "process":
        return []
    notes = []
    unknown = "this process's own usage is unknown, so"
    if (grown := profile.non_torch_bytes or 0) > _USUAL_OUTSIDE_BYTES:
        notes.append(
            f"{unknown} the {format_size(grown)} charged outside the allocator may include "
            "other processes' growth; start instances under kvbudget.startup_lock"
        )
    held = profile.baseline.used_bytes - (profile.baseline.reserved_bytes or 0)
    if held > _USUAL_OUTSIDE_BYTES:
        notes.append(
            f"{unknown} the {format_size(held)} in use at the baseline is taken to be other "
            "processes'; if they freed some meanwhile, the budget may exceed this instance's "
            "share by as much, though not free memory"
        )
    return notes


def _split_evenly(budgets: list[Budget]) -> Budget:
    count = len(budgets)
    if count == 1:
        return budgets[0]
    tightest = min(budgets, key=lambda budget: budget.available_bytes)
    sizes = {name: size for name, size in attrs.asdict(tightest).items() if name.endswith("_bytes")}
    return attrs.evolve(
        tightest,
        **{name: size and size * count for name, size in sizes.items()},
        costs={name: size * count for name, size in tightest.costs.items()},
        reserves={name: size * count for name, size in tightest.reserves.items()},
        devices=count,
        notes=dict.fromkeys(note for budget in budgets for note in budget.notes),
    )
