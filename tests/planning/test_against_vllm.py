"""The planner against answers that vLLM's own code gave."""

import subprocess
import sys

import attrs
import pytest

from kvbudget.models._families import FAMILIES
from kvbudget.planning import plan
from tests.planning.models import CONFIGS, HERE, json_lines

CASES = [
    pytest.param(path.stem, case, id=f"{path.stem}-{case['config']}-{case['device']}")
    for path in sorted((HERE / "cases").glob("*.jsonl"))
    for case in json_lines(path)
]


@pytest.mark.parametrize(("engine", "case"), CASES)
def test_own_case(model, engine, case):
    found = plan(
        model(case["config"]), case["device"], engine=engine, advice=False, **case["settings"]
    )
    cache = attrs.asdict(found.cache)
    assert {key: cache[key] for key in case["cache"]} == case["cache"]
    assert found.settings["max_model_len"] == case["max_model_len"]
    parameters = [stage.parameter_bytes for stage in found.stages]
    assert parameters == pytest.approx(case["parameter_bytes"], rel=0.001)


def test_every_family_has_cases_for_both_releases():
    for engine in ("vllm-0.33", "vllm-0.35"):
        names = {case["config"] for case in json_lines(HERE / "cases" / f"{engine}.jsonl")}
        checked = {id(FAMILIES[CONFIGS[name]["model_type"]]) for name in names}
        assert [name for name, family in FAMILIES.items() if id(family) not in checked] == []


@pytest.mark.vllm
def test_the_installed_vllm_still_gives_the_recorded_answers():
    tool = HERE.parents[1] / "tools" / "refresh_vllm_cases.py"
    subprocess.run([sys.executable, tool, "--check", "gemma3", "qwen3-next"], check=True)


def test_reference_cases(shared, cli):
    cases = json_lines(shared / "data" / "vllm-plans.jsonl")
    assert cases
    for case in cases:
        found = cli(
            "plan", shared / "data" / "models" / case["model"], *case["args"], "--json"
        ).json
        assert {key: found["cache"][key] for key in case["cache"]} == case["cache"], case
        serves = found["cache"]["largest_model_len"] >= found["settings"]["max_model_len"]
        assert serves == case["starts"], case
        if "parameter_bytes" in case:
            parameters = [stage["parameter_bytes"] for stage in found["stages"]]
            assert parameters == pytest.approx(case["parameter_bytes"], rel=0.001), case


def test_every_published_config_is_answered_or_refused_with_the_cause(shared, cli):
    for folder in sorted((shared / "data" / "models").iterdir()):
        result = cli("plan", folder, "--device", "b200", "-tp", 8 if "-" in folder.name else 1)
        if result.code == 2:
            assert result.err.count("\n") == 1
            causes = ("not modelled", "does not divide", "cuts its quantization groups")
            assert any(cause in result.err for cause in causes), folder.name
        else:
            assert "KV cache" in result.out
