"""The backends of vLLM on ROCm, as 0.33 has them, with AITER installed."""

from collections.abc import Sequence

from kvbudget_vllm._attention import cuda, sparse
from kvbudget_vllm._attention.backend import FP8, Backend, Backends, Blocks, Layer, always
from kvbudget_vllm._variables import Variables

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


def _on_instinct(layer: Layer) -> str | None:
    return None if layer.architecture in _WITH_AITER else "does not run on this card"


_FLASH = _UNIFIED._replace(
    name="rocm_aiter_fa",
    head_sizes=(64, 128, 256),
    limits=[_on_instinct],
    blocks=lambda layer: Blocks((16, 32), exact=True),
)
_AITER_MLA = Backend(
    "rocm_aiter_mla",
    latent=True,
    caches=NATIVE.caches,
    limits=[_on_instinct],
    blocks=lambda layer: Blocks((1,)),
)


def order(layer: Layer) -> Sequence[str]:
    if layer.sparse:
        return sparse.rocm_order(layer)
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


def as_switched(backends: Backends, variables: Variables, *, connected: bool) -> Backends:
    """Put AITER's backends in their places, and take ROCm's own away from a cache connector."""
    aiter = variables.vllm_rocm_use_aiter

    def switched(layer: Layer) -> Sequence[str]:
        usual = list(backends.order(layer))
        if layer.named_backend != "auto":
            return usual
        if usual == ["triton_mla"] and aiter and variables.vllm_rocm_use_aiter_mla:
            return _AITER_MLA.name, *usual
        if _UNIFIED.name in usual and aiter and variables.vllm_rocm_use_aiter_mha:
            usual.insert(usual.index(_UNIFIED.name), _FLASH.name)
        return usual

    native = NATIVE._replace(limits=[lambda layer: "does not serve a cache connector"] * connected)
    return backends._replace(order=switched).with_rows(native)


BACKENDS = Backends({}, order).with_rows(
    NATIVE,
    _FLASH,
    _AITER_MLA,
    _AITER_MLA._replace(name="rocm_aiter_triton_mla"),
    _UNIFIED,
    cuda.TRITON._replace(faults=()),
    cuda.TRITON_UNEQUAL,
    cuda.FLEX,
    cuda.TRITON_MLA,
    *sparse.ROCM_ROWS,
)
