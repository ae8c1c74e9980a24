"""Starts of the sparse and recurrent families that vLLM accepts, and that then fail."""

from typing import TYPE_CHECKING

from kvbudget_vllm._hardware import cuda_major
from kvbudget_vllm._settings import Settings

if TYPE_CHECKING:
    from kvbudget_vllm._features import Features

_FP8_PREFILLS = ("flashinfer", "trtllm_ragged", "tokenspeed_mla")
_WIDE_TOKEN_BYTES = 1024


def kimi_prefills_in_fp8(features: "Features", settings: Settings) -> str | None:
    kimi = features.model.family_name == "kimi_linear" and features.card.platform == "cuda"
    if not (kimi and features.dtypes.quantized_cache):
        return None
    if cuda_major(features.card) != 10:
        return "this model reads an fp8 cache only on data-centre Blackwell; drop --kv-cache-dtype"
    fields = settings.attention_config or {}
    quantizes = str(fields.get("use_prefill_query_quantization")).lower() in ("true", "1")
    if quantizes and str(fields.get("mla_prefill_backend")).lower() in _FP8_PREFILLS:
        return None
    return (
        "this model's fp8 cache needs fp8 queries; pass --attention-config.mla_prefill_backend "
        "FLASHINFER --attention-config.use_prefill_query_quantization true"
    )


def packed_blocks_hold_whole_tokens(features: "Features", settings: Settings) -> str | None:
    """FlashInfer reads DeepSeek V4's cache as rows, and pages are aligned to half of a wide one."""
    if not features.pool.packed or features.dtypes.quantized_cache:
        return None
    if not any(cost.block_bytes % _WIDE_TOKEN_BYTES for cost in features.pool.costs()):
        return None
    return "FlashInfer fails on this model's 16-bit cache; pass --kv-cache-dtype fp8"
