"""Caches of under a byte an element, and layers whose cache is left unquantized."""

from collections.abc import Sequence

import attrs

from kvbudget import InputError, UnsupportedError
from kvbudget.models import Attention, Indexer, LatentAttention, Model, ceil_div, round_up
from kvbudget_vllm._attention.backend import Backend, Backends, Blocks, Layer, Workspace
from kvbudget_vllm._attention.choice import Kernels, choose_kernels, together
from kvbudget_vllm._caching import Caching, is_recurrent
from kvbudget_vllm._dtypes import Dtypes
from kvbudget_vllm._paging.groups import LayerCache, Slot
from kvbudget_vllm._paging.pool import BlockPool

# The bits of a key and of a value.
_TURBOQUANT = {
    "turboquant_k8v4": (8, 4),
    "turboquant_4bit_nc": (4, 4),
    "turboquant_k3v4_nc": (3, 4),
    "turboquant_3bit_nc": (3, 3),
}
_NVFP4 = ("nvfp4", "nvfp4_4over6")
_INT4 = "int4_per_token_head"
_BOUNDARY_LAYERS, _TURBOQUANT_SPLITS = 2, 32
_SKIP_FLAG = "--kv-cache-dtype-skip-layers"


def _head_bytes(dtype: str, part: Attention) -> int | None:
    """One head's key and value with their scales; None where an element takes a byte."""
    width = part.head_dim + part.value_dim
    if dtype in _NVFP4:
        return width // 2 + width // 16
    if dtype == _INT4:
        return width // 2 + 8
    if dtype not in _TURBOQUANT:
        return None
    key_bits, value_bits = _TURBOQUANT[dtype]
    key = part.head_dim if key_bits == 8 else ceil_div(part.head_dim * key_bits, 8) + 2
    return round_up(key + ceil_div(part.head_dim * value_bits, 8) + 4, 2)


def _nvfp4_limit(layer: Layer) -> str | None:
    if layer.cache_dtype not in _NVFP4:
        return None
    older = layer.cache_dtype == "nvfp4" and layer.head_size != 64 and not layer.sinks
    served = (layer.major == 10 or older) and not layer.image_prefix
    return None if served else f"does not read a cache of {layer.cache_dtype} for this model here"


_TURBOQUANT_ROW = Backend(
    "turboquant",
    caches=tuple(_TURBOQUANT),
    limits=[lambda layer: None if layer.cache_dtype else "reads only its own formats"],
    blocks=lambda layer: Blocks((16, 32, 64, 128), exact=True),
    own_layouts=lambda layer: True,
)


def backends(table: Backends) -> Backends:
    """Let the backends that read these formats say so."""
    rows = [_TURBOQUANT_ROW]
    if row := table.rows.get("flashinfer"):
        rows.append(row._replace(caches=(*row.caches, *_NVFP4), limits=[*row.limits, _nvfp4_limit]))
    if row := table.rows.get("triton_attn"):
        rows.append(row._replace(caches=(*row.caches, _INT4)))

    def order(layer: Layer) -> Sequence[str]:
        own = layer.cache_dtype in _TURBOQUANT and layer.named_backend == "auto"
        return [_TURBOQUANT_ROW.name] if own else table.order(layer)

    return table._replace(order=order).with_rows(*rows)


def _skipped_layers(model: Model, dtype: str, listed: Sequence[str]) -> set[int]:
    count, recurrent = len(model.layers), is_recurrent(model)
    local = any(isinstance(part, Attention) and part.kind != "full" for part in model.parts)
    if words := [each for each in listed if not each.isdecimal() and each != "sliding_window"]:
        raise InputError(f"{_SKIP_FLAG} takes layers' numbers, not {words[0]!r:.40}")
    skipped = {int(each[:9]) for each in listed if each.isdecimal()} & set(range(count))
    if dtype in _TURBOQUANT and not recurrent:  # The outer layers are the most sensitive.
        edge = min(_BOUNDARY_LAYERS, count // 2)
        skipped |= {*range(edge), *range(count - edge, count)}
    if (local and (listed or dtype in _TURBOQUANT)) or (skipped and recurrent):
        raise UnsupportedError(
            f"a {dtype} cache for only some layers is not modelled beside windows or states"
        )
    return skipped


def lay_out_formats(caching: Caching, dtypes: Dtypes, work: Workspace) -> tuple[Kernels, BlockPool]:
    request, release, settings, _, model, *_ = caching
    if settings.speculative_config or model.has(LatentAttention) or model.has(Indexer):
        raise UnsupportedError(
            f"a {dtypes.cache} cache in this form is not modelled with speculation, or for latent "
            "or sparse attention"
        )
    skipped = _skipped_layers(model, dtypes.cache, settings.kv_cache_dtype_skip_layers)
    kernels = choose_kernels(model, None, dtypes, settings, release, request.card, work)
    stages = [
        {slot: _packed(cache, slot, caching, dtypes.cache) for slot, cache in stage.items()}
        for stage in caching.stages(model, dtypes, kernels)
    ]
    if skipped:
        whole = dtypes._replace(cache=dtypes.model)
        plain = choose_kernels(model, None, whole, settings, release, request.card, work)
        unquantized = caching.stages(model, whole, plain)
        # The first layer's backend says how large a quantized page is, even if it cannot pack one.
        packs = 0 not in skipped or plain.names == kernels.names
        wide = next(iter(unquantized[0].values())).unit_bytes
        narrow = (
            next(iter(stages[0].values())).unit_bytes if packs else wide // dtypes.element_bytes
        )
        least = min(
            size
            for _, blocks in (plain if 0 in skipped else kernels).blocks
            for size in blocks.sizes
        )
        kernels = together(kernels, plain, settings, release)
        tokens = round_up(ceil_div(wide * least, narrow), kernels.block_size)
        kernels = kernels._replace(block_size=tokens)
        for stage, other in zip(stages, unquantized, strict=True):
            stage.update({slot: cache for slot, cache in other.items() if slot[0] in skipped})
    if dtypes.cache in _TURBOQUANT:
        splits = max(kernels.workspace_bytes, _split_bytes(caching))
        kernels = kernels._replace(workspace_bytes=splits)
    return kernels, caching.pool(stages, caching.paging(kernels))


def _split_bytes(caching: Caching) -> int:
    """TurboQuant decodes a context in parts, and keeps a float32 result for each."""
    parts = (part for part in caching.model.parts if isinstance(part, Attention))
    width = max(part.heads * (part.head_dim + 1) for part in parts) // caching.parallel.split.ranks
    return 4 * caching.batch.sequences * _TURBOQUANT_SPLITS * width


def _packed(cache: LayerCache, slot: Slot, caching: Caching, dtype: str) -> LayerCache:
    part = next(
        (each for each in caching.model.layers[slot[0]] if isinstance(each, Attention)), None
    )
    if cache.kind == "recurrent" or part is None or not (nbytes := _head_bytes(dtype, part)):
        return cache
    heads = caching.parallel.split.share_or_copy(part.kv_heads, "key-value heads")
    return attrs.evolve(cache, unit_bytes=heads * nbytes)
