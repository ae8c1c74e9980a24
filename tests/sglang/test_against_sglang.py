"""Given the same two readings, the planner sizes every pool as SGLang's own code does."""

import json
from collections import Counter

import attrs
import pytest

from kvbudget import InputError
from kvbudget.planning import choose_engine
from kvbudget.planning.toolkit import flag
from tests.sglang.cases import CONFIGS, HERE, RELEASES, answers, as_answer, plan_case

KINDS = ("full", "latent", "sparse", "windowed", "recurrent", "compressed")
releases = pytest.mark.parametrize("release", RELEASES)


def own_flags(release):
    return json.loads((HERE / "cases" / f"{release}-flags.json").read_text())


@releases
@pytest.mark.parametrize("kind", KINDS)
def test_pools_and_defaults_equal_sglangs(release, kind, model):
    cases = [case for case in answers(release) if case["kind"] == kind and "tokens" in case]
    assert len(cases) >= 20
    for case in cases:
        ours = as_answer(plan_case(release, case, model))
        assert ours == {name: case[name] for name in ours}, case


@releases
def test_the_cases_cover_drafts_groups_stages_and_both_vendors(release):
    cases = [case for case in answers(release) if "tokens" in case]
    seen = Counter(word for case in cases for word in (*case["args"], case["backend"]))
    wanted = ("EAGLE", "EAGLE3", "DFLASH", "--attn-dp-size", "--pp-size", "aiter", "trtllm_mha")
    assert all(seen[word] >= 3 for word in wanted), {word: seen[word] for word in wanted}


@releases
def test_where_sglang_has_too_little_memory_the_plan_does_not_fit(release, model):
    cases = [case for case in answers(release) if case.get("refused") == "memory"]
    # SGLang checks this strategy only while it sizes, and the planner does so at once.
    cases = [case for case in cases if "extra_buffer_lazy" not in case["args"]]
    assert cases
    for case in cases:
        plan = plan_case(release, case, model)
        assert (plan.fits, plan.cache.kv_tokens) == (False, 0), case
        assert plan.settings["mem_fraction_static"] == case["fraction"], case


@releases
def test_settings_that_sglang_refuses_are_refused(release, model):
    cases = [case for case in answers(release) if case.get("refused") == "settings"]
    assert cases
    for case in cases:
        with pytest.raises(InputError):
            plan_case(release, case, model)


@releases
def test_sglangs_line_of_arguments_is_planned_as_the_flags_that_led_to_it(
    release, model, cli, tmp_path
):
    cases = [case for case in answers(release) if "logged" in case]
    assert cases
    for case in cases:
        folder = model(CONFIGS[case["config"]], **case.get("changes", {}))
        (log := tmp_path / "server.log").write_text(case["logged"].replace("MODEL", str(folder)))
        line = ["plan", "--device", case["device"], "--json"]
        found = cli(*line, "--from", log).json
        direct = cli(*line, folder, "--engine", release, *case["args"]).json
        assert (found["engine"], found["cache"]) == (release, direct["cache"]), case["args"]
        assert found["settings"] == pytest.approx(direct["settings"]), case["args"]


def test_every_flag_that_is_taken_is_sglangs_with_as_many_values():
    older = own_flags("sglang-0.5")
    theirs = older | own_flags("sglang-1.0")
    flags = choose_engine("sglang").flags
    ours = {*flags.harmless, *(flag(field.name) for field in attrs.fields(flags.settings))}
    # `sglang serve` reads --model-type itself, and earlier releases of 0.5 had the others.
    assert ours - theirs.keys() == {
        "--model-type",
        "--collect-tokens-histogram",
        "--cuda-graph-max-bs",
        "--disable-piecewise-cuda-graph",
        "--mamba-scheduler-strategy",
        "--nsa-decode-backend",
        "--nsa-prefill-backend",
        "--stream-output",
    }
    for name in flags.harmless.keys() & theirs.keys():
        # A switch that 1.0 has dropped takes an optional value there, only to be refused.
        assert flags.harmless[name].nargs in (theirs[name], older.get(name, theirs[name])), name
