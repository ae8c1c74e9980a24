import math

import pytest

import kvbudget
from kvbudget import GiB, InputError, MiB, kv_budget, rules
from kvbudget_fake import FakeDevice
from tests.core.instances import start

pytestmark = pytest.mark.usefixtures("quick_gc")


@pytest.fixture
def measured():
    return start(FakeDevice(total_bytes=80 * GiB), weights=16 * GiB, spike=2 * GiB, raw=GiB)


def test_every_term_is_on_the_result(measured):
    budget = kv_budget(measured, utilization=0.9, reserves={"graphs": 3 * GiB})
    assert budget.requested_bytes == 72 * GiB
    assert budget.costs == {"consumed": 17 * GiB, "transient": 2 * GiB}
    assert budget.reserves == {"graphs": 3 * GiB}
    assert budget.available_bytes == 50 * GiB
    assert str(budget).startswith("50.00 GiB for the KV cache = 72.00 GiB requested - 17.00 GiB")


def test_a_shortfall_stays_signed(measured):
    budget = kv_budget(measured, cap_bytes=18 * GiB)
    assert (budget.available_bytes, budget.blocks(MiB)) == (-GiB, 0)


def test_only_the_default_rule_charges_what_the_allocator_holds_unused():
    measured = start(FakeDevice(total_bytes=80 * GiB), weights=2 * MiB, spike=GiB)
    default, additive = (kv_budget(measured, 0.9, rule=rule) for rule in ("default", "additive"))
    assert additive.costs == {"weights": 2 * MiB, "peak_increase": GiB, "non_torch": 0}
    assert additive.available_bytes - default.available_bytes == 18 * MiB


def test_asking_for_more_than_is_free_gives_the_highest_utilization():
    device = FakeDevice(total_bytes=80 * GiB)
    device.neighbour().malloc(30 * GiB + 1)
    measured = start(device, weights=GiB)
    with pytest.raises(kvbudget.InsufficientMemoryError, match=r"0\.6249") as raised:
        kv_budget(measured, 0.9)
    assert kv_budget(measured, raised.value.highest_utilization).limited_by == "request"


@pytest.mark.parametrize("utilization", [0, 90, -1, math.nan, math.inf, True, "0.9"])
def test_a_bad_utilization_is_refused(measured, utilization):
    with pytest.raises(InputError, match=r"utilization must.*0\.9"):
        kv_budget(measured, utilization)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"utilization": 0.9, "cap_bytes": GiB},
        {"cap_bytes": -1},
        {"cap_bytes": 1.5},
        {"utilization": 0.9, "reserves": {"graphs": -1}},
        {"utilization": 0.9, "rule": "newest"},
        {"utilization": 0.9, "rule": lambda *_: 0.5},
        {"cap_bytes": GiB, "rule": "fraction_of_remaining"},
        {"utilization": 0.9, "margin_bytes": -1},
    ],
)
def test_other_bad_arguments_are_refused(measured, arguments):
    with pytest.raises(InputError):
        kv_budget(measured, **arguments)


@pytest.mark.parametrize(
    ("utilization", "consumed", "free", "expected"),
    [(1, 17, 62, 58.5), (0.5, 17, 62, 21), (1, 17, 52, 48.5), (0.5, 27, 52, 11)],
)
def test_sizing_after_warmup_gives_vllm_035s_figures(utilization, consumed, free, expected):
    """The figures came from running vLLM's own formula for an 80 GiB card."""
    available = rules.after_warmup(
        requested_bytes=rules.requested(80 * GiB, utilization),
        consumed_bytes=consumed * GiB,
        free_bytes=free * GiB,
        transient_bytes=2 * GiB,
    )
    assert available == expected * GiB


def test_a_fraction_of_what_is_left_keeps_a_shortfall_whole():
    def left(transient):
        return rules.fraction_of_remaining(free_bytes=10, transient_bytes=transient, fraction=0.5)

    assert (left(3), left(14)) == (3, -4)


def gaudi(measured, utilization):
    usable = int(measured.after.free_bytes * utilization)
    margin = measured.after.free_bytes - usable
    return {"in use": measured.after.used_bytes, "margin": margin, "graphs": usable // 4}


@pytest.mark.parametrize(
    ("rule", "name", "left_gib"),
    [
        ("after_warmup", "after_warmup", 21),
        ("fraction_of_remaining", "fraction_of_remaining", 30.5),
        (gaudi, "gaudi", 23.625),
        (lambda measured, utilization: int(10 * GiB * utilization), "own", 5),
    ],
)
def test_every_rule_yields_a_budget_whose_terms_add_up(measured, rule, name, left_gib):
    budget = kv_budget(measured, 0.5, rule=rule, reserves={"late": GiB})
    assert (budget.rule, budget.available_bytes) == (name, (left_gib - 1) * GiB)
    assert sum(budget.costs.values()) + GiB + budget.available_bytes == budget.requested_bytes
    assert kvbudget.Budget.from_json(budget.to_json()) == budget


def test_an_own_rule_is_held_to_the_physical_limit(measured):
    budget = kv_budget(measured, 1.0, rule=lambda measured, _: measured.after.free_bytes)
    assert (budget.available_bytes, budget.withheld_bytes) == (61 * GiB, 2 * GiB)


@pytest.mark.parametrize(("floor", "left_gib"), [(None, 59), (3 * GiB, 57.5)])
def test_after_warmup_takes_the_whole_card_although_a_context_is_on_it(floor, left_gib):
    measured = start(FakeDevice(80 * GiB, context_bytes=GiB // 2), weights=17 * GiB, spike=2 * GiB)
    budget = kv_budget(measured, 1.0, rule="after_warmup", margin_bytes=floor)
    assert budget.available_bytes == left_gib * GiB


def test_one_run_over_several_chips_is_sized_by_the_tightest():
    chips, runs = [FakeDevice(32 * GiB) for _ in range(3)], []
    baselines = [kvbudget.snapshot(chip) for chip in chips]
    for chip, weights_gib in zip(chips, (8, 4, 4), strict=True):
        chip.allocate(weights_gib * GiB)

    def batch():
        runs.append(chips[1].release(chips[1].allocate(6 * GiB)))

    profiles = kvbudget.profile(chips, batch, baseline=baselines)
    budget = kv_budget(profiles, 0.5, reserves={"graphs": GiB})
    assert (budget.available_bytes, budget.devices, len(runs)) == (3 * 5 * GiB, 3, 1)
    assert budget.costs == {"consumed": 12 * GiB, "transient": 18 * GiB}
    with pytest.raises(InputError, match="a baseline for each"):
        kvbudget.profile(chips, batch, baseline=baselines[0])
