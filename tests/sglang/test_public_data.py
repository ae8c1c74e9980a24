"""Real logs and public commands, where the reference data is present."""

import statistics

import pytest

from kvbudget.planning import choose_engine, plan
from tests.planning.models import json_lines
from tests.sglang.cases import CONFIGS, given_settings

# Each of these is explained in docs/verification.md.
ABOVE_FIVE_PERCENT = {
    "gptoss-120b-mi355x-tp8",
    "llama4-maverick-fp8-mi300x-tp8",
    "qwen3-8b-l4-eagle3",
}


def token_error(log, shared, model, **changes):
    engine = choose_engine("sglang-0.5")
    settings = given_settings(engine, log["args"]) | changes
    if "speculative_draft_model_path" in settings:
        draft = model(CONFIGS["eagle3-draft"], max_position_embeddings=40960)
        settings["speculative_draft_model_path"] = str(draft)
    environment = {}
    if log["mem_fraction_static"] and "mem_fraction_static" not in settings:
        # An older release chose it, and it is logged after any scaling.
        settings["mem_fraction_static"] = log["mem_fraction_static"]
        environment["SGLANG_AITER_HONOR_EXPLICIT_MEM_FRACTION"] = "1"
    # One log names no card. Only the GB300 has as much free as it shows.
    folder, card = shared / "data" / log["model"], log["card"] or "gb300"
    found = plan(folder, card, engine=engine, environment=environment, **settings)
    return found.cache.kv_tokens / log["kv_tokens"] - 1


@pytest.fixture(scope="module")
def logs(shared):
    return {log["id"]: log for log in json_lines(shared / "data" / "sglang-logs.jsonl")}


def test_logged_tokens_follow_from_the_config_and_the_card(logs, shared, model):
    errors = {name: token_error(log, shared, model) for name, log in logs.items()}
    print(*(f"{name} {error:+.2%}" for name, error in errors.items()), sep="\n")
    assert statistics.median(map(abs, errors.values())) <= 0.02
    assert {name for name, error in errors.items() if abs(error) > 0.05} <= ABOVE_FIVE_PERCENT


@pytest.mark.parametrize("name", ["gptoss-120b-mi355x-tp8", "llama4-maverick-fp8-mi300x-tp8"])
def test_the_logs_of_0_5_5_are_matched_without_the_window_pool(logs, shared, model, name):
    assert abs(token_error(logs[name], shared, model, disable_hybrid_swa_memory=True)) < 0.02


def test_most_public_commands_get_an_answer_and_none_a_fault(cli, shared):
    commands = json_lines(shared / "data" / "commands.jsonl")
    commands = [each for each in commands if each["engine"] == "sglang"]
    answered = 0
    for command in commands:
        args = list(command["args"])
        if "--speculative-draft-model-path" in args:  # Its config is not here, nor to be fetched.
            args[args.index("--speculative-draft-model-path") + 1] = "/absent"
        variables = [f"{name}={value}" for name, value in command["env"].items()]
        server = ["sglang", "serve", "--model-path", shared / "data" / command["model"], *args]
        result = cli("plan", "--device", command["device"] or "h200", *variables, *server)
        assert "this is a fault" not in result.err, command
        answered += result.code in (0, 1)
    print(f"{answered} of {len(commands)}")
    assert answered >= 0.85 * len(commands)
