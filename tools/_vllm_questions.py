"""The deployments that vLLM is asked about. A seed always draws the same ones."""

import random
from collections.abc import Iterator
from typing import Any

from _vllm_platform import CARDS

Fields = dict[str, Any]

_INTEGERS = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
_FLOATS = {"num_bits": 8, "type": "float", "strategy": "channel"}
_TOKEN_FLOATS = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}


def _compressed(form: str, weights: Fields, inputs: Fields | None = None) -> Fields:
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    fields = {"format": form, "config_groups": {"group_0": group}, "ignore": ["lm_head"]}
    return {"quant_method": "compressed-tensors", **fields}


CHECKPOINTS = [
    {"quant_method": "fp8", "activation_scheme": "dynamic"},
    {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200, "modules_to_not_convert": []},
    {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"},
    {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True},
    {"quant_method": "gptq", "bits": 3, "group_size": 128, "desc_act": False, "sym": True},
    {"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_quant_algo": "FP8"},
    {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16},
    _compressed("pack-quantized", _INTEGERS),
    _compressed("float-quantized", _FLOATS, _TOKEN_FLOATS),
    _compressed("int-quantized", _FLOATS | {"type": "int"}, _TOKEN_FLOATS | {"type": "int"}),
]
# Fields that some families read and others ignore.
STRAY_FIELDS = [
    {"num_key_value_heads": 2},
    {"head_dim": 96},
    {"sliding_window": 512},
    {"sliding_window": 512, "use_sliding_window": True, "max_window_layers": 2},
    {"attention_bias": True, "mlp_bias": True},
    {"tie_word_embeddings": True},
    {"tie_word_embeddings": False},
    {"num_kv_heads": 2, "attention_head_dim": 64},
    {"n_inner": 1024, "ffn_dim": 1024, "moe_latent_size": 256, "word_embed_proj_dim": 256},
    {"sliding_window_pattern": 2, "hidden_size_per_layer_input": 64},
    {"max_seq_length": 600},
    {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
]
_BACKENDS = ["FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "FLEX_ATTENTION"]
_ROCM_BACKENDS = ["ROCM_ATTN", "ROCM_AITER_UNIFIED_ATTN", "TRITON_ATTN", "TRITON_MLA"]
_LATENT_BACKENDS = ["FLASH_ATTN_MLA", "FLASHMLA", "FLASHINFER_MLA", "CUTLASS_MLA", "TRITON_MLA"]
_CACHE_DTYPES = ["fp8", "fp8", "fp8_e4m3", "fp8_e5m2", "fp8_per_token_head", "int8_per_token_head"]
_QUANTIZATIONS = ["fp8", "awq", "awq_marlin", "gptq", "gptq_marlin", "modelopt", "modelopt_fp4"]
_VARIABLES = [
    {"VLLM_MLA_DISABLE": "1"},
    {"VLLM_ALLOW_CHUNKED_LOCAL_ATTN_WITH_HYBRID_KV_CACHE": "0"},
]
# Their layers choose among kernels in the most ways.
_INTRICATE = ["deepseek-v3", "gemma3-vision", "gemma4", "gemma4-vision", "gpt-oss", "mimo-v2"]
_INTRICATE += ["nemotron-h", "qwen3.5", "gemma3", "glm4-moe-lite", "granite-hybrid", "llama4"]
_UNREGISTERED = {"phimoe": "PhimoeForCausalLM", "cohere": "COHEREForCausalLM"}
_FIXED = {"kv_cache_memory_bytes": 1 << 30, "max_model_len": -1}


def for_every_config(configs: dict[str, Fields], card: str) -> Iterator[Fields]:
    """On an L4, three stages at the longest length that fits; on an H100, varied flags."""
    for name, config in configs.items():
        draw = random.Random(name)
        if card == "l4":
            settings = {
                "kv_cache_memory_bytes": draw.randrange(1 << 28, 1 << 30),
                "max_model_len": -1,
                "kv_cache_dtype": "fp8",
                "tensor_parallel_size": 2,
                "pipeline_parallel_size": 1 if config.get("num_kv_shared_layers") else 3,
            }
            yield {"config": name, "settings": settings}
        if card == "h100-80gb":
            longest = min(config.get("max_position_embeddings", 1024), 30000)
            settings = {
                "kv_cache_memory_bytes": draw.randrange(1 << 31, 1 << 32),
                "max_model_len": draw.randrange(500, longest),
                "tensor_parallel_size": draw.choice([1, 4]),
                "kv_cache_dtype": draw.choice([None, None, "fp8_per_token_head"]),
                "block_size": draw.choice([None, 32, 128]),
                "max_num_batched_tokens": draw.choice([None, 1024, 3000]),
                "async_scheduling": draw.choice([None, False]),
                "enable_prefix_caching": False,
            }
            yield {"config": name, "settings": _chosen(settings)}


def on_every_card(card: str) -> Iterator[Fields]:
    """The models whose layers ask most of the backends, with either kind of cache."""
    for name in _INTRICATE[:8]:
        for cache in ("auto", "fp8"):
            if _is_run(card, name):
                yield {"config": name, "settings": _FIXED | {"kv_cache_dtype": cache}}


def particular(card: str) -> Iterator[Fields]:
    """Fields, names and variables that a draw would seldom reach."""
    if card != "h100-80gb":
        return
    stages = _FIXED | {"pipeline_parallel_size": 3}
    for name, architecture in _UNREGISTERED.items():
        yield {"config": name, "changes": {"architectures": [architecture]}, "settings": stages}
    for name in ("qwen3", "qwen2", "gpt2", "opt", "chatglm"):
        for changes in STRAY_FIELDS[:4]:
            yield {"config": name, "changes": changes, "settings": _FIXED}
    for name, ranks in (
        ("llama-tied", 4),
        ("llama-tied", 8),
        ("granite-hybrid", 2),
        ("deepseek-v2", 8),
    ):
        changes, settings = {"quantization_config": CHECKPOINTS[1]}, {"tensor_parallel_size": ranks}
        yield {"config": name, "changes": changes, "settings": _FIXED | settings}
    for name, environment in zip(("deepseek-v2", "llama4"), _VARIABLES, strict=True):
        settings = _FIXED | {"kv_cache_memory_bytes": 1 << 32}
        yield {"config": name, "settings": settings, "environment": environment}


def runnable(question: Fields, config: Fields) -> Fields:
    """Settle what vLLM would learn from a processor's files, or only by running a kernel."""
    settings = dict(question["settings"])
    if "vision_config" in config:
        settings["max_num_batched_tokens"] = 4096
    if "swa_v_head_dim" in config:
        if "per_token_head" in settings.get("kv_cache_dtype", ""):
            del settings["kv_cache_dtype"]
        if settings.get("block_size", 16) % 16:
            del settings["block_size"]
    return question | {"settings": settings}


def _is_run(card: str, name: str) -> bool:
    """vLLM accepts latent attention on a T4, and then calls a kernel that is not built for it."""
    return not (card == "t4" and name.startswith(("deepseek", "glm4-moe-lite")))


def drawn(configs: dict[str, Fields], card: str, seed: str, count: int) -> Iterator[Fields]:
    """Deployments with a few unusual choices each, of which vLLM refuses many."""
    for number in range(count):
        draw = random.Random(f"{seed} {card} {number}")
        name = draw.choice(draw.choice([_INTRICATE, list(configs)]))
        if _is_run(card, name):
            yield _chosen({"config": name, **_deployment(draw, card, name, configs[name])})


def _deployment(draw: random.Random, card: str, name: str, config: Fields) -> Fields:
    def sometimes(share: float, values: list[Any]) -> Any:
        return draw.choice(values) if draw.random() < share else None

    text = config.get("text_config", config)
    checkpoints = [{"quant_method": "mxfp4"}] if name == "gpt-oss" else CHECKPOINTS
    # No real checkpoint has these groups over Gemma 4's MLP, or over a tower.
    checkpoint = sometimes(0.25 * (text is config and "gemma4" not in name), checkpoints)
    backends = _LATENT_BACKENDS if "kv_lora_rank" in text else _BACKENDS
    stray = sometimes(0.15 * (text is config), STRAY_FIELDS) or {}
    settings = {
        "kv_cache_memory_bytes": draw.randrange(1 << 29, 1 << 31),
        "max_model_len": draw.choice([-1, -1, draw.randrange(500, 9000)]),
        "tensor_parallel_size": sometimes(0.4, [2, 2, 4, 8]),
        "pipeline_parallel_size": sometimes(0.25 * ("num_kv_shared_layers" not in text), [2, 3]),
        "enable_expert_parallel": sometimes(0.05, [True]),
        "dtype": sometimes(0.12, ["float16", "bfloat16", *["float32"] * (not checkpoint)]),
        "kv_cache_dtype": sometimes(0.45, [*_CACHE_DTYPES, "bfloat16", "float16"]),
        "quantization": sometimes(0.3, _QUANTIZATIONS) if checkpoint else sometimes(0.04, ["fp8"]),
        "block_size": sometimes(0.25, [8, 16, 32, 48, 64, 128, 256]),
        "attention_backend": sometimes(
            0.2, _ROCM_BACKENDS if CARDS[card].architecture else backends
        ),
        "enable_prefix_caching": sometimes(0.3, [False]),
        "enable_chunked_prefill": sometimes(0.06, [False]),
        "async_scheduling": sometimes(0.15, [False]),
        "disable_hybrid_kv_cache_manager": sometimes(0.08, [True]),
        "disable_sliding_window": sometimes(0.06, [True]),
        "mamba_cache_dtype": sometimes(0.06, ["float16", "float32"]),
        "mamba_ssm_cache_dtype": sometimes(0.1, ["bfloat16", "float16", "float32"]),
        "language_model_only": sometimes(0.4 * (text is not config), [True]),
    }
    return {
        "changes": _chosen(stray | {"quantization_config": checkpoint}) or None,
        "settings": _chosen(settings),
        "environment": sometimes(0.15, _VARIABLES),
    }


def _chosen(fields: Fields) -> Fields:
    return {key: value for key, value in fields.items() if value is not None}
