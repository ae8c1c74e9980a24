"""Weights, against published checkpoint sizes and against safetensors files."""

import json

import attrs
import numpy as np
import pytest
from safetensors.numpy import save_file

from kvbudget import GiB
from kvbudget.planning import plan
from tests.planning.models import CONFIGS, FP8, GPT_OSS_120B, LLAMA_8B, QWEN3_8B

QWEN3 = json.loads((QWEN3_8B / "config.json").read_text())
# Llama-3.1-8B has 8,030,261,248 parameters, of which these are in its layers' linear maps.
LINEAR = 6_979_321_856
OTHER_BYTES = 2 * (8_030_261_248 - LINEAR)


def weights(folder, **settings):
    return plan(folder, "h200", advice=False, **settings).memory.weights


def packed(weights_scheme, **others):
    group = {"targets": ["Linear"], "weights": weights_scheme}
    return {"quant_method": "compressed-tensors", "config_groups": {"g": group}, **others}


@pytest.mark.parametrize(
    ("config", "logged_gib"),
    [
        (QWEN3, 15.27),
        (QWEN3 | {"quantization_config": FP8}, 8.9),
        (QWEN3 | {"quantization_config": {"quant_method": "awq", "group_size": 128}}, 5.71),
        (GPT_OSS_120B, 65.97),
    ],
    ids=["bf16", "fp8", "awq", "mxfp4"],
)
def test_weights_match_what_vllm_logged(model, config, logged_gib):
    assert weights(model(config)).bytes / GiB == pytest.approx(logged_gib, rel=0.015)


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
    saving = weights(model(LLAMA_8B)).bytes - weights(folder, quantization="ascend").bytes
    assert saving == pytest.approx(32 * 4096 * 14336, rel=0.001)


def test_a_vision_tower_counts_unless_left_out(model):
    vision = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16}
    vision |= {"deepstack_visual_indexes": [8, 16, 24], "num_position_embeddings": 2304}
    folder = model({"model_type": "qwen3_vl", "text_config": QWEN3, "vision_config": vision})
    # Qwen3-VL-8B has 8,767,123,696 parameters.
    assert weights(folder).bytes == pytest.approx(2 * 8_767_123_696, rel=0.001)
    assert weights(folder, language_model_only=True) == weights(QWEN3_8B)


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
    assert weights(checkpoint).bytes == 2 * table + 3 * layer
    halves = plan(checkpoint, "h200", tensor_parallel_size=2, pipeline_parallel_size=2).stages
    expected = [(table + 2 * layer) / 2, (table + layer) / 2]
    assert [stage.parameter_bytes for stage in halves] == pytest.approx(expected, rel=0.01)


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
