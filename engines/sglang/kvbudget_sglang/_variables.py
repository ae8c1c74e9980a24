"""The environment variables that move memory."""

from collections.abc import Mapping
from typing import NamedTuple

from kvbudget import InputError, UnsupportedError

_YES, _NO = ("1", "true", "yes", "y"), ("", "0", "false", "no", "n")
# These are refused unless they have one of their default values.
_UNMODELLED = {
    "SGLANG_AITER_KV_CACHE_LAYOUT": ("", "nhd"),
    "SGLANG_DSV4_COMPRESS_STATE_DTYPE": ("float32", "fp32"),
    "SGLANG_DSV4_FP4_DEQUANT": _NO,
    "SGLANG_DSV4_KV_LAYOUT": ("v4",),
    "SGLANG_DSV4_UNIFIED_KV_FP8": _NO,
    "SGLANG_ENABLE_EMBED_REPLICATION": _NO,
    "SGLANG_ENABLE_POST_CAPTURE_KV_SIZING": _NO,
    "SGLANG_MAMBA_CONV_DTYPE": ("bfloat16", "float16"),
    "SGLANG_OPT_MAMBA_HOST_ONLY_CHECKPOINT": _NO,
    "SGLANG_OPT_MAMBA_SKIP_DECODE_LOCK": _NO,
    "SGLANG_OPT_MINIMAX_M3_FP8_INDEX_CACHE": _YES,
    "SGLANG_PP_LAYER_PARTITION": ("",),
    "SGLANG_RAGGED_VERIFY_MODE": ("static",),
}


class Variables(NamedTuple):
    longer_context: bool
    aiter: bool
    aiter_keeps_fraction: bool
    unified_compressed_cache: bool
    online_compression: bool
    whole_shared_experts: bool
    state_dtype: str | None
    eviction_interval: int
    embedding_cache_mib: int | None
    feature_cache_mib: int | None


def read_variables(environment: Mapping[str, str]) -> Variables:
    def text(name: str) -> str:
        return environment.get(f"SGLANG_{name}", "").strip().lower()

    def number(name: str) -> int | None:
        value = text(name)
        if value and not (value.isascii() and value.isdecimal() and len(value) < 8):
            raise InputError(f"SGLANG_{name} must be a whole number, not {value!r:.60}")
        return int(value) if value else None

    for name, defaults in _UNMODELLED.items():
        if environment.get(name, defaults[0]).strip().lower() not in defaults:
            raise UnsupportedError(f"the effect of {name} on memory is not modelled; unset it")
    interval = number("SWA_EVICTION_INTERVAL")
    return Variables(
        longer_context=text("ALLOW_OVERWRITE_LONGER_CONTEXT_LEN") in _YES,
        aiter=text("USE_AITER") in ("", *_YES),  # SGLang's images for AMD's cards turn it on.
        aiter_keeps_fraction=text("AITER_HONOR_EXPLICIT_MEM_FRACTION") in _YES,
        unified_compressed_cache=text("HACK_FLASHMLA_BACKEND") == "unified_kv_triton",
        online_compression=text("OPT_USE_ONLINE_COMPRESS") in _YES,
        whole_shared_experts=text("SHARED_EXPERT_TP1") in _YES,
        state_dtype=text("MAMBA_SSM_DTYPE") or None,
        eviction_interval=128 if interval is None else max(1, interval),
        embedding_cache_mib=number("VLM_CACHE_SIZE_MB"),
        feature_cache_mib=number("MM_FEATURE_CACHE_MB"),
    )
