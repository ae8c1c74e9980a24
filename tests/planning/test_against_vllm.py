"""The planner against answers that vLLM's own code gave."""

import re
import subprocess
import sys

import attrs
import pytest

from kvbudget import GiB, KVBudgetError
from kvbudget.models import read_model
from kvbudget.models._families import FAMILIES
from kvbudget.planning import plan
from kvbudget_vllm import engines
from tests.planning.models import CONFIGS, HERE, QWEN3_8B, RECENT_CONFIGS, json_lines

CASES = {engine.name: json_lines(HERE / "cases" / f"{engine.name}.jsonl") for engine in engines}
# Where vLLM's own check of the cache's size raises.
TOO_SMALL = re.compile("_check_enough_kv_cache_memory|_auto_fit_max_model_len")


def cases(refused):
    return [
        pytest.param(engine, case, id=f"{engine}-{case['config']}-{case['device']}")
        for engine, own in CASES.items()
        for case in own
        if ("refused" in case) == refused
    ]


@pytest.fixture
def planned(model):
    def plan_case(engine, case):
        return plan(
            model(case["config"], **case.get("changes", {})),
            case["device"],
            engine=engine,
            advice=False,
            environment=case.get("environment", {}),
            **case["settings"],
        )

    return plan_case


@pytest.mark.parametrize(("engine", "case"), cases(refused=False))
def test_what_vllm_starts(planned, engine, case):
    try:
        found = planned(engine, case)
    except KVBudgetError as error:
        # With no weights to load, vLLM does not notice a field that contradicts the layers.
        if any(f"{key!r}, but the config has" in str(error) for key in case.get("changes", ())):
            return
        raise
    cache = attrs.asdict(found.cache)
    assert {key: cache[key] for key in case["cache"]} == case["cache"]
    assert found.settings["max_model_len"] == case["max_model_len"]
    assert found.settings["attention_backend"].upper().split(", ") == case["backends"]
    parameters, weights = [stage.parameter_bytes for stage in found.stages], found.memory.weights
    if weights.basis == "exact":
        assert parameters == pytest.approx(case["parameter_bytes"], rel=0.001)
    elif not any("quantization" in key for key in (*case["settings"], *case.get("changes", ()))):
        below, above = weights.bytes - weights.low, weights.high - weights.bytes
        # vLLM's count has its expert kernel's padding, by which the plan's weights may be lower.
        for own, shown in zip(parameters, case["parameter_bytes"], strict=True):
            assert 0.999 * (own - below) <= shown <= 1.001 * (own + below + above)
        assert min(case["parameter_bytes"]) <= 1.001 * weights.high


@pytest.mark.parametrize(("engine", "case"), cases(refused=True))
def test_what_vllm_refuses(planned, engine, case):
    if TOO_SMALL.search(case["refused"]):
        found = planned(engine, case)
        assert found.cache.largest_model_len < found.settings["max_model_len"]
        assert not found.fits
    else:
        try:
            problem = planned(engine, case).problem
        except KVBudgetError:
            return
        assert "does not start" in str(problem)


@pytest.mark.parametrize("engine", CASES)
def test_every_family_has_cases(engine):
    """The recent families are left to the dry runs."""
    names = {case["config"] for case in CASES[engine] if "refused" not in case}
    checked = {id(FAMILIES.get(CONFIGS[name]["model_type"])) for name in names}
    checked |= {id(read_model(fields).family) for fields in RECENT_CONFIGS.values()}
    assert [name for name, family in FAMILIES.items() if id(family) not in checked] == []


@pytest.mark.vllm
@pytest.mark.parametrize("card", ["h100-80gb", "mi300x"])
def test_the_installed_vllm_still_gives_the_recorded_answers(card):
    tool = HERE.parents[1] / "tools" / "refresh_vllm_cases.py"
    words = "--check", "--card", card, "gemma4", "qwen3.5", "deepseek-v3"
    subprocess.run([sys.executable, tool, *words], check=True)


def test_reference_cases(shared, cli):
    """They were recorded with Triton's attention, and vLLM's own choice changes one of them."""
    cases = json_lines(shared / "data" / "vllm-plans.jsonl")
    others = []
    for case in cases:
        words = "plan", shared / "data" / "models" / case["model"], *case["args"], "--json"
        found = cli(*words).json
        if not case["cache"].items() <= found["cache"].items():
            others.append((found["engine"], found["cache"]["num_blocks"]))
            found = cli(*words, "--attention-backend", "TRITON_ATTN").json
        assert {key: found["cache"][key] for key in case["cache"]} == case["cache"], case
        serves = found["cache"]["largest_model_len"] >= found["settings"]["max_model_len"]
        assert serves == case["starts"], case
        if "parameter_bytes" in case:
            parameters = [stage["parameter_bytes"] for stage in found["stages"]]
            assert parameters == pytest.approx(case["parameter_bytes"], rel=0.001), case
    # Gemma 4 with an fp8 cache on an H100, as the whole engine starts it on a fake card.
    assert others == [("vllm-0.33", 124_207)]


def test_every_published_config_is_answered_or_refused_with_the_cause(shared, cli):
    for folder in sorted((shared / "data" / "models").iterdir()):
        result = cli("plan", folder, "--device", "b200", "-tp", 8 if "-" in folder.name else 1)
        if result.code == 2:
            assert result.err.count("\n") == 1
            causes = ("not modelled", "does not divide", "cuts its quantization groups")
            assert any(cause in result.err for cause in causes), folder.name
        else:
            assert "KV cache" in result.out


@pytest.mark.parametrize(
    ("engine", "card", "settings", "peak", "cache"),
    [
        ("vllm-0.33", "h100-80gb", {}, 2.102, 54.841),
        ("vllm-0.33", "h100-80gb", {"tensor_parallel_size": 2}, 2.102, 62.47),
        (
            "vllm-0.33",
            "h100-80gb",
            {"environment": {"VLLM_USE_FLASHINFER_SAMPLER": "0"}},
            0.943,
            55.907,
        ),
        ("vllm-0.36", "t4", {"tensor_parallel_size": 4, "max_model_len": 2000}, 1.402, None),
    ],
)
def test_the_profile_run_of_the_whole_engine(engine, card, settings, peak, cache):
    """The figures are from a fake card, on which libraries and collectives take nothing."""
    fixed = {"enforce_eager": True, "enable_extensible_kv_cache": False}
    memory = plan(QWEN3_8B, card, engine=engine, **fixed, **settings).memory
    assert memory.activations.bytes / GiB == pytest.approx(peak, abs=0.05)
    assert cache is None or -0.05 < cache - memory.kv_cache.bytes / GiB < 0.3
