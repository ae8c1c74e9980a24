"""Laws of the budget, and proof that they catch broken code."""

import inspect

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import kvbudget
from kvbudget import Budget, GiB, MiB, Profile, kv_budget, rules
from kvbudget._budget import sizing
from kvbudget._measuring import headroom, window
from kvbudget_fake import FakeDevice
from tests.core.instances import spike, start
from tests.core.unlike_cuda import CountersOnly

pytestmark = [pytest.mark.usefixtures("quick_gc"), pytest.mark.filterwarnings("ignore:kvbudget")]

TOTAL = 80 * GiB
sizes = st.integers(0, 4 * GiB)
# Whole segments, so that the allocator's rounding cannot make a larger cost the cheaper one.
segments = st.integers(5, 2000).map(lambda count: count * 2 * MiB)
costs = st.fixed_dictionaries({"weights": segments, "spike": segments, "raw": segments})
utilizations = st.floats(0.01, 1) | st.sampled_from([0.9, 0.99, 1.0])
share_rules = st.sampled_from(["default", "additive", "after_warmup"])
all_rules = share_rules | st.just("fraction_of_remaining")
LAWS = {}


def law(*strategies, examples=40):
    def register(check):
        LAWS[check.__name__] = check, strategies, examples
        return settings(max_examples=examples)(given(*strategies)(check))

    return register


def budget_of(cost, utilization, rule, *, reserve=0, neighbour=0, late=0, accounting=True):
    """`neighbour` is held by another process throughout, and `late` from the profile run on."""
    device = FakeDevice(total_bytes=TOTAL, process_accounting=accounting)
    other = device.neighbour()
    other.malloc(neighbour)
    measured = start(device, **cost, during=lambda: other.malloc(late))
    return kv_budget(measured, utilization, rule=rule, reserves={"graphs": reserve})


@law(costs, utilizations, share_rules, segments)
def test_the_terms_add_up_to_the_request(cost, utilization, rule, reserve):
    budget = budget_of(cost, utilization, rule, reserve=reserve)
    left = budget.requested_bytes - sum(cost.values()) - reserve
    assert budget.available_bytes + budget.withheld_bytes == left
    assert sum(budget.costs.values()) == sum(cost.values())
    assert budget.withheld_bytes == 0 or rule == "after_warmup"


@law(st.integers(1, 1 << 40), st.floats(1e-6, 1))
def test_the_request_is_the_least_whole_number_that_covers_the_share(total, utilization):
    requested = rules.requested(total, utilization)
    assert requested - 1 < total * utilization <= requested


@law(costs, utilizations, all_rules, st.integers(1, 64 * MiB))
def test_the_blocks_fit_and_one_more_would_not(cost, utilization, rule, block_bytes):
    budget = budget_of(cost, utilization, rule)
    blocks = budget.blocks(block_bytes)
    assert 0 <= blocks * block_bytes <= max(0, budget.available_bytes) < (blocks + 1) * block_bytes


@law(costs, utilizations, utilizations, all_rules)
def test_more_utilization_never_gives_less(cost, one, other, rule):
    low, high = (budget_of(cost, each, rule).available_bytes for each in sorted([one, other]))
    assert low <= high


@law(costs, utilizations, all_rules, segments)
def test_each_higher_cost_gives_less(cost, utilization, rule, extra):
    before = budget_of(cost, utilization, rule).available_bytes
    higher = [budget_of(cost | {name: cost[name] + extra}, utilization, rule) for name in cost]
    higher.append(budget_of(cost, utilization, rule, reserve=extra))
    assert all(budget.available_bytes < before for budget in higher)


@law(costs, st.floats(0.01, 0.7), share_rules, st.integers(1, 20 * GiB), st.booleans())
def test_a_steady_neighbour_changes_nothing(cost, utilization, rule, neighbour, accounting):
    alone = budget_of(cost, utilization, rule, accounting=accounting)
    beside = budget_of(cost, utilization, rule, accounting=accounting, neighbour=neighbour)
    assert (beside.available_bytes, beside.costs) == (alone.available_bytes, alone.costs)


@law(costs, utilizations, all_rules, sizes, st.integers(0, 60 * GiB))
def test_a_neighbour_takes_only_what_would_not_be_free(cost, utilization, rule, reserve, late):
    alone = budget_of(cost, utilization, rule, reserve=reserve).available_bytes
    beside = budget_of(cost, utilization, rule, reserve=reserve, late=late).available_bytes
    room = TOTAL - sum(cost.values()) - reserve - late
    assert beside <= min(alone, room)
    if rule in ("default", "additive"):
        assert beside >= min(alone, room - 20 * MiB)


@law(costs, utilizations, st.integers(0, 30 * GiB).map(lambda late: late // MiB * 2 * MiB))
def test_after_warmup_is_its_formula_and_keeps_its_margin(cost, utilization, late):
    budget = budget_of(cost, utilization, "after_warmup", late=late)
    consumed = cost["weights"] + cost["raw"]
    formula = rules.after_warmup(
        requested_bytes=rules.requested(TOTAL, utilization),
        consumed_bytes=consumed,
        free_bytes=TOTAL - consumed - late,
        transient_bytes=cost["spike"],
    )
    assert formula - 20 * MiB <= budget.available_bytes <= formula
    spare = TOTAL - late - sum(cost.values()) - formula
    assert spare >= max(GiB, cost["spike"] * 3 // 4)


@law(st.lists(costs, min_size=1, max_size=4), utilizations, all_rules)
def test_an_even_split_fits_every_chip_and_fills_one(chips, utilization, rule):
    profiles = [start(FakeDevice(TOTAL), **cost) for cost in chips]
    each = [kv_budget(measured, utilization, rule=rule).available_bytes for measured in profiles]
    assert kv_budget(profiles, utilization, rule=rule).available_bytes == min(each) * len(chips)


any_size = st.integers(1, MiB) | st.integers(MiB, 24 * MiB) | st.integers(24 * MiB, GiB)
steps = st.one_of(
    st.tuples(st.sampled_from(["allocate", "allocate", "malloc", "keep"]), any_size),
    st.tuples(st.sampled_from(["give back", "give back", "neighbour"]), any_size),
    st.tuples(st.sampled_from(["spike", "keep", "malloc"]), segments.map(lambda size: size // 4)),
    st.tuples(st.sampled_from(["empty_cache", "reset_peaks"]), st.just(0)),
)
cards = st.fixed_dictionaries(
    {
        "allocator": st.sampled_from(["cuda", "ascend"]),
        "expandable_segments": st.booleans(),
        "process_accounting": st.booleans(),
    }
)


class Batch:
    """Plays steps. It allocates what it keeps, and its neighbour grows, in the first run only."""

    def __init__(self, device, steps, *, raw_is_seen):
        self.device, self.steps, self.raw_is_seen = device, steps, raw_is_seen
        self.neighbour, self.first = device.neighbour(), True

    def __call__(self):
        device, live = self.device, []
        for action, size in self.steps:
            if action == "allocate":
                live.append((device.release, device.allocate(size)))
            elif action == "spike":
                spike(device, size)
            elif action == "malloc" and self.raw_is_seen:
                live.append((device.free, device.malloc(size)))
            elif action == "give back" and live:
                give_back, handle = live.pop(size % len(live))
                give_back(handle)
            elif action == "keep" and self.first:
                device.allocate(size)
            elif action == "neighbour" and self.first:
                self.neighbour.malloc(size)
            elif not size:
                getattr(device, action)()
        for give_back, handle in live:
            give_back(handle)
        self.first = False


@law(
    cards,
    st.booleans(),
    st.lists(any_size, max_size=4),
    st.lists(steps, min_size=3, max_size=16),
    st.integers(0, 8 * GiB),
    st.sampled_from([0.8, 0.95, 1.0, 1.0]),
    all_rules,
    examples=300,
)
def test_the_batch_runs_again_beside_its_cache(
    card, observed, weights, steps, late, utilization, rule
):
    device = (FakeDevice if observed else CountersOnly)(32 * GiB, **card)
    batch = Batch(device, steps, raw_is_seen=observed)
    baseline = kvbudget.snapshot(device)
    for size in weights:
        device.allocate(size)
    batch.neighbour.malloc(late)
    budget = kv_budget(kvbudget.profile(device, batch, baseline=baseline), utilization, rule=rule)
    if budget.available_bytes > 0:
        device.allocate(budget.available_bytes)
        batch()


def _ignoring(rule, term):
    return lambda **terms: rule(**terms | {term: 0})


def _clamped(rule):
    return lambda **terms: max(0, rule(**terms))


def _mutated(owner, name, old, new):
    """The function with one piece of its source replaced."""
    function = getattr(owner, name)
    source = inspect.getsource(function)
    assert old in source
    namespace = dict(function.__globals__)
    exec(source.replace(old, new), namespace)
    return namespace[name]


RERUN = test_the_batch_runs_again_beside_its_cache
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
    "no physical limit": (
        (Budget, "room_bytes", 1 << 50),
        test_a_neighbour_takes_only_what_would_not_be_free,
    ),
    "no margin after warm-up": (
        (rules, "warmup_margin", lambda transient, floor: 0),
        test_after_warmup_is_its_formula_and_keeps_its_margin,
    ),
    "the roomiest chip sets the split": (
        (sizing, "_split_evenly", _mutated(sizing, "_split_evenly", "min(", "max(")),
        test_an_even_split_fits_every_chip_and_fills_one,
    ),
    "no physical limit for the batch": ((Budget, "room_bytes", 1 << 50), RERUN),
    "fragmentation forgotten": ((window, "headroom_bytes", lambda *_: 0), RERUN),
    "the cache's rounding forgotten": ((sizing, "_lost_to_rounding", lambda *_: 0), RERUN),
    "workspaces forgotten": (
        (window, "headroom_bytes", _mutated(headroom, "headroom_bytes", " + outside", "")),
        RERUN,
    ),
    "pinned segments forgotten": (
        (window, "headroom_bytes", _mutated(headroom, "headroom_bytes", ", reopened,", ",")),
        RERUN,
    ),
}


@pytest.mark.parametrize("mutant", MUTANTS)
def test_the_laws_catch_broken_code(mutant, monkeypatch):
    breakage, broken_law = MUTANTS[mutant]
    check, strategies, examples = LAWS[broken_law.__name__]
    # The search ends at the first failure, so the further examples rarely cost anything.
    unshrunk = settings(
        max_examples=20 * examples, phases=[Phase.generate], report_multiple_bugs=False
    )
    monkeypatch.setattr(*breakage)
    with pytest.raises((AssertionError, kvbudget.DeviceOutOfMemoryError)):
        unshrunk(given(*strategies)(check))()
