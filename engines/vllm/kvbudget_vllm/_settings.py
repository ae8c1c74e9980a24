"""The engine settings that a plan models, under vLLM's names, as values or as typed flags."""

from collections.abc import Mapping
from typing import Any

import attrs

from kvbudget import UnsupportedError
from kvbudget.planning.toolkit import (
    read_choice,
    read_count,
    read_fraction,
    read_object,
    read_size,
    read_switch,
    setting,
)

_MOST_TOKENS = 1 << 27
_MOST_RANKS = 4096


def _length(value: Any) -> int:
    return -1 if str(value).strip().lower() in ("-1", "auto") else read_count(_MOST_TOKENS)(value)


def _name(value: Any) -> str:
    return str(value).strip().lower()


def _load_format(value: Any) -> str:
    name = _name(value)
    if name in ("bitsandbytes", "gguf"):
        raise UnsupportedError(f"{name} weights are not modelled")
    return name


@attrs.frozen(kw_only=True, repr=False, eq=False)
class Settings:
    """What the user chose. None leaves a setting to the engine."""

    max_model_len: int | None = setting(_length, "context length; -1 takes the longest that fits")
    tensor_parallel_size: int = setting(read_count(_MOST_RANKS), "cards that split each layer", 1)
    pipeline_parallel_size: int = setting(read_count(_MOST_RANKS), "pipeline stages", 1)
    data_parallel_size: int = setting(read_count(_MOST_RANKS), "replicas of a dense model", 1)
    data_parallel_size_local: int = setting(read_count(_MOST_RANKS, least=0), "on this node", 0)
    nnodes: int = setting(read_count(_MOST_RANKS), "nodes that share the ranks", 1)
    enable_expert_parallel: bool = setting(read_switch, "give each rank whole experts", False)
    gpu_memory_utilization: float | None = setting(read_fraction, "this engine's share of a card")
    kv_cache_memory_bytes: int | None = setting(read_size, "the cache's size on each rank")
    num_gpu_blocks_override: int | None = setting(read_count(1 << 32), "the cache's size in blocks")
    kv_tokens: int | None = setting(read_count(1 << 32), "size the cache for N tokens (not vLLM's)")
    max_num_seqs: int | None = setting(read_count(1 << 20), "requests in a batch")
    max_num_batched_tokens: int | None = setting(read_count(_MOST_TOKENS), "tokens in a batch")
    max_num_active_seqs: int | None = setting(read_count(1 << 20), "requests that run at once")
    long_prefill_token_threshold: int = setting(
        read_count(_MOST_TOKENS, least=0), "tokens of one prompt in a batch", 0
    )
    dtype: str = setting(
        read_choice("auto", "bfloat16", "float16", "float32", half="float16", float="float32"),
        "the dtype of unquantized weights and of activations",
        "auto",
    )
    kv_cache_dtype: str = setting(
        read_choice(
            *("auto", "bfloat16", "float16", "fp8", "fp8_e4m3", "fp8_e5m2"),
            *("fp8_per_token_head", "int8_per_token_head"),
        ),
        "the dtype of the cache",
        "auto",
    )
    quantization: str | None = setting(str, "fp8 quantizes an unquantized checkpoint on loading")
    allow_deprecated_quantization: bool = setting(read_switch, "load FBGEMM's FP8", False)
    block_size: int | None = setting(read_count(1 << 20), "tokens in a block")
    enforce_eager: bool = setting(read_switch, "no compilation and no graphs", False)
    max_cudagraph_capture_size: int | None = setting(read_count(1 << 16), "tokens in a graph")
    optimization_level: str = setting(
        read_choice("0", "1", "2", "3"),
        "0 neither compiles nor captures; 1 has no full graphs",
        "2",
    )
    compilation_config: Mapping[str, Any] | None = setting(
        read_object, "its mode, and its fields on graphs, are read"
    )
    enable_prefix_caching: bool = setting(read_switch, "on by default", True)
    enable_chunked_prefill: bool = setting(read_switch, "on by default", True)
    async_scheduling: bool = setting(read_switch, "on by default", True)
    async_scheduling_depth: int = setting(read_count(64), "batches in flight", 2)
    enable_extensible_kv_cache: bool | None = setting(read_switch, "size the cache after warm-up")
    disable_hybrid_kv_cache_manager: bool = setting(read_switch, "free no window blocks", False)
    disable_sliding_window: bool = setting(read_switch, "cap the context at the window", False)
    mamba_cache_dtype: str = setting(
        read_choice("auto", "bfloat16", "float16", "float32"),
        "the dtype of recurrent state",
        "auto",
    )
    mamba_ssm_cache_dtype: str = setting(
        read_choice("auto", "bfloat16", "float16", "float32"), "the same, convolution apart", "auto"
    )
    performance_mode: str = setting(
        read_choice("balanced", "interactivity", "throughput"), "scales batch defaults", "balanced"
    )
    attention_backend: str = setting(_name, "the attention kernels", "auto")
    moe_backend: str = setting(read_choice("auto", "triton"), "the expert kernels", "auto")
    language_model_only: bool = setting(read_switch, "leave out the vision tower", False)
    limit_mm_per_prompt: Mapping[str, Any] | None = setting(read_object, "all zero means text only")
    mm_encoder_tp_mode: str = setting(
        read_choice("weights", "data"), "data puts the whole tower on each rank", "weights"
    )
    skip_mm_profiling: bool = setting(read_switch, "profile without the vision tower", False)
    hf_overrides: Mapping[str, Any] | None = setting(read_object, "fields to change in the config")
    revision: str | None = setting(str, "a branch, tag or commit on the Hub")
    config_format: str = setting(
        read_choice("auto", "hf", "mistral"), "config.json, or Mistral's params.json", "auto"
    )
    load_format: str = setting(_load_format, "mistral takes the consolidated weights", "auto")

    def accepts(self, modality: str) -> bool:
        limit = (self.limit_mm_per_prompt or {}).get(modality)
        count = limit.get("count") if isinstance(limit, dict) else limit
        return not self.language_model_only and count != 0
