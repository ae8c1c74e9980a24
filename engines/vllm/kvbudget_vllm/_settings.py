"""The engine settings that a plan models, under vLLM's names, as values or as typed flags."""

import argparse
from collections.abc import Mapping
from typing import Any

import attrs

from kvbudget import InputError, UnsupportedError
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
NARROW_CACHES = (
    *("int4_per_token_head", "nvfp4", "nvfp4_4over6", "turboquant_3bit_nc", "turboquant_4bit_nc"),
    *("turboquant_k3v4_nc", "turboquant_k8v4"),
)
_EXPERT_KERNELS = """auto aiter aiter_flydsl_mxfp4_bf16 aiter_mega_moe aiter_triton_mxfp4_bf16
    aiter_triton_mxfp4_mxfp4 aiter_triton_mxfp8_mxfp8 b12x cutlass deep_gemm deep_gemm_mega_moe
    flashinfer_b12x flashinfer_cutedsl flashinfer_cutlass flashinfer_moe_ep_cutedsl
    flashinfer_moe_ep_mega_deep_gemm flashinfer_trtllm flydsl hpc humming marlin triton
    triton_unfused"""
_LINEAR_KERNELS = """auto aiter b12x conch cutlass deep_gemm fbgemm flashinfer_b12x flashinfer_cudnn
    flashinfer_cutedsl flashinfer_cutlass flashinfer_trtllm humming machete marlin torch triton"""


def _length(value: Any) -> int:
    return -1 if str(value).strip().lower() in ("-1", "auto") else read_count(_MOST_TOKENS)(value)


def _name(value: Any) -> str:
    return str(value).strip().lower()


def _names(value: Any) -> tuple[str, ...]:
    """Several values of one flag, which the command line joins with commas."""
    return tuple(filter(None, value.split(",")) if isinstance(value, str) else map(str, value))


def _gibibytes(value: Any) -> float:
    try:
        size = float(value)
    except (TypeError, ValueError):
        size = -1
    if not 0 <= size <= 1 << 20:
        raise InputError(f"must be a number of GiB, not {value!r:.60}")
    return size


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
    data_parallel_size: int = setting(
        read_count(_MOST_RANKS), "replicas, which share any experts", 1
    )
    data_parallel_size_local: int = setting(read_count(_MOST_RANKS, least=0), "on this node", 0)
    nnodes: int = setting(read_count(_MOST_RANKS), "nodes that share the ranks", 1)
    enable_expert_parallel: bool = setting(read_switch, "give each rank whole experts", False)
    all2all_backend: str = setting(_name, "how replicas send tokens to experts", "auto")
    enable_eplb: bool = setting(read_switch, "balance the experts' load", False)
    eplb_config: Mapping[str, Any] | None = setting(read_object, "its redundant experts are read")
    decode_context_parallel_size: int = setting(
        read_count(_MOST_RANKS), "ranks that share a context", 1
    )
    dcp_q_replicate: bool = setting(read_switch, "each of them holds all their queries", False)
    disable_custom_all_reduce: bool = setting(read_switch, "also quick all-reduce", False)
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
            *NARROW_CACHES,
            *("fp8_per_token_head", "int8_per_token_head", "fp8_ds_mla", "nvfp4_ds_mla"),
        ),
        "the dtype of the cache",
        "auto",
    )
    kv_cache_dtype_skip_layers: tuple[str, ...] = setting(_names, "these stay unquantized", ())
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
    enable_prefix_caching: bool | None = setting(read_switch, "on by default")
    enable_chunked_prefill: bool = setting(read_switch, "on by default", True)
    async_scheduling: bool = setting(read_switch, "on by default", True)
    async_scheduling_depth: int = setting(read_count(64), "batches in flight", 2)
    enable_extensible_kv_cache: bool | None = setting(read_switch, "size the cache after warm-up")
    disable_hybrid_kv_cache_manager: bool | None = setting(read_switch, "free no window blocks")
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
    attention_config: Mapping[str, Any] | None = setting(read_object, "more on those kernels")
    moe_backend: str = setting(read_choice(*_EXPERT_KERNELS.split()), "the expert kernels", "auto")
    linear_backend: str = setting(
        read_choice(*_LINEAR_KERNELS.split()), "quantized layers' kernels", "auto"
    )
    kernel_config: Mapping[str, Any] | None = setting(read_object, "the same two, as fields")
    additional_config: Mapping[str, Any] | None = setting(read_object, "a platform's own kernels")
    mamba_backend: str = setting(read_choice("triton", "flashinfer"), "Mamba's decoding", "triton")
    enable_mamba_cache_stochastic_rounding: bool = setting(read_switch, "only checked", False)
    speculative_config: Mapping[str, Any] | None = setting(read_object, "a method, and any draft")
    spec_method: str | None = setting(str, "its 'method'")
    spec_model: str | None = setting(str, "its 'model'")
    spec_tokens: int | None = setting(read_count(1 << 10), "its 'num_speculative_tokens'")
    enable_lora: bool = setting(read_switch, "keep room for adapters", False)
    max_loras: int = setting(read_count(1 << 16), "adapters on the card", 1)
    max_lora_rank: int = setting(read_count(512), "their largest rank", 16)
    max_expert_lora_rank: int | None = setting(read_count(512), "the same, for experts")
    fully_sharded_loras: bool = setting(read_switch, "split both halves of an adapter", False)
    lora_target_modules: tuple[str, ...] = setting(_names, "the only layers with adapters", ())
    cpu_offload_gb: float = setting(_gibibytes, "each rank's weights on the host", 0)
    cpu_offload_params: tuple[str, ...] = setting(_names, "the only ones that may go there", ())
    offload_backend: str = setting(read_choice("auto", "uva"), "how they are read", "auto")
    kv_transfer_config: Mapping[str, Any] | None = setting(read_object, "a cache connector")
    kv_offloading_size: float | None = setting(_gibibytes, "a second cache, on the host")
    kv_offloading_backend: str = setting(read_choice("native", "lmcache"), "its owner", "native")
    enable_cumem_allocator: bool = setting(read_switch, "only checked", False)
    language_model_only: bool = setting(read_switch, "leave out the vision tower", False)
    limit_mm_per_prompt: Mapping[str, Any] | None = setting(read_object, "all zero means text only")
    mm_encoder_tp_mode: str = setting(
        read_choice("weights", "data"), "data puts the whole tower on each rank", "weights"
    )
    mm_processor_kwargs: Mapping[str, Any] | None = setting(read_object, "widens the range")
    mm_encoder_attn_backend: str | None = setting(_name, "widens the range")
    skip_mm_profiling: bool = setting(read_switch, "profile without the vision tower", False)
    hf_overrides: Mapping[str, Any] | None = setting(read_object, "fields to change in the config")
    revision: str | None = setting(str, "a branch, tag or commit on the Hub")
    config_format: str = setting(
        read_choice("auto", "hf", "mistral"), "config.json, or Mistral's params.json", "auto"
    )
    load_format: str = setting(_load_format, "mistral takes the consolidated weights", "auto")
    dropped_flags: tuple[str, ...] = setting(_names, argparse.SUPPRESS, ())

    @property
    def has_cache_formats(self) -> bool:
        return self.kv_cache_dtype in NARROW_CACHES or bool(self.kv_cache_dtype_skip_layers)

    @property
    def has_connector(self) -> bool:
        return bool(self.kv_transfer_config) or self.kv_offloading_size is not None

    @property
    def indexer_kv_dtype(self) -> str:
        fields = self.attention_config or {}
        former = "mxfp4" if fields.get("use_fp4_indexer_cache") in (True, "True") else "auto"
        return _name(fields.get("indexer_kv_dtype") or former)

    @property
    def caches_prefixes(self) -> bool:
        return self.enable_prefix_caching is not False

    def accepts(self, modality: str) -> bool:
        limit = (self.limit_mm_per_prompt or {}).get(modality)
        count = limit.get("count") if isinstance(limit, dict) else limit
        return not self.language_model_only and count != 0
