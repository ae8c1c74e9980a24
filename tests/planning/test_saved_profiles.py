"""A saved profile plans its own model, and no other."""

import json
import shlex

import pytest

import kvbudget
from kvbudget import GiB, InputError, Profile
from kvbudget.planning import config_fingerprint, plan
from kvbudget_fake import FakeDevice
from tests.planning.models import HERE, QWEN3_8B

CONFIG = json.loads((QWEN3_8B / "config.json").read_text())
FORMAT_1 = HERE / "profile-format-1.json"  # Saved by kvbudget 0.1.0.


def measured(weights=15.3 * GiB, **labels):
    device = FakeDevice(80 * GiB)
    baseline = kvbudget.snapshot(device)
    device.allocate(int(weights))
    return kvbudget.profile(device, lambda: None, baseline=baseline, labels=labels)


def test_a_file_of_format_1_still_plans_its_model():
    saved = Profile.load(FORMAT_1)
    assert json.loads(FORMAT_1.read_text())["format_version"] == 1
    assert plan(QWEN3_8B, "h100-80gb", profile=saved).memory.weights.basis == "measured"


@pytest.mark.parametrize("changes", [{"head_dim": 256}, {"head_dim": 32}])
def test_a_file_of_format_1_is_refused_for_other_weights(model, changes):
    with pytest.raises(InputError, match="other weights"):
        plan(model(CONFIG | changes), "h100-80gb", profile=Profile.load(FORMAT_1))


@pytest.mark.parametrize("changes", [{"head_dim": 120}, {"tie_word_embeddings": True}])
def test_a_label_tells_apart_models_of_nearly_the_same_size(model, changes):
    saved = measured(model=config_fingerprint(CONFIG))
    assert plan(QWEN3_8B, "h200", profile=saved).fits
    with pytest.raises(InputError, match="another model"):
        plan(model(CONFIG | changes), "h200", profile=saved)


def test_quantization_that_only_a_file_beside_the_config_names_is_noticed(model):
    folder = model(CONFIG)
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    with pytest.raises(InputError, match="other weights"):
        plan(folder, "h200", profile=measured(model=config_fingerprint(CONFIG)))


def test_a_profile_without_labels_is_held_to_the_size_of_the_weights():
    assert "no labels" in plan(QWEN3_8B, "h200", profile=measured()).warnings[0]
    with pytest.raises(InputError, match="other weights"):
        plan(QWEN3_8B, "h200", profile=measured(GiB))


def test_a_profile_must_have_the_slots_of_adapters_that_the_plan_has():
    lora = {"enable_lora": True, "max_lora_rank": 64, "max_loras": 2}
    with pytest.raises(InputError, match="same flags"):
        plan(QWEN3_8B, "h200", profile=measured(), **lora)
    whole = plan(QWEN3_8B, "h200", **lora).memory.weights.bytes
    assert plan(QWEN3_8B, "h200", profile=measured(whole), **lora).memory.weights.low >= whole


def test_our_flag_is_not_taken_for_the_start_of_the_engines(cli):
    result = cli("plan", QWEN3_8B, "--device", "h100-80gb", "--profile", FORMAT_1)
    assert result.code == 0 and "ignored" not in result.err


def test_a_suggestion_from_a_label_is_one_word_for_a_shell():
    with pytest.raises(InputError) as caught:
        plan(QWEN3_8B, "h200", profile=measured(dtype="$(echo hi); x"))
    suggestion = str(caught.value).partition("plan with ")[2].rpartition(", or")[0]
    assert shlex.split(suggestion) == ["--dtype", "$(echo hi); x"]
