"""Laws of the budget, and proof that they catch broken arithmetic."""

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from kvbudget import Budget, GiB, MiB, Profile, kv_budget, rules
from kvbudget_fake import FakeDevice
from tests.core.instances import start

pytestmark = pytest.mark.usefixtures("quick_gc")

sizes = st.integers(0, 4 * GiB)
# Whole segments, so that the allocator's rounding cannot make a larger cost the cheaper one.
segments = st.integers(5, 2000).map(lambda count: count * 2 * MiB)
costs = st.fixed_dictionaries({"weights": segments, "spike": segments, "raw": sizes})
utilizations = st.floats(0.01, 0.75)
rule_names = st.sampled_from(["default", "additive"])
law = settings(max_examples=40, phases=[Phase.generate], report_multiple_bugs=False)


def budget_of(cost, utilization, rule, *, reserve=0, neighbour=0, accounting=True):
    device = FakeDevice(total_bytes=80 * GiB, process_accounting=accounting)
    device.neighbour().malloc(neighbour)
    return kv_budget(start(device, **cost), utilization, rule=rule, reserves={"graphs": reserve})


@law
@given(costs, utilizations, rule_names, sizes)
def test_the_terms_add_up_to_the_request(cost, utilization, rule, reserve):
    budget = budget_of(cost, utilization, rule, reserve=reserve)
    assert budget.available_bytes + sum(cost.values()) + reserve == budget.requested_bytes
    assert sum(budget.costs.values()) == sum(cost.values())


@law
@given(st.integers(1, 1 << 40), st.floats(1e-6, 1))
def test_the_request_is_the_least_whole_number_that_covers_the_share(total, utilization):
    requested = rules.requested(total, utilization)
    assert requested - 1 < total * utilization <= requested


@law
@given(costs, utilizations, rule_names, st.integers(1, 64 * MiB))
def test_the_blocks_fit_and_one_more_would_not(cost, utilization, rule, block_bytes):
    budget = budget_of(cost, utilization, rule)
    blocks = budget.blocks(block_bytes)
    assert 0 <= blocks * block_bytes <= max(0, budget.available_bytes) < (blocks + 1) * block_bytes


@law
@given(costs, utilizations, utilizations, rule_names)
def test_more_utilization_never_gives_less(cost, one, other, rule):
    low, high = (budget_of(cost, each, rule).available_bytes for each in sorted([one, other]))
    assert low <= high


@law
@given(costs, utilizations, rule_names, segments)
def test_each_higher_cost_gives_less(cost, utilization, rule, extra):
    before = budget_of(cost, utilization, rule).available_bytes
    dearer = [budget_of(cost | {name: cost[name] + extra}, utilization, rule) for name in cost]
    dearer.append(budget_of(cost, utilization, rule, reserve=extra))
    assert all(budget.available_bytes < before for budget in dearer)


@law
@given(costs, utilizations, rule_names, st.integers(1, 20 * GiB), st.booleans())
def test_a_steady_neighbour_changes_nothing(cost, utilization, rule, neighbour, accounting):
    alone = budget_of(cost, utilization, rule, accounting=accounting)
    beside = budget_of(cost, utilization, rule, accounting=accounting, neighbour=neighbour)
    assert (beside.available_bytes, beside.costs) == (alone.available_bytes, alone.costs)


def _ignoring(rule, term):
    return lambda **terms: rule(**terms | {term: 0})


def _clamped(rule):
    return lambda **terms: max(0, rule(**terms))


MUTANTS = {
    "transient memory forgotten": (
        (rules, "default", _ignoring(rules.default, "transient_bytes")),
        test_each_higher_cost_gives_less,
    ),
    "reserves forgotten": (
        (rules, "additive", _ignoring(rules.additive, "reserve_bytes")),
        test_the_terms_add_up_to_the_request,
    ),
    "shortfall clamped": (
        (rules, "default", _clamped(rules.default)),
        test_the_terms_add_up_to_the_request,
    ),
    "request rounded down": (
        (rules, "requested", lambda total, utilization: int(total * utilization)),
        test_the_request_is_the_least_whole_number_that_covers_the_share,
    ),
    "utilization read as the share to leave": (
        (rules, "requested", lambda total, utilization: int(total * (1 - utilization))),
        test_more_utilization_never_gives_less,
    ),
    "blocks rounded up": (
        (Budget, "blocks", lambda budget, size: max(0, -(-budget.available_bytes // size))),
        test_the_blocks_fit_and_one_more_would_not,
    ),
    "whole device charged": (
        (Profile, "consumed_bytes", property(lambda measured: measured.after.used_bytes)),
        test_a_steady_neighbour_changes_nothing,
    ),
}


@pytest.mark.parametrize("mutant", MUTANTS)
def test_the_laws_catch_broken_arithmetic(mutant, monkeypatch):
    breakage, broken_law = MUTANTS[mutant]
    monkeypatch.setattr(*breakage)
    with pytest.raises(AssertionError):
        broken_law()
