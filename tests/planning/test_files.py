"""Which of a folder's files count, and what a stranger's config cannot do."""

import pytest

from kvbudget import InputError, UnsupportedError
from kvbudget.planning import plan
from tests.planning import repositories as repos
from tests.planning.models import LLAMA_8B


@pytest.mark.parametrize("name", repos.REPOSITORIES)
def test_only_the_models_own_checkpoint_counts(tmp_path, model, name):
    files, own = repos.REPOSITORIES[name]
    counted = plan(model(repos.CONFIG), "l4").stages[0].parameter_bytes
    found = plan(repos.write(tmp_path, files), "l4")
    assert found.stages[0].parameter_bytes == (repos.saved_bytes(own) if own else counted)


def test_flags_choose_the_transformers_format_over_mistrals(tmp_path):
    repos.write(tmp_path, repos.REPOSITORIES["consolidated"][0])
    found = plan(tmp_path, "l4", config_format="hf", load_format="safetensors")
    assert found.stages[0].parameter_bytes == repos.saved_bytes(repos.OWN)


def test_params_plan_as_the_same_config_does(tmp_path, model):
    params = {"dim": 4096, "n_layers": 32, "n_heads": 32, "n_kv_heads": 8, "head_dim": 128}
    params |= {"hidden_dim": 14336, "vocab_size": LLAMA_8B["vocab_size"]}
    params |= {"max_position_embeddings": 32768, "sliding_window": [None, 4096]}
    kinds = ["full_attention", "sliding_attention"] * 16
    same = model(
        LLAMA_8B,
        model_type="ministral",
        architectures=["MistralForCausalLM"],
        max_position_embeddings=32768,
        rope_scaling=None,
        sliding_window=4096,
        layer_types=kinds,
    )
    repos.write(tmp_path, {"params.json": repos.as_json(params)})
    ours, theirs = (plan(path, "l40s") for path in (tmp_path / "params.json", same))
    assert (ours.cache, ours.memory) == (theirs.cache, theirs.memory)


def test_params_with_audio_are_refused(tmp_path):
    params = repos.PARAMS | {"multimodal": {"whisper_model_args": {"encoder_args": {}}}}
    with pytest.raises(UnsupportedError, match="audio"):
        plan(repos.write(tmp_path, {"params.json": repos.as_json(params)}), "l4")


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    "pattern", [r"(.|..|\w)*(?<=x)(.|..)*y$", "((a{999}){999}){999}", "(" * 5000, "["]
)
def test_a_pattern_that_cannot_be_matched_is_refused(model, monkeypatch, pattern):
    monkeypatch.setattr("kvbudget.models._modules._MATCHING_SECONDS", 0.1)
    groups = {"g": {"targets": ["Linear"], "weights": {"num_bits": 4}}}
    config = {"quant_method": "compressed-tensors", "config_groups": groups}
    folder = model(LLAMA_8B, quantization_config=config | {"ignore": [f"re:{pattern}"]})
    with pytest.raises(InputError, match="in the quantization config is invalid"):
        plan(folder, "h200")
