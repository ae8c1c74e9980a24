"""Commands, files and logs choose the engine themselves."""

import subprocess
import sys

import pytest

from kvbudget import GiB
from tests.planning.models import QWEN3_8B
from tests.sglang.cases import CONFIGS
from tests.sglang.test_plans import DEEPSEEK_V3

LOADED = """\
[10:00:02] Load weight begin. avail mem=21.69 GB
[10:00:05] Load weight end. elapsed=3.68 s, type=Qwen3ForCausalLM, avail mem=6.41 GB, mem usage=15.28 GB.
"""  # noqa: E501
POOLED = """\
[10:00:06] KV Cache is allocated. dtype: torch.bfloat16, #tokens: 22939, K size: 1.58 GB
[10:00:06] Memory pool end. avail mem=2.90 GB
"""
STARTED = "[10:00:50] max_total_num_tokens=22939, chunked_prefill_size=4096, context_len=40960\n"
STOPPED = "[10:00:09] Scheduler hit an exception: Traceback (most recent call last):\n"


@pytest.fixture
def from_log(cli, tmp_path):
    def run(text, *flags, device="l4", old_form=False, **fields):
        fields = {"model_path": str(QWEN3_8B), "api_key": "hunter2", "tp_size": 1} | fields
        fields.setdefault("mem_fraction_static", 0.85)
        listed = ", ".join(f"{name}={value!r}" for name, value in fields.items())
        shown = f"ServerArgs({listed}, lora_paths=[], forward=<object>)" if old_form else fields
        (log := tmp_path / "server.log").write_text(f"[10:00:00] server_args={shown}\n{text}")
        result = cli("plan", "--from", log, *["--device", device] * bool(device), *flags, "--json")
        assert "hunter2" not in result.out + result.err
        return result

    return run


@pytest.mark.parametrize(
    ("command", "engine"),
    [
        ("sglang serve MODEL", "sglang-1.0"),
        ("sglang serve --model-path MODEL --device cuda --trust-remote", "sglang-1.0"),
        ("SGLANG_USE_AITER=1 python3 -m sglang.launch_server --model MODEL", "sglang-1.0"),
        (
            "docker run --gpus all lmsysorg/sglang:v0.5.8-cu130 python3 -m sglang.launch_server"
            " --model-path=MODEL --device=cuda",
            "sglang-0.5",
        ),
    ],
)
def test_a_pasted_command_chooses_the_engine(cli, command, engine):
    words = command.replace("MODEL", str(QWEN3_8B)).split()
    found = cli("plan", "--json", *words, "--tp", "2", "--mem-frac", "0.7", "--device", "h200").json
    assert (found["engine"], found["cards"], found["device"]) == (engine, 2, "H200")
    assert found["settings"]["mem_fraction_static"] == 0.7


def test_a_file_with_both_engines_plans_each_with_its_own(cli, tmp_path):
    (tmp_path / "sglang.yaml").write_text("context-length: 4096\ndisable-radix-cache: true\n")
    (script := tmp_path / "serve.sh").write_text(
        f"CUDA_VISIBLE_DEVICES=0 vllm serve {QWEN3_8B} &\n"
        f"CUDA_VISIBLE_DEVICES=1 sglang serve --model-path {QWEN3_8B} --config sglang.yaml\n"
    )
    first, second = cli("plan", "--from", script, "--device", "h200", "--json").json["plans"]
    assert (first["engine"][:4], second["engine"]) == ("vllm", "sglang-1.0")
    assert second["settings"]["max_model_len"] == 4096


def test_a_draft_is_found_through_a_containers_mounts(cli, model):
    draft = model(CONFIGS["eagle3-draft"])
    mounts = ["-v", f"{QWEN3_8B}:/target", "-v", f"{draft}:/draft"]
    server = "sglang serve /target --speculative-algo EAGLE3 --speculative-draft-model /draft"
    line = ["docker", "run", *mounts, "lmsysorg/sglang:latest", *server.split()]
    assert cli("plan", "--device", "h200", "--json", *line).json["settings"]["max_num_seqs"] == 48


def test_a_server_must_be_granted_its_cards_unless_it_spans_nodes(cli):
    line = ["plan", "--device", "h200", "CUDA_VISIBLE_DEVICES=0,1", "sglang", "serve", QWEN3_8B]
    assert cli(*line, "--tp", "4").code == 1
    assert cli(*line, "--tp", "4", "--nnodes", "2").code == 0


def test_an_image_of_a_release_that_is_not_modelled_is_refused(cli):
    image = ["docker", "run", "lmsysorg/sglang:v0.4.6", "sglang", "serve", QWEN3_8B]
    result = cli("plan", "--device", "h200", *image)
    assert result.code == 2
    assert "sglang-0.5" in result.err


def test_other_programs_in_its_image_are_no_servers(cli, tmp_path):
    (compose := tmp_path / "compose.yaml").write_text(
        "services:\n"
        "  fetch: {image: 'lmsysorg/sglang:v1.0.1', command: hf download Qwen/Qwen3-8B}\n"
        f"  serve: {{image: 'lmsysorg/sglang:v1.0.1', command: sglang serve {QWEN3_8B}}}\n"
    )
    assert cli("plan", "--from", compose, "--device", "h200", "--json").json["fits"]


def test_there_is_no_dry_run(cli):
    result = cli("dry-run", "--device", "h200", "sglang", "serve", QWEN3_8B)
    assert result.code == 2
    assert "SGLang has no dry run" in result.err


def test_another_engines_command_loads_none_of_this_ones_planning():
    program = (
        "import sys; from kvbudget.cli._main import main; "
        f"main(['plan', '--device', 'h200', 'vllm', 'serve', {str(QWEN3_8B)!r}]); "
        "print(*sorted(name for name in sys.modules if 'sglang.' in name))"
    )
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout
    assert output.splitlines()[-1] == "kvbudget_sglang._engine kvbudget_sglang._releases"


@pytest.mark.parametrize(
    ("fields", "engine"),
    [({}, "sglang-1.0"), ({"old_form": True}, "sglang-0.5")],
)
def test_a_log_gives_the_readings_and_the_tokens(from_log, fields, engine):
    found = from_log(LOADED + POOLED + STARTED, **fields).json
    assert (found["fits"], found["engine"], found["cache"]["kv_tokens"]) == (True, engine, 22_939)
    assert found["memory"]["weights"]["basis"] == "measured"
    assert found["memory"]["kv_cache"]["bytes"] / GiB == pytest.approx(3.16, abs=0.01)
    assert found["warnings"] == []


def test_changed_flags_are_planned_from_the_logged_readings(from_log):
    found = from_log(LOADED + POOLED + STARTED, "--mem-fraction-static", "0.9").json
    assert found["cache"]["kv_tokens"] == int((6.41 - 21.69 * 0.1) * GiB / 147_456)


def test_a_log_undoes_what_sglang_did_to_the_settings_and_takes_the_tightest_rank(from_log, model):
    text = "".join(
        f"[10:00:02 DP{rank} TP{rank}] Load weight begin. avail mem={before} GB\n"
        f"[10:00:09 DP{rank} TP{rank}] Load weight end. avail mem={after} GB, mem usage=90.54 GB.\n"
        for rank, (before, after) in enumerate([(188.5, 97.96), (188.06, 97.52)])
    )
    fields = {"tp_size": 8, "dp_size": 8, "enable_dp_attention": True, "attention_backend": "aiter"}
    fields |= {"mem_fraction_static": 0.68, "chunked_prefill_size": 16384}
    found = from_log(text, device="mi300x", model_path=str(model(DEEPSEEK_V3)), **fields).json
    assert found["settings"]["mem_fraction_static"] == pytest.approx(0.68)
    assert found["settings"]["max_num_batched_tokens"] == 16384
    assert found["cache"]["kv_tokens"] == pytest.approx(570_339, rel=0.001)  # As was logged.


def test_a_drafts_second_pair_of_readings_counts(from_log, model):
    draft = model(CONFIGS["eagle3-draft"], max_position_embeddings=40960)
    text = LOADED + LOADED.replace("=6.41", "=4.50").replace("21.69", "6.41")
    fields = {"speculative_algorithm": "EAGLE3", "speculative_draft_model_path": str(draft)}
    found = from_log(text, old_form=True, **fields).json
    assert found["cache"]["kv_tokens"] == pytest.approx(8827, rel=0.001)  # As was logged.


def test_a_start_without_room_for_a_pool_gets_advice(from_log):
    error = "ValueError: Loaded weights leave no GPU memory for the KV cache under ...\n"
    result = from_log(LOADED + STOPPED + error, mem_fraction_static=0.677)
    assert result.code == 1
    assert result.json["advice"][0]["args"][0] == "--mem-fraction-static"


def test_running_out_in_graph_capture_is_relieved_by_a_lower_fraction(from_log):
    text = LOADED + POOLED + STOPPED + "torch.AcceleratorError: CUDA error: out of memory\n"
    result = from_log(text)
    assert result.code == 1
    assert ["--mem-fraction-static", "0.8"] in [each["args"] for each in result.json["advice"]]
    assert from_log(text, "--mem-fraction-static", "0.78").code == 0
    assert from_log(text, "--mem-fraction-static", "0.88").code == 1


def test_a_failure_that_is_not_of_memory_is_named(from_log):
    result = from_log(LOADED + STOPPED + "KeyError: 'model.layers.0.weight'\n")
    assert result.code == 2
    assert "KeyError" in result.err


@pytest.mark.parametrize("options", [{"device": None}, {"enable_lora": True}])
def test_a_log_that_cannot_be_planned_still_gives_its_figures(from_log, options):
    found = from_log(LOADED + POOLED + STARTED, **options).json
    assert found["memory"] is None
    assert "The cache holds 22,939 tokens." in found["notes"]


def test_a_log_of_another_size_of_card_is_not_taken_in_silence(from_log):
    assert "smaller card" in from_log(LOADED + POOLED + STARTED, device="h200").err
    assert "another model or card" in from_log(LOADED + POOLED + STARTED, device="t4").err


def test_a_log_of_another_release_says_where_the_rules_differ(from_log):
    result = from_log(LOADED + POOLED + STARTED.replace("22939", "12000"))
    assert result.json["cache"]["kv_tokens"] == 12_000
    assert "would give 22,9" in result.err
