"""The dtypes and pages of sparse and compressed caches, and of their indexers."""

from kvbudget import InputError
from kvbudget.cards import Card
from kvbudget.models import CompressedAttention, Indexer, Model, TokenCache
from kvbudget_vllm._attention.backend import FP8
from kvbudget_vllm._attention.sparse import PACKED_FP4, PACKED_FP8
from kvbudget_vllm._dtypes import ELEMENT_BYTES, Dtypes
from kvbudget_vllm._hardware import assumed_capability, cuda_major
from kvbudget_vllm._paging.groups import LayerCache
from kvbudget_vllm._settings import Settings
from kvbudget_vllm._variables import Variables

# These keep a token's rotary part in more bits than the rest, and scales beside them.
_PACKED_LATENT_BYTES = {PACKED_FP8: 656, PACKED_FP4: 352}
_PACKED_COMPRESSED_BYTES = 584
_WINDOW_BLOCK = 64


def with_sparse_defaults(
    dtypes: Dtypes, model: Model, settings: Settings, variables: Variables, card: Card
) -> Dtypes:
    """Some of these models get an fp8 cache unasked. An indexer's cache has its own dtype."""
    if model.has(Indexer):
        dtypes = dtypes._replace(indexer=_index_dtype(model, settings, variables, card))
    if settings.kv_cache_dtype != "auto" or dtypes.quantized_cache:
        return dtypes
    major = cuda_major(card)
    if model.has(CompressedAttention):
        plain = major == 10 and settings.attention_backend == "flashinfer_mla_sparse_dsv4"
        return dtypes if plain else dtypes._replace(cache=PACKED_FP8)
    if model.family_name == "glm_moe_dsa" and major == 10:
        return dtypes._replace(cache="fp8_e4m3")
    sparse_latent = model.family_name in ("deepseek_v32", "glm_moe_dsa")
    return dtypes._replace(cache=PACKED_FP8) if sparse_latent and major == 12 else dtypes


def _index_dtype(model: Model, settings: Settings, variables: Variables, card: Card) -> str:
    """The first that the card and the model take is the default."""
    indexer = next(part for part in model.parts if isinstance(part, Indexer))
    blackwell = cuda_major(card) == 10
    if card.platform == "ascend":
        taken = ["bf16"]
    elif indexer.query_rank is None:
        has_fp8 = card.platform != "cuda" or assumed_capability(card) >= (8, 9)
        taken = ["bf16", *FP8 * has_fp8, *["nvfp4"] * blackwell]
    elif indexer.stride > 1 and card.architecture == "gfx950" and variables.vllm_rocm_use_aiter:
        taken = ["mxfp4", "fp8"]
    else:
        taken = ["fp8", *["mxfp4"] * blackwell]
    chosen = taken[0] if settings.indexer_kv_dtype == "auto" else settings.indexer_kv_dtype
    if chosen not in taken:
        raise InputError(
            f"this model's indexer has no {chosen!r:.40} cache on {card.name}; set "
            f"--attention-config.indexer_kv_dtype to {' or '.join(taken)}"
        )
    # Only DeepSeek V4's indexer narrows its pages for FP4.
    return "fp8" if chosen == "mxfp4" and indexer.stride == 1 else chosen


def index_cache(cache: TokenCache, dtype: str, *, scaled: bool) -> LayerCache:
    """A ``scaled`` fp8 key has a float32 scale for each 128 elements."""
    width = cache.elements
    sizes = {
        "bf16": 2 * width,
        "mxfp4": width // 2 + width // 32,
        "nvfp4": width // 2 + width // 16,
    }
    nbytes = sizes.get(dtype, width + 4 * (width // 128) * scaled)
    return LayerCache(kind="full", unit_bytes=nbytes, stride=cache.stride, paddable=False)


def packed_latent_bytes(dtype: str) -> int:
    return _PACKED_LATENT_BYTES.get(dtype, _PACKED_LATENT_BYTES[PACKED_FP8])


def compressed_cache(cache: TokenCache, dtypes: Dtypes, *, packed: bool) -> LayerCache:
    """One of DeepSeek V4's. The short ones have blocks that make their pages like the others'."""
    blocks: tuple[int, ...] = ()
    if cache.role == "index":
        nbytes = index_cache(cache, dtypes.indexer, scaled=True).unit_bytes
    elif cache.role == "compressor":
        nbytes, blocks = 4 * cache.elements, (4 if cache.span == 8 else 8,)
    else:
        plain = cache.elements * ELEMENT_BYTES.get(dtypes.cache, 1)
        nbytes = _PACKED_COMPRESSED_BYTES if packed else plain
        blocks = (_WINDOW_BLOCK,) if cache.kind == "sliding" else ()
    return LayerCache(
        kind=cache.kind,
        span=cache.span,
        unit_bytes=nbytes,
        stride=cache.stride,
        kernel_blocks=blocks,
        page_alignment=576 if packed else 512,
        paddable=False,
    )
