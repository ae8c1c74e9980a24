"""A pasted command's line ends, and what the exit status means."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.planning.models import QWEN3_8B

FLAGS = ["--max-model-len", "8192", "--enforce-eager", "--device", "h200"]


@pytest.mark.parametrize(
    "words",
    [
        [f"{word}\r" for word in FLAGS],
        [*FLAGS[:2], " ", *FLAGS[2:]],
        [*FLAGS[:2], "\\", *FLAGS[2:], "\r"],
        ["\\\r\n", *FLAGS[:2], "\\\n  --enforce-eager", *FLAGS[3:]],
        [*FLAGS[:2], " --enforce-eager", "\N{NO-BREAK SPACE}--device", "h200\\"],
    ],
)
def test_line_ends_change_nothing(cli, words):
    assert cli("plan", "vllm", "serve", QWEN3_8B, *words) == cli("plan", QWEN3_8B, *FLAGS)


def test_our_flag_ends_a_list_of_the_engines_values(cli):
    assert cli("plan", "--served-model-name", "a", "b", "--device", "h200", QWEN3_8B).code == 0


def test_a_harmless_flag_without_its_value_is_named_alone(cli):
    assert cli("plan", QWEN3_8B, "--device", "h200", "--port").err.count("--") == 2


@pytest.mark.parametrize(
    "words", [["~no-such-user/x"], [QWEN3_8B, "--hf-overrides" + ".a" * 3000, 1]]
)
def test_odd_input_is_refused_by_its_cause(cli, words):
    result = cli("plan", *words, "--device", "h200")
    assert result.code == 2 and "this is a fault" not in result.err


def test_a_fault_of_ours_is_not_a_no(cli, monkeypatch):
    monkeypatch.setattr("kvbudget.launches.Server.plan", lambda *_, **__: 1 / 0)
    result = cli("plan", QWEN3_8B, "--device", "h200")
    assert result.code == 2 and "ZeroDivisionError" in result.err


def run(model, **options):
    command = [sys.executable, "-m", "kvbudget", "plan", model, "--device", "h200"]
    return subprocess.run(command, stderr=subprocess.PIPE, **options)


def test_a_name_that_the_terminal_cannot_show_is_escaped(tmp_path):
    model = shutil.copytree(QWEN3_8B, tmp_path / "\u6a21\u578b")
    result = run(model, stdout=subprocess.PIPE, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert result.returncode == 0 and b"\\u6a21" in result.stdout


def test_output_that_cannot_be_written_is_not_a_no():
    with open(os.devnull) as unwritable:  # noqa: PTH123
        results = [run(QWEN3_8B, stdout=unwritable), run(QWEN3_8B, preexec_fn=lambda: os.close(1))]
    assert [(each.returncode, each.stderr.count(b"\n")) for each in results] == [(2, 1)] * 2
