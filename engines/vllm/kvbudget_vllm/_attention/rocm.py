"""The backends of vLLM on ROCm, as 0.33 has them, with AITER installed but not switched on."""

from collections.abc import Sequence

from kvbudget_vllm._attention import cuda
from kvbudget_vllm._attention.backend import FP8, Backend, Backends, Blocks, Layer, always

_WITH_AITER = ("gfx942", "gfx950", "gfx1250")

NATIVE = Backend(
    "rocm_attn",
    dtypes=cuda.TRITON.dtypes,
    caches=(*FP8, "fp8_e5m2"),
    head_sizes=(32, 64, 80, 96, 128, 160, 192, 224, 256),
    blocks=lambda layer: Blocks(preferred=16),
    own_layouts=always,
)
_UNIFIED = Backend(
    "rocm_aiter_unified_attn",
    caches=NATIVE.caches,
    head_sizes=cuda.TRITON.head_sizes,
    sinks=always,
    blocks=lambda layer: Blocks(preferred=64),
    own_layouts=always,
)


def order(layer: Layer) -> Sequence[str]:
    if layer.named_backend == _UNIFIED.name:  # It also takes values narrower than the keys.
        return [_UNIFIED.name]
    if settled := cuda.by_model(layer, flash=False):
        return settled
    if layer.latent:
        return ["triton_mla"]
    unified = [_UNIFIED.name] if layer.architecture in _WITH_AITER else []
    return "rocm_attn", *unified, "triton_attn"


def triton_first_on_radeon(layer: Layer) -> Sequence[str]:
    usual = order(layer)
    swaps = layer.architecture in ("gfx1100", "gfx1201") and layer.cache_dtype != "fp8_e5m2"
    return usual[::-1] if swaps else usual


BACKENDS = Backends({}, order).with_rows(
    NATIVE,
    _UNIFIED,
    cuda.TRITON._replace(faults=()),
    cuda.TRITON_UNEQUAL,
    cuda.FLEX,
    cuda.TRITON_MLA,
)
