"""Flags that choose among kernels. They leave the blocks alone, but may move a workspace."""

from collections.abc import Iterator, Mapping
from typing import Any

from kvbudget import GiB, InputError, MiB, UnsupportedError
from kvbudget.models import Experts
from kvbudget_vllm._allowances import Allowance, Worker
from kvbudget_vllm._features import Features
from kvbudget_vllm._former_flags import FORMER_ATTENTION_FIELDS
from kvbudget_vllm._hardware import cuda_major
from kvbudget_vllm._settings import Settings


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ATTENTION_KERNELS = _names(
    """disable_flashinfer_q_quantization flash_attn_max_num_splits_for_cuda_graph
    flashinfer_paged_backend flex_attn_block_m flex_attn_block_n flex_attn_kv_block_size
    flex_attn_q_block_size indexer_logits_dtype indexer_sparse_logits indexer_tp_shard_min_rows
    minimax_m3_msa_decode_backend mla_prefill_backend sparse_mla_force_mqa sparse_mla_shard_q
    sparse_mla_shard_q_min_tokens sparse_mla_shard_q_mode tokenspeed_mla_min_split_kv
    tq_max_kv_splits_for_cuda_graph trtllm_ragged_backend use_prefill_query_quantization
    use_trtllm_attention"""
)
_READ_ELSEWHERE = _names("backend indexer_kv_dtype linear_backend moe_backend")
_TUNING = _names(
    """enable_cutedsl_warmup enable_flashinfer_autotune enable_flashinfer_mm_encoder_autotune
    enable_jit_warmup enable_rocm_aiter_gemm_warmup enable_rocm_segmented_attn_autotune
    ir_op_priority"""
)
_ASCEND_HOST = _names("enable_balance_scheduling enable_cpu_binding recompute_scheduler_enable")
_ASCEND_KERNELS = _names(
    """ascend_compilation_config ascend_fusion_config enable_npugraph_ex enable_static_kernel
    enable_weight_nz_layout multistream_overlap_shared_expert pa_shape_list weight_nz_mode
    weight_prefetch_config"""
)
_UNSIZED = "{} chooses kernels whose workspaces are not sized, so the range is wider."
_OF_ROCM = ("aiter", "flydsl", "rdna")
_OF_CUDA = ("b12x", "cutlass", "deep_gemm", "flashinfer", "hpc", "humming", "machete", "marlin")
_OF_BLACKWELL = ("deep_gemm_mega_moe", "flashinfer_trtllm")


def allowances(worker: Worker) -> Iterator[Allowance]:
    _, _, settings, features, _ = worker
    yield from _attention(features, settings.attention_config or {})
    _refuse_others("--kernel-config", settings.kernel_config or {}, _TUNING)
    own = settings.additional_config or {}
    _refuse_others("--additional-config", own, _ASCEND_HOST | _ASCEND_KERNELS)
    if own.keys() & _ASCEND_KERNELS and features.card.platform == "ascend":
        yield Allowance(_UNSIZED.format("--additional-config"), "transient", above_bytes=GiB)
    if settings.moe_backend not in ("auto", "triton") and features.model.has(Experts):
        yield from _experts(features, settings)
    if settings.linear_backend != "auto" and features.weights.quantization:
        yield _named_kernel(features, "--linear-backend", settings.linear_backend, 256 * MiB)


def _attention(features: Features, fields: Mapping[str, Any]) -> Iterator[Allowance]:
    _refuse_others("--attention-config", fields, _ATTENTION_KERNELS | FORMER_ATTENTION_FIELDS)
    if fields.get("use_trtllm_attention") in (False, "False") and cuda_major(features.card) == 10:
        raise UnsupportedError(
            "without TensorRT-LLM's kernels FlashInfer takes other blocks on this card "
            "('use_trtllm_attention' in --attention-config), which is not modelled"
        )
    if fields.keys() - _READ_ELSEWHERE - {"use_fp4_indexer_cache"}:
        yield Allowance(_UNSIZED.format("--attention-config"), "graphs", above_bytes=512 * MiB)


def _refuse_others(flag: str, fields: Mapping[str, Any], known: frozenset[str]) -> None:
    for key in sorted(fields.keys() - known - _READ_ELSEWHERE):
        if fields[key] not in (None, False, {}):
            raise UnsupportedError(f"{key!r:.60} in {flag} is not modelled")


def _experts(features: Features, settings: Settings) -> Iterator[Allowance]:
    name = settings.moe_backend
    if "mega" not in name and "_ep_" not in name:
        yield _named_kernel(features, "--moe-backend", name, GiB)
        return
    if not settings.enable_expert_parallel:
        raise InputError(f"--moe-backend {name} needs whole experts; pass --enable-expert-parallel")
    # One kernel dispatches, computes and combines, through a buffer that every rank can reach.
    experts = next(part for part in features.model.parts if isinstance(part, Experts))
    split = features.parallel.split
    rows = features.batch.tokens * split.ranks * split.expert_replicas * experts.active
    most = rows * (features.model.hidden + experts.width)
    yield _named_kernel(features, "--moe-backend", name, most)


def _named_kernel(features: Features, flag: str, name: str, above_bytes: int) -> Allowance:
    card = features.card
    foreign = {"cuda": _OF_ROCM, "rocm": _OF_CUDA}.get(card.platform, ())
    if name.startswith(foreign) or (name in _OF_BLACKWELL and cuda_major(card) not in (10, None)):
        raise InputError(f"{flag} {name} does not run on {card.name}; drop it")
    return Allowance(
        f"The workspace of {flag} {name} is not sized, so the range is wider. Whether it takes "
        "these weights was not checked.",
        "workspaces",
        above_bytes=above_bytes,
    )
