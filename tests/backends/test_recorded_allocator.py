"""The fake against a recording of torch 2.14's CUDA allocator, whose build is too large for CI.

To record it again, over the stand-in:

    python -m tests.standins cuda -m tests.backends.recordings cuda FILE
"""

from pathlib import Path

import pytest

from tests.backends.recordings import fake_for, first_difference, load

RUNS = load(Path(__file__).with_name("torch-2.14.1-cuda.json.gz"))


@pytest.mark.parametrize("run", RUNS, ids=lambda run: run["scenario"])
def test_counters_agree_after_every_operation(run):
    assert first_difference(run, fake_for(run)) is None


@pytest.mark.parametrize("mistake", [{"tie_break": "address"}, {"allocator": "ascend"}], ids=str)
def test_the_recording_tells_other_rules_apart(mistake):
    assert any(first_difference(run, fake_for(run, **mistake)) for run in RUNS)
