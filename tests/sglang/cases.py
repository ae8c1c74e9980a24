"""SGLang's own answers, and how to put the same question to the planner."""

import argparse
import json
from pathlib import Path

import attrs

from kvbudget import GiB
from kvbudget.cards import find_card
from kvbudget.planning import Request, choose_engine
from tests.planning.models import CONFIGS as PLANNING_CONFIGS
from tests.planning.models import json_lines

HERE = Path(__file__).parent
RELEASES = ("sglang-1.0", "sglang-0.5")
CONFIGS = dict(PLANNING_CONFIGS)
for path in (HERE.parent / "planning" / "recent-configs.json", HERE / "configs.json"):
    CONFIGS |= json.loads(path.read_text())


def answers(release):
    return json_lines(HERE / "cases" / f"{release}.jsonl")


def given_settings(engine, args):
    return engine.flags.parse(argparse.ArgumentParser(allow_abbrev=False), args).settings


def plan_with_readings(release, folder, device, args, before_gib, after_gib, environment=None):
    """Move the context and the weights until the planner's two readings are the given ones."""
    engine = choose_engine(release)
    settings, card = engine.flags.read(given_settings(engine, args)), find_card(device)
    request = Request(
        model=str(folder), card=card, measured=True, environment=environment or {}, advice=False
    )
    estimated = engine.plan(request, settings).memory
    before, after = round(before_gib * GiB), round(after_gib * GiB)
    context = card.context_bytes + card.total_bytes - before - estimated.context.bytes
    request = attrs.evolve(
        request,
        card=attrs.evolve(card, context_bytes=context),
        correction_bytes=before - after - estimated.weights.bytes,
    )
    return engine.plan(request, settings)


def plan_case(release, case, model):
    folder = model(CONFIGS[case["config"]], **case.get("changes", {}))
    args = list(case["args"])
    if "draft" in case:
        args += ["--speculative-draft-model-path", str(model(CONFIGS[case["draft"]]))]
    readings = case["before_gib"], case["after_gib"]
    return plan_with_readings(
        release, folder, case["device"], args, *readings, case.get("environment")
    )


def as_answer(plan):
    settings = plan.settings
    return {
        "fraction": settings["mem_fraction_static"],
        "page": plan.cache.block_size,
        "backend": settings["attention_backend"],
        "context": settings["max_model_len"],
        "tokens": plan.cache.kv_tokens,
        "window_tokens": settings["swa_tokens"],
        "slots": settings["max_mamba_cache_size"],
        "requests": settings["max_num_seqs"],
    }
