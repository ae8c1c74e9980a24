"""Published serve commands and reports, from the reference data."""

import json
from collections import Counter

import pytest
from huggingface_hub import constants

from kvbudget import GiB
from tests.planning.deployments.features import DFLASH
from tests.planning.models import json_lines

CARDS = {
    "A800 80GB": "a100-80gb",
    "Ascend": "ascend-910b-64gb",
    "H100": "h100-80gb",
    "H100 80GB": "h100-80gb",
    "H20": "139.8GiB",
    "MI300X": "mi300x",
}


@pytest.fixture
def answer(cli, shared, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)

    def run(line, device, *flags):
        words = line["args"]
        if line.get("config_file"):
            (tmp_path / words[words.index("--config") + 1]).write_text(line["config_file"])
        with monkeypatch.context() as patch:
            for name, value in line["env"].items():
                patch.setenv(name, value)
            folder = shared / "data" / line["model"]
            return cli("plan", folder, "--device", device, "--json", *words, *flags)

    return run


def test_nine_in_ten_commands_get_an_answer_as_written(answer, shared):
    statuses = Counter()
    for line in json_lines(shared / "data" / "commands.jsonl"):
        if line["engine"].startswith("vllm") and line["model"]:
            result = answer(line, line["device"] or "h200")
            assert "Traceback" not in result.err
            if line.get("draft_config_missing"):
                assert result.code == 2 and "the draft in" in result.err
            else:
                statuses[result.code] += 1
    assert statuses[2] <= 0.1 * statuses.total()
    assert statuses[0] >= 0.85 * statuses.total()


@pytest.fixture
def report(shared):
    def find(ending):
        lines = json_lines(shared / "data" / "reports.jsonl")
        [line] = (x for x in lines if x["url"].endswith(ending) and x["engine"] != "sglang")
        return line

    return find


@pytest.mark.parametrize("ending", ["pull/551", "issues/21348", "pull/12", "pull/38479"])
def test_a_report_gets_its_verdict(answer, report, ending):
    line = report(ending)
    assert answer(line, CARDS[line["device"]]).json["fits"] == line["expect"]["starts"]


def test_the_reported_figures(answer, report):
    def planned(ending):
        line = report(ending)
        return answer(line, CARDS[line["device"]]).json, line["expect"]

    found, reported = planned("pull/38479")
    assert found["cache"]["kv_tokens"] == pytest.approx(reported["kv_tokens"], rel=0.02)
    found, reported = planned("issues/2976")
    assert found["memory"]["weights"]["bytes"] / GiB == pytest.approx(reported["weights_gib"], 0.01)


def test_the_reported_dflash_server_starts(answer, report, model):
    """The draft has the published shape of the one that the report names."""
    shape = {"num_hidden_layers": 8, "hidden_size": 2048, "num_key_value_heads": 4}
    draft = model(DFLASH, vocab_size=248320, **shape)
    line = report("issues/46462")
    named = json.dumps({"model": str(draft)})
    assert answer(line, CARDS[line["device"]], "--speculative-config", named).json["fits"]


def test_a_request_of_the_reported_deepseek_v4_needs_the_reported_cache(answer, report):
    """That release failed by a padding and a workspace that the modelled ones no longer have."""
    line = report("issues/53961")
    cache = answer(line, CARDS[line["device"]], "--engine", "vllm-0.33").json["cache"]
    assert round(cache["blocks_per_request"] * cache["block_bytes"] / GiB, 2) == 23.32
