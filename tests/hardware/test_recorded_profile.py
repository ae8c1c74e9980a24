"""What `kvbudget profile` read on an H100 80GB, for Qwen3-8B with dummy weights."""

from pathlib import Path

import attrs
import pytest

import kvbudget
from kvbudget import MiB

MEASURED = kvbudget.Profile.load(Path(__file__).with_name("h100-qwen3-8b-profile.json"))


def test_the_catalogues_card_starts_like_the_real_one():
    """The catalogue's figures come from logs that print hundredths of a GiB."""
    fake, real = kvbudget.snapshot(kvbudget.open_device("fake:h100-80gb")), MEASURED.baseline
    assert fake.total_bytes == pytest.approx(real.total_bytes, abs=16 * MiB)
    assert fake.used_bytes == pytest.approx(real.used_bytes, abs=8 * MiB)


def test_a_container_that_hides_own_usage_gets_the_same_budget():
    readings = {name: getattr(MEASURED, name) for name in ("baseline", "before", "after")}
    hidden = kvbudget.Profile(
        **{name: attrs.evolve(reading, process_bytes=None) for name, reading in readings.items()}
    )
    assert (MEASURED.method, hidden.method) == ("process", "device")
    assert kvbudget.kv_budget(hidden, 0.92) == kvbudget.kv_budget(MEASURED, 0.92)
