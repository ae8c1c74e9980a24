"""The planner against whole start-ups of vLLM 0.36. tools/refresh_dry_runs.py records them."""

import statistics

import pytest

from kvbudget import GiB, MiB
from kvbudget.models import read_model
from kvbudget.models._families import FAMILIES
from tests.planning.deployments.deployment import read_answers
from tests.planning.deployments.generated import DEPLOYMENTS, OWN_CODE
from tests.planning.deployments.planned import planned

ANSWERS = read_answers()
STARTED = [each for each in DEPLOYMENTS if ANSWERS.get(each.digest, {}).get("fits")]
FAILED = [each for each in DEPLOYMENTS if each.digest in ANSWERS and each not in STARTED]
# One tensor may be given a larger block that was freed, by at most this much.
SPARE_BYTES = 20 * MiB


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    found = {}

    def plans_of(deployment):
        if deployment.digest not in found:
            folder, answer = tmp_path_factory.mktemp("deployment"), ANSWERS[deployment.digest]
            found[deployment.digest] = planned(deployment, folder, answer["overheads"])
        return found[deployment.digest]

    return plans_of


def test_every_deployment_has_an_answer():
    assert [each.name for each in DEPLOYMENTS if each.digest not in ANSWERS] == []
    assert len({each.digest for each in STARTED}) >= 150


def test_every_family_is_among_them():
    started = {read_model(each.fields).family for each in STARTED}
    assert [name for name, family in FAMILIES.items() if family not in started] == [*OWN_CODE]


@pytest.mark.parametrize("deployment", FAILED, ids=lambda each: each.name)
def test_what_failed_does_not_fit(plans, deployment):
    assert not plans(deployment)[0].fits


@pytest.mark.parametrize("deployment", STARTED, ids=lambda each: each.name)
def test_blocks_tokens_and_weights(plans, deployment):
    answer, (written, fixed) = ANSWERS[deployment.digest], plans(deployment)
    assert written.fits
    for name in "block_size", "block_bytes":
        assert getattr(written.cache, name) == answer["cache"][name]
    if answer["fixed"]:
        assert {name: getattr(fixed.cache, name) for name in answer["fixed"]} == answer["fixed"]
    else:
        assert not fixed.fits
    if written.memory.kv_cache.basis == "given":
        for name in "num_blocks", "kv_tokens":
            assert getattr(written.cache, name) == answer["cache"][name]
    weights = written.memory.weights
    error = 0.02 if "-sc " in deployment.flags else 0.001 if weights.basis == "exact" else 0.01
    assert weights.bytes == pytest.approx(answer["memory"]["weights"], rel=error, abs=SPARE_BYTES)


def test_a_free_cache_is_near_and_in_range(plans):
    pairs = [
        (plans(each)[0].memory.kv_cache, ANSWERS[each.digest]["memory"]["kv_cache"])
        for each in STARTED
    ]
    free = [(figure, found) for figure, found in pairs if figure.basis != "given"]
    errors = [abs(figure.bytes - found) / GiB for figure, found in free]
    inside = sum(figure.low <= found <= figure.high for figure, found in free)
    width = statistics.median(figure.high - figure.low for figure, _ in free) / GiB
    print(
        f"{len(STARTED)} started, {len(free)} with a free cache: median error "
        f"{statistics.median(errors):.2f} GiB, nine in ten within "
        f"{statistics.quantiles(errors, n=10)[-1]:.2f}, worst {max(errors):.2f}; "
        f"{inside} in ranges of a median {width:.2f} GiB"
    )
    assert statistics.median(errors) <= 0.2
    assert inside >= 0.9 * len(free)
