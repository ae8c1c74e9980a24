"""Weights, against published checkpoint sizes and against safetensors files."""

import json

import attrs
import numpy as np
import pytest
from safetensors.numpy import save_file

from kvbudget import GiB, InputError
from kvbudget.planning import plan
from tests.planning.models import CONFIGS, FP8, GPT_OSS_120B, LLAMA_8B, QWEN3_8B

QWEN3 = json.loads((QWEN3_8B / "config.json").read_text())
# Llama-3.1-8B has 8,030,261,248 parameters, of which these are in its layers' linear maps.
LINEAR = 6_979_321_856
OTHER_BYTES = 2 * (8_030_261_248 - LINEAR)


def weights(folder, **settings):
    return plan(folder, "h200", advice=False, **settings).memory.weights


def parameter_bytes(folder, **settings):
    return plan(folder, "h200", advice=False, **settings).stages[0].parameter_bytes


def packed(weights_scheme, **others):
    group = {"targets": ["Linear"], "weights": weights_scheme}
    return {"quant_method": "compressed-tensors", "config_groups": {"g": group}, **others}


@pytest.mark.parametrize(
    ("config", "logged_gib"),
    [
        (QWEN3, 15.27),
        (QWEN3 | {"quantization_config": FP8}, 8.9),
        (QWEN3 | {"quantization_config": {"quant_method": "awq", "group_size": 128}}, 5.71),
    ],
    ids=["bf16", "fp8", "awq"],
)
def test_weights_match_what_vllm_logged(model, config, logged_gib):
    assert weights(model(config)).bytes / GiB == pytest.approx(logged_gib, rel=0.015)


@pytest.mark.parametrize(
    ("card", "kernel", "gib"),
    [("h200", "auto", 61.43), ("h200", "marlin", 65.97), ("a100-80gb", "auto", 65.97)],
)
def test_gpt_oss_is_padded_for_its_kernel(model, card, kernel, gib):
    """The first figure is a dry run's, and the other is from a log of Marlin's."""
    found = plan(model(GPT_OSS_120B), card, moe_backend=kernel, advice=False)
    assert found.memory.weights.bytes / GiB == pytest.approx(gib, rel=0.004)


@pytest.mark.parametrize(
    ("quantization", "bits"),
    [
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, 8),
        ({"quant_method": "gptq", "bits": 4, "group_size": 32}, 4.625),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, 4.5),
        (packed({"num_bits": 8, "type": "int"}), 8),
        (packed({"num_bits": 4, "type": "int", "group_size": 128}), 4.125),
        (packed({"num_bits": 4, "type": "float", "group_size": 32}), 4.25),
    ],
)
def test_formats_take_their_bits_a_weight(model, quantization, bits):
    found = weights(model(LLAMA_8B, quantization_config=quantization))
    assert (found.bytes - OTHER_BYTES) * 8 / LINEAR == pytest.approx(bits, abs=0.01)


@pytest.mark.parametrize(
    "ignored",
    [
        ["re:.*self_attn.*"],
        ["model.layers.*.self_attn"],
        ["q_proj", "k_proj", "v_proj", "o_proj", "gate"],
        [f"model.language_model.layers.{layer}.self_attn*" for layer in range(32)],
    ],
)
def test_ignored_modules_keep_their_dtype(model, ignored):
    def size(ignore):
        scheme = packed({"num_bits": 8, "type": "int"}, ignore=ignore)
        return weights(model(LLAMA_8B, quantization_config=scheme)).bytes

    attention = 32 * 4096 * (2 * 4096 + 2 * 1024)
    assert size(ignored) - size([]) == pytest.approx(attention, rel=0.002)


def test_a_modelopt_file_selects_the_weights_and_an_fp8_cache(model):
    folder = model(LLAMA_8B)
    plain = plan(folder, "h200")
    described = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(described))
    quantized = plan(folder, "h200")
    assert quantized.memory.weights.bytes == pytest.approx(LINEAR + OTHER_BYTES, rel=0.001)
    assert "no 'quant_method'" in quantized.warnings[0]
    described["producer"] = {"name": "modelopt"}
    (folder / "hf_quant_config.json").write_text(json.dumps(described))
    assert plan(folder, "h200") == attrs.evolve(quantized, warnings=())
    assert quantized.cache.block_bytes * 2 == plain.cache.block_bytes
    assert (
        plan(folder, "h200", kv_cache_dtype="bfloat16").cache.block_bytes == plain.cache.block_bytes
    )


def test_an_ascend_description_gives_each_modules_format(model):
    folder = model(LLAMA_8B)
    described = {f"model.layers.{n}.mlp.down_proj.weight": "W8A8_DYNAMIC" for n in range(32)}
    described |= {"model.layers.0.mlp.up_proj.weight": "FLOAT", "version": "1.0.0"}
    (folder / "quant_model_description.json").write_text(json.dumps(described))
    described = plan(folder, "ascend-910b-64gb", quantization="ascend").memory.weights
    saving = weights(model(LLAMA_8B)).bytes - described.bytes
    assert saving == pytest.approx(32 * 4096 * 14336, rel=0.001)


def test_a_vision_tower_counts_unless_left_out(model):
    vision = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16}
    vision |= {"deepstack_visual_indexes": [8, 16, 24], "num_position_embeddings": 2304}
    folder = model({"model_type": "qwen3_vl", "text_config": QWEN3, "vision_config": vision})
    # Qwen3-VL-8B has 8,767,123,696 parameters.
    assert weights(folder).bytes == pytest.approx(2 * 8_767_123_696, rel=0.001)
    assert weights(folder, language_model_only=True) == weights(QWEN3_8B)


@pytest.mark.parametrize(
    ("wrapper", "text", "mode", "shared"),
    [
        ("qwen3_vl", "qwen3", "weights", True),
        ("qwen3_vl", "qwen3", "data", False),
        ("gemma3", "gemma3", "data", True),
        ("gemma4", "gemma4", "weights", False),
    ],
)
def test_a_tower_is_split_only_where_vllm_splits_it(model, wrapper, text, mode, shared):
    folder = model({"model_type": wrapper, "text_config": CONFIGS[text]})

    def tower(ranks):
        flags = {"tensor_parallel_size": ranks, "mm_encoder_tp_mode": mode}
        return parameter_bytes(folder, **flags) - parameter_bytes(
            folder, language_model_only=True, **flags
        )

    assert tower(2) == tower(1) // (2 if shared else 1) > 0


AWQ = {"quant_method": "awq", "group_size": 128}
INT4 = packed({"num_bits": 4, "type": "int", "group_size": 128})


@pytest.mark.parametrize("quantization", [AWQ, INT4, FP8])
def test_ranks_that_cut_a_quantization_group_are_refused_and_never_advised(model, quantization):
    folder = model(LLAMA_8B, intermediate_size=11008, quantization_config=quantization)
    assert plan(folder, "h200", tensor_parallel_size=2).fits
    with pytest.raises(InputError, match=r"2752 inputs of mlp\.down_proj"):
        plan(folder, "h200", tensor_parallel_size=4)
    advised = [" ".join(each.args) for each in plan(folder, "8GiB").advice]
    assert any("--pipeline-parallel-size" in args for args in advised)
    assert not any("--tensor-parallel-size 4" in args for args in advised)


@pytest.mark.parametrize(("quantization", "most_ranks"), [(AWQ, 8), (FP8, 8), (INT4, 2)])
def test_experts_take_finer_groups_in_some_formats(model, quantization, most_ranks):
    folder = model("qwen3-moe", moe_intermediate_size=768, quantization_config=quantization)
    assert plan(folder, "h200", tensor_parallel_size=most_ranks).fits
    with pytest.raises(InputError, match="--enable-expert-parallel"):
        plan(folder, "h200", tensor_parallel_size=2 * most_ranks)
    assert plan(folder, "h200", tensor_parallel_size=16, enable_expert_parallel=True).fits


@pytest.fixture
def checkpoint(model):
    """Two layers that the config calls 16-bit: one saved in float32, and one in 8 bits."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    folder = model(
        CONFIGS["llama"] | sizes, num_hidden_layers=2, num_key_value_heads=4, vocab_size=256
    )
    shards = {
        "a.safetensors": {
            "model.embed_tokens.weight": np.zeros((256, 64), np.float32),
            "model.layers.0.mlp.weight": np.zeros((640, 64), np.float32),
            "model.layers.0.self_attn.rotary_emb.inv_freq": np.zeros(9999, np.float32),
        },
        "b.safetensors": {
            "model.layers.1.mlp.weight": np.zeros((640, 64), np.int8),
            "model.layers.2.draft.weight": np.zeros((9999, 64), np.float16),
            "lm_head.weight": np.zeros((256, 64), np.float16),
        },
    }
    for name, tensors in shards.items():
        save_file(tensors, folder / name)
    save_file(shards["a.safetensors"], folder / "consolidated.safetensors")
    index = {"weight_map": {key: name for name, tensors in shards.items() for key in tensors}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def test_headers_give_the_sizes_and_the_config_the_shares(checkpoint):
    table, layer = 256 * 64 * 2, 640 * 64
    assert parameter_bytes(checkpoint) == 2 * table + 3 * layer
    halves = plan(checkpoint, "h200", tensor_parallel_size=2, pipeline_parallel_size=2).stages
    expected = [(table + 2 * layer) / 2, (table + layer) / 2]
    assert [stage.parameter_bytes for stage in halves] == pytest.approx(expected, rel=0.01)


def test_a_consolidated_copy_is_not_counted_without_an_index_either(checkpoint):
    indexed = weights(checkpoint)
    (checkpoint / "model.safetensors.index.json").unlink()
    assert weights(checkpoint) == indexed


def test_a_missing_shard_is_noticed_by_the_others_names(checkpoint):
    (checkpoint / "model.safetensors.index.json").unlink()
    for number, name in enumerate("ab", 1):
        shard = checkpoint / f"{name}.safetensors"
        shard.rename(checkpoint / f"model-0000{number}-of-00003.safetensors")
    assert "incomplete" in plan(checkpoint, "h200").warnings[0]


@pytest.mark.parametrize("saved", [["lm_head"], ["embed_tokens"], ["lm_head", "embed_tokens"]])
def test_tied_embeddings_count_once_under_either_name(model, saved):
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8}
    small = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, **heads}
    folder = model(LLAMA_8B, tie_word_embeddings=True, **small)
    sizes = dict.fromkeys(saved, 9000) | {"layers.0.mlp": 500, "norm": 10}
    tensors = {f"{name}.weight": np.zeros(size, np.float16) for name, size in sizes.items()}
    save_file(tensors, folder / "model.safetensors")
    assert parameter_bytes(folder) == 2 * 9510
    assert ("lm_head is taken to be a copy" in str(plan(folder, "h200").notes)) == (len(saved) > 1)


def test_a_format_known_only_from_its_headers_earns_a_warning(checkpoint):
    other = {"quantization_config": {"quant_method": "quark"}}
    assert "was not checked" in plan(checkpoint, "h200", hf_overrides=other).warnings[0]


def test_a_shard_without_its_index_is_not_taken_for_the_model(checkpoint):
    for name in ("model.safetensors.index.json", "b.safetensors", "consolidated.safetensors"):
        (checkpoint / name).unlink()
    assert "lack some of its 2 layers" in plan(checkpoint, "h200").warnings[0]


@pytest.mark.parametrize("damage", [b"", b"version https://git-lfs", None])
def test_an_unfinished_download_falls_back_on_the_config_with_a_warning(checkpoint, damage):
    shard = checkpoint / "b.safetensors"
    shard.unlink() if damage is None else shard.write_bytes(damage)
    found = plan(checkpoint, "h200")
    assert "counted from the config" in found.warnings[0]
    assert found.memory.weights.bytes > 2 * 256 * 64 * 2 + 4 * 640 * 64
