"""The fake against every card recorded in readings/. These tests need no accelerator."""

import json

import pytest

from kvbudget import MiB
from tests.backends import recordings
from tests.backends.vendors import ON_CUDA_STANDIN, in_fresh_process, run_on
from tests.hardware import replay
from tests.hardware.record import READINGS, read_card


@pytest.fixture(params=sorted(path.name for path in READINGS.glob("*.json")))
def path(request):
    return READINGS / request.param


@pytest.fixture
def card(path):
    return json.loads(path.read_text())


def test_profiles_and_budgets_match_to_the_byte(card):
    assert replay.replayed_terms(card) == replay.recorded_terms(card)


def test_raw_allocations_never_cost_more_than_on_the_fake(card):
    """A driver may pack small allocations into one page."""
    for sizes, excess in replay.raw_overcharges(card):
        assert min(excess) >= 0
        assert max(excess) == 0 or min(sizes) <= MiB


def test_allocator_counters_agree_after_every_operation(path, card):
    runs = recordings.load(path.with_suffix(".operations.json.gz"))
    assert [found for run in runs if (found := replay.allocator_difference(card, run))] == []


@run_on(ON_CUDA_STANDIN)
def test_a_fresh_recording_replays(vendor):
    card = in_fresh_process(read_card, vendor.backend)
    assert replay.replayed_terms(card) == replay.recorded_terms(card)
    assert not any(any(excess) for _, excess in replay.raw_overcharges(card))
