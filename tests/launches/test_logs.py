"""Plans from start-up logs. The failed ones are written from vLLM 0.36's own messages."""

from pathlib import Path

import pytest

from kvbudget import GiB
from tests.planning.models import QWEN3_8B, json_lines

FAILED = Path(__file__).with_name("files") / "failed.log"
OPENING = FAILED.read_text().splitlines()[:3]
SIZED = [*OPENING, "Available KV cache memory: 25.0 GiB", "GPU KV cache size: 182,032 tokens"]
RAN_OUT = "torch.OutOfMemoryError: CUDA out of memory. GPU 0 has a total capacity of 44.42 GiB"


@pytest.fixture
def logged(cli, tmp_path):
    def plan(lines, *words):
        (tmp_path / "server.log").write_text("\n".join(lines))
        return cli("plan", "--from", tmp_path / "server.log", "--json", QWEN3_8B, *words)

    return plan


def test_advice_starts_from_the_logged_cache(logged):
    lines = FAILED.read_text().splitlines()
    result = logged(lines, "--device", "rtx-4090")
    assert result.code == 1 and "needs 5.62 GiB" in result.json["problem"]
    assert result.json["memory"]["kv_cache"]["bytes"] == 3.5 * GiB
    assert result.json["memory"]["weights"]["basis"] == "measured"
    # vLLM's own estimate, 25,472, forgets the block that is never handed out.
    assert result.json["advice"][0]["args"] == ["--max-model-len", "25456"]
    assert "secret" not in result.out + result.err
    for advice in result.json["advice"]:
        assert logged(lines, "--device", "rtx-4090", *advice["args"]).code == 0


def test_without_a_card_or_a_config_the_log_still_gives_the_cause(cli):
    result = cli("plan", "--from", FAILED)
    assert result.code == 1 and "needs 5.62 GiB" in result.out and "15.27 GiB" in result.out
    assert "--device" in result.err


@pytest.mark.parametrize(
    ("lines", "cause", "advised"),
    [
        ([*SIZED, RAN_OUT], "beside the cache", ["--gpu-memory-utilization", "0.85"]),
        ([*OPENING, RAN_OUT], "profile run", ["--max-num-batched-tokens", "1024"]),
        (
            [
                *OPENING[:2],
                "ValueError: Free memory on device cuda:0 (30.0/44.42 GiB) on startup is less "
                "than desired GPU memory utilization (0.9, 39.98 GiB).",
            ],
            "only 30.0 GiB was free",
            ["--gpu-memory-utilization", "0.67"],
        ),
    ],
)
def test_a_failure_is_explained_and_the_card_found_by_its_size(logged, lines, cause, advised):
    found = logged(lines).json
    assert (found["fits"], found["device"]) == (False, "L40S")
    assert cause in found["problem"] and found["advice"][0]["args"][:2] == advised


def test_the_last_start_of_a_log_counts(logged):
    assert logged([*SIZED, RAN_OUT, *SIZED], "--device", "l40s").code == 0


def test_running_out_while_serving_is_not_a_failed_start(logged):
    found = logged([*SIZED, "INFO: Application startup complete.", RAN_OUT]).json
    assert "while it served" in found["problem"]


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        (SIZED, ["--device", "rtx-4090"]),
        (FAILED.read_text().splitlines(), ["--device", "h200"]),
        ([*SIZED, RAN_OUT], ["--device", "h200"]),
        (SIZED, ["--device", "l40s", "--model", QWEN3_8B.with_name("qwen3-32b")]),
    ],
)
def test_a_log_does_not_speak_for_another_card_or_model(cli, tmp_path, lines, words):
    (tmp_path / "server.log").write_text("\n".join(lines))
    words = words if "--model" in words else [*words, QWEN3_8B]
    found = cli("plan", "--from", tmp_path / "server.log", *words, "--json").json
    afresh = cli("plan", *words, "--engine", found["engine"], "--gpu-memory-util", 0.9, "--json")
    assert "another model or card" in found["warnings"][-1]
    assert (found["fits"], found["memory"]) == (afresh.json["fits"], afresh.json["memory"])


def test_running_out_stands_until_a_change_frees_memory(logged):
    lines = [*SIZED, RAN_OUT]
    for words in ("--gpu-memory-utilization", 0.95), ("--max-num-seqs", 256):
        assert logged(lines, *words).code == 1
    lower = logged(lines, "--gpu-memory-utilization", 0.8).json
    assert lower["fits"] and lower["marginal"] and "ran out" in lower["warnings"][-1]


def test_a_remedy_that_shrinks_the_cache_too_far_shortens_the_context(logged):
    lines = [*OPENING, "Available KV cache memory: 6.0 GiB", RAN_OUT.replace("44.42", "23.52")]
    args = logged(lines).json["advice"][0]["args"]
    assert args[::2] == ["--gpu-memory-utilization", "--max-model-len"]
    assert logged(lines, *args).code == 0


def test_a_neighbour_is_named_and_charged(logged):
    others = " Process 7 has 35.00 GiB memory in use. Including all, this process has 9 GiB."
    found = logged([*OPENING[:2], RAN_OUT + others]).json
    assert "held 35.00 GiB" in found["problem"]
    assert found["memory"]["context"]["bytes"] == 35 * GiB
    assert found["memory"]["weights"]["basis"] == "exact"


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([*OPENING[:2], "EngineCore failed to start.", "GatedRepoError: 401"], "GatedRepoError"),
        ([*SIZED, "ERROR torch.AcceleratorError: an illegal memory access"], "AcceleratorError"),
        ([*SIZED, "Killed"], "SIGKILL"),
    ],
)
def test_another_kind_of_failure_is_no_verdict_on_memory(logged, lines, cause):
    result = logged(lines, "--device", "l40s")
    assert result.code == 2 and cause in result.err


def test_an_error_that_the_start_got_past_is_none(logged):
    lines = [*OPENING[:2], "ERROR ImportError: no optional kernels", *SIZED[2:]]
    assert logged(lines, "--device", "l40s").code == 0


def test_the_search_for_layouts_starts_from_the_logged_cache(logged):
    words = "--device", "rtx-4090", "--max-model-len", 26000
    lines = FAILED.read_text().splitlines()
    assert logged(lines, *words).code == 1
    assert logged(lines, *words, "--requests", 1).json["layouts"][0]["args"]


def test_public_logs_give_their_own_figures(shared, cli):
    rows = {
        row["id"]: row for row in json_lines(shared / "data" / "startup-logs-many-releases.jsonl")
    }
    planned = []
    for path in sorted((shared / "data" / "logs").iterdir()):
        row = rows[path.stem]
        card = ["--device", row["card"]] if row["card"] else []
        result = cli("plan", "--from", path, shared / "data" / row["model"], *card, "--json")
        assert result.code == 0, (path.name, result.err)
        if memory := result.json["memory"]:
            planned.append(path.stem)
            assert result.json["cache"]["kv_tokens"] == row["kv_tokens"]
            assert memory["weights"]["bytes"] / GiB == pytest.approx(row["weights_gib"], abs=0.02)
            assert memory["headroom"]["bytes"] > -GiB, path.name
    assert len(planned) >= 45
