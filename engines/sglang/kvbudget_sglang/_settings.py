"""The settings that a plan models, under SGLang's names."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import attrs

from kvbudget import InputError, UnsupportedError
from kvbudget.planning.toolkit import (
    read_choice,
    read_count,
    read_fraction,
    read_object,
    read_switch,
    setting,
)

_TOKENS = read_count(1 << 27)
_RANKS = read_count(4096)
_REQUESTS = read_count(1 << 20)
_BACKEND = read_choice(
    *("aiter", "cutedsl_mla", "dsa", "dsv4", "fa3", "fa4", "flashinfer", "flashmla"),
    *("flex_attention", "torch_native", "triton", "trtllm_mha", "trtllm_mla", "wave"),
    nsa="dsa",
    compressed="dsv4",
)
_SPARSE_BACKEND = read_choice(
    *("aiter", "fa3", "flashmla_auto", "flashmla_kv", "flashmla_sparse", "tilelang", "triton"),
    *("flashinfer_sparse_mla", "trtllm"),
    flashmla_decode="flashmla_kv",
    flashmla_prefill="flashmla_sparse",
)
_STRATEGY = read_choice("auto", "no_buffer", "extra_buffer", "extra_buffer_lazy")
_GRAPHS = read_choice("breakable", "disabled", "full")


def _chunk(value: Any) -> int:
    return -1 if str(value).strip() == "-1" else int(_TOKENS(value))


def _ratio(most: int) -> Callable[[Any], float]:
    def read(value: Any) -> float:
        with suppress(TypeError, ValueError):
            if 0.001 <= float(value) <= most:
                return float(value)
        raise InputError(f"must be a number from 0.001 to {most:,}, not {value!r:.60}")

    return read


def _sizes(value: Any) -> tuple[int, ...]:
    listed = value.strip("[]").split(",") if isinstance(value, str) else value
    if not (isinstance(listed, list | tuple) and listed):
        raise InputError(f"must be a list of whole numbers, not {value!r:.60}")
    return tuple(map(_REQUESTS, listed))


def _name(value: Any) -> str:
    return str(value).strip().lower()


def _load_format(value: Any) -> str:
    if (name := _name(value)) in ("bitsandbytes", "gguf"):
        raise UnsupportedError(f"{name} weights are not modelled")
    return name


@attrs.frozen(kw_only=True, repr=False, eq=False)
class Settings:
    """What the user chose. None leaves a setting to the engine."""

    context_length: int | None = setting(_TOKENS, "the longest request")
    mem_fraction_static: float | None = setting(
        read_fraction, "the share of free memory for weights and pools"
    )
    max_total_tokens: int | None = setting(read_count(1 << 32), "the most tokens in the pool")
    max_running_requests: int | None = setting(_REQUESTS, "over all attention groups")
    chunked_prefill_size: int | None = setting(_chunk, "tokens in a prefill; -1 for no limit")
    max_prefill_tokens: int = setting(_TOKENS, "tokens in an unchunked prefill", 16384)
    page_size: int | None = setting(read_count(1 << 16), "tokens in a page")

    tp_size: int = setting(_RANKS, "cards that split each layer", 1)
    pp_size: int = setting(_RANKS, "pipeline stages", 1)
    dp_size: int = setting(_RANKS, "whole replicas", 1)
    attn_dp_size: int = setting(_RANKS, "groups of ranks with a pool each", 1)
    ep_size: int = setting(_RANKS, "ranks that hold whole experts", 1)
    moe_dense_tp_size: int | None = setting(_RANKS, "1 keeps dense layers' MLPs whole")
    enable_dp_lm_head: bool = setting(read_switch, "split the head within each group", False)
    moe_a2a_backend: str = setting(
        read_choice(
            *("none", "deepep", "deepep_v2", "megamoe", "mooncake", "mori", "nixl", "pplx"),
            *("flashinfer_megamoe", "flashinfer_nvlink_one_sided"),
            flashinfer="flashinfer_nvlink_one_sided",
        ),
        "how tokens reach experts on other ranks",
        "none",
    )
    moe_runner_backend: str = setting(_name, "the expert kernels", "auto")
    nnodes: int = setting(_RANKS, "nodes that share the ranks", 1)
    disaggregation_mode: str = setting(
        read_choice("null", "prefill", "decode"), "serve only one phase", "null"
    )
    disaggregation_decode_extra_slots: int | None = setting(
        read_count(1 << 20, least=0), "requests in transfer"
    )

    dtype: str = setting(
        read_choice("auto", "bfloat16", "float16", "float32", half="float16", float="float32"),
        "the dtype of unquantized weights and of activations",
        "auto",
    )
    kv_cache_dtype: str = setting(
        read_choice("auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2", "fp8"),
        "the dtype of the cache",
        "auto",
    )
    quantization: str | None = setting(_name, "fp8 quantizes an unquantized checkpoint on loading")
    json_model_override_args: Mapping[str, Any] | None = setting(
        read_object, "fields to change in the config"
    )
    revision: str | None = setting(str, "a branch, tag or commit on the Hub")
    load_format: str = setting(_load_format, "mistral takes the consolidated weights", "auto")

    attention_backend: str | None = setting(_BACKEND, "the attention kernels")
    prefill_attention_backend: str | None = setting(_BACKEND, "the same, for prefills")
    decode_attention_backend: str | None = setting(_BACKEND, "the same, for decoding")
    dsa_prefill_backend: str | None = setting(_SPARSE_BACKEND, "sparse attention's, for prefills")
    dsa_decode_backend: str | None = setting(_SPARSE_BACKEND, "sparse attention's, for decoding")
    enable_deepseek_v4_fp4_indexer: bool = setting(read_switch, "smaller on AMD cards", False)

    disable_radix_cache: bool = setting(read_switch, "keep no prefixes", False)
    disable_overlap_schedule: bool = setting(read_switch, "one batch in flight", False)
    enable_two_batch_overlap: bool = setting(read_switch, "turns prefill graphs off", False)
    swa_full_tokens_ratio: float | None = setting(_ratio(1), "window tokens for each full one")
    disable_hybrid_swa_memory: bool = setting(read_switch, "no window pool", False)
    mamba_full_memory_ratio: float = setting(_ratio(1000), "state's size over the pool's", 0.9)
    max_mamba_cache_size: int | None = setting(_REQUESTS, "slots of recurrent state")
    mamba_ssm_dtype: str | None = setting(
        read_choice("bfloat16", "float16", "float32"), "the dtype of recurrent state"
    )
    mamba_radix_cache_strategy: str = setting(_STRATEGY, "sets the slots of a request", "auto")

    cuda_graph_max_bs_decode: int | None = setting(_REQUESTS, "requests in a graph")
    cuda_graph_max_bs_prefill: int | None = setting(_TOKENS, "tokens in a graph")
    cuda_graph_bs_decode: tuple[int, ...] | None = setting(_sizes, "the sizes of decode graphs")
    cuda_graph_backend_decode: str | None = setting(_GRAPHS, "disabled captures none")
    cuda_graph_backend_prefill: str | None = setting(_GRAPHS, "disabled captures none")
    disable_decode_cuda_graph: bool = setting(read_switch, "capture none for decoding", False)
    disable_prefill_cuda_graph: bool = setting(read_switch, "capture none for prefills", False)

    enable_multimodal: bool | None = setting(read_switch, "off by default for Gemma 3 and Llama 4")
    language_model_only: bool = setting(read_switch, "leave out the vision tower", False)
    mm_enable_dp_encoder: bool = setting(read_switch, "the whole tower on each rank", False)
    mm_feature_transport: str | None = setting(
        read_choice("cpu", "cuda_ipc", "cuda_vmm"), "all but cpu keep images on the card"
    )

    speculative_algorithm: str | None = setting(
        read_choice("eagle", "eagle3", "dflash", "ngram", "standalone", nextn="eagle"),
        "how tokens are drafted",
    )
    speculative_draft_model_path: str | None = setting(str, "by default the model's own MTP layer")
    speculative_draft_model_revision: str | None = setting(str, "its branch, tag or commit")
    speculative_num_steps: int | None = setting(read_count(1024), "steps of the draft")
    speculative_eagle_topk: int | None = setting(read_count(1024), "branches at each step")
    speculative_num_draft_tokens: int | None = setting(read_count(1024), "tokens that are verified")

    # Flags of 0.5 that 1.0 has dropped. ``current`` turns them into those above.
    cuda_graph_max_bs: int | None = setting(_REQUESTS, "now --cuda-graph-max-bs-decode")
    disable_cuda_graph: bool = setting(read_switch, "now one flag for each phase", False)
    disable_piecewise_cuda_graph: bool = setting(read_switch, "now for the prefill phase", False)
    enable_dp_attention: bool = setting(read_switch, "with --dp-size; now --attn-dp-size", False)
    mamba_scheduler_strategy: str | None = setting(_STRATEGY, "now --mamba-radix-cache-strategy")
    nsa_prefill_backend: str | None = setting(_SPARSE_BACKEND, "now --dsa-prefill-backend")
    nsa_decode_backend: str | None = setting(_SPARSE_BACKEND, "now --dsa-decode-backend")

    def renamed(self) -> dict[str, dict[str, Any]]:
        """For each former setting that is given, what it is in today's."""
        grouped = {"attn_dp_size": self.dp_size, "dp_size": 1} if self.attn_dp_size == 1 else {}
        no_prefill_graphs = {"disable_prefill_cuda_graph": True}
        meanings: dict[str, dict[str, Any]] = {
            "cuda_graph_max_bs": {"cuda_graph_max_bs_decode": self.cuda_graph_max_bs},
            "disable_cuda_graph": {"disable_decode_cuda_graph": True} | no_prefill_graphs,
            "disable_piecewise_cuda_graph": no_prefill_graphs,
            "enable_dp_attention": grouped,
            "mamba_scheduler_strategy": {
                "mamba_radix_cache_strategy": self.mamba_scheduler_strategy
            },
            "nsa_prefill_backend": {"dsa_prefill_backend": self.nsa_prefill_backend},
            "nsa_decode_backend": {"dsa_decode_backend": self.nsa_decode_backend},
        }
        return {name: meaning for name, meaning in meanings.items() if getattr(self, name)}

    def current(self) -> "Settings":
        """The same choices, in 1.0's settings alone."""
        changes = {name: value for each in self.renamed().values() for name, value in each.items()}
        if self.kv_cache_dtype == "fp8":
            changes["kv_cache_dtype"] = "fp8_e4m3"
        if self.disaggregation_mode == "decode":
            changes["disable_radix_cache"] = True
        return attrs.evolve(self, **changes) if changes else self
