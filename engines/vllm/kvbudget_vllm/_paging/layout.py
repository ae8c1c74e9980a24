"""From a model's layers to the groups and pages of its cache."""

from collections.abc import Mapping, Sequence

import attrs

from kvbudget.cards import Card
from kvbudget.models import (
    CompressedAttention,
    GatedDeltaNet,
    Indexer,
    LatentAttention,
    Mamba2,
    Model,
    RecurrentState,
    Split,
    TokenCache,
    shards,
)
from kvbudget_vllm._attention.choice import Kernels
from kvbudget_vllm._dtypes import ELEMENT_BYTES, Dtypes
from kvbudget_vllm._paging import sparse
from kvbudget_vllm._paging.groups import LayerCache, Paging, Slot, group_layers, widest_share
from kvbudget_vllm._paging.pool import NULL_BLOCKS, BlockPool
from kvbudget_vllm._quirks import has_layers
from kvbudget_vllm._release import Release
from kvbudget_vllm._settings import Settings
from kvbudget_vllm._variables import Variables

_DELTA_NET_CHUNK = 64
_LATENT_HYBRID_BLOCK = 128
_HEAD_SCALE_BYTES = 8

StageCaches = Mapping[Slot, LayerCache]


def stage_caches(
    model: Model, split: Split, dtypes: Dtypes, stages: Sequence[range], kernels: Kernels
) -> list[StageCaches]:
    """Every cache of every layer, on one rank of each pipeline stage."""
    shares = shards(model, split)
    sized = {
        layer: [
            _in_bytes(cache, part, layer, dtypes, kernels)
            for part in layer
            for cache in shares[part].caches
        ]
        for layer in dict.fromkeys(model.layers)
    }
    return [
        {
            (index, number): cache
            for index in stage
            for number, cache in enumerate(sized[model.layers[index]])
        }
        for stage in stages
    ]


def _in_bytes(
    cache: TokenCache | RecurrentState,
    part: object,
    layer: Sequence[object],
    dtypes: Dtypes,
    kernels: Kernels,
) -> LayerCache:
    if isinstance(cache, RecurrentState):
        convolution = cache.convolution * ELEMENT_BYTES[dtypes.convolution]
        nbytes = convolution + cache.state * ELEMENT_BYTES[dtypes.state]
        return LayerCache(kind="recurrent", unit_bytes=nbytes, convolution_bytes=convolution)
    if compressed := next((each for each in layer if isinstance(each, CompressedAttention)), None):
        return sparse.compressed_cache(cache, dtypes, packed=kernels.blocks_of(compressed).packed)
    if isinstance(part, Indexer):
        return sparse.index_cache(cache, dtypes.indexer, scaled=part.query_rank is not None)
    blocks = kernels.blocks_of(part)
    nbytes = cache.elements * ELEMENT_BYTES.get(dtypes.cache, 1)
    if blocks.packed:
        nbytes = sparse.packed_latent_bytes(dtypes.cache)
    if dtypes.cache.endswith("per_token_head"):
        nbytes += cache.heads * _HEAD_SCALE_BYTES
    sizes = blocks.sizes if blocks.exact and cache.kind == "sliding" else ()
    return LayerCache(
        kind=cache.kind,
        span=cache.span,
        unit_bytes=nbytes,
        kernel_blocks=sizes,
        paddable=not isinstance(part, LatentAttention),
    )


def _unaligned(caches: StageCaches, block_size: int) -> StageCaches:
    """On a stage without attention, recurrent layers keep the block size that they began with."""
    if any(cache.kind != "recurrent" for cache in caches.values()):
        return caches
    return {slot: attrs.evolve(cache, span=block_size) for slot, cache in caches.items()}


def choose_paging(
    model: Model,
    settings: Settings,
    variables: Variables,
    release: Release,
    card: Card,
    block_size: int,
    length: int,
) -> Paging:
    chunks_apart = variables.vllm_allow_chunked_local_attn_with_hybrid_kv_cache
    hybrid = chunks_apart or not has_layers(model, "chunked")
    paging = Paging(
        block_size=block_size,
        hybrid=hybrid and not settings.disable_hybrid_kv_cache_manager,
        packed=model.has(CompressedAttention),
        window_blocks_divide=release.window_blocks_divide,
    )
    delta_net = next((part for part in model.parts if isinstance(part, GatedDeltaNet)), None)
    if not (delta_net or model.has(Mamba2)):
        return paging
    if release.states_fill_keys:
        # It keeps the user's block size for these models, if that is larger.
        paging = attrs.evolve(paging, states_fill_keys=True, block_size=settings.block_size or 1)
        if settings.enable_prefix_caching:
            return attrs.evolve(paging, state_blocks=2)
        return attrs.evolve(paging, state_span=length)
    if model.has(LatentAttention):
        paging = attrs.evolve(paging, block_size=max(block_size, _LATENT_HYBRID_BLOCK))
    if not settings.caches_prefixes:
        return attrs.evolve(paging, state_span=length)
    # With prefix caching a request holds its state, the one before, and perhaps a checkpoint.
    checkpoints = not delta_net or release.checkpoints_delta_nets(card, delta_net)
    alignment = _DELTA_NET_CHUNK if delta_net and checkpoints else 1
    return attrs.evolve(paging, state_blocks=2 + checkpoints, state_alignment=alignment)


def lay_out_pool(
    model: Model,
    stages: Sequence[StageCaches],
    paging: Paging,
    settings: Settings,
    release: Release,
    batch_tokens: int,
) -> BlockPool:
    if settings.caches_prefixes and not (release.aligns_all_stages or paging.states_fill_keys):
        stages = [_unaligned(stage, paging.block_size) for stage in stages]
    shared = release.groups_share_memory(model)
    return BlockPool(
        groups=group_layers({slot: each for on in stages for slot, each in on.items()}, paging),
        stages=tuple(stages),
        # A worker finds its share by grouping its own layers alone.
        usable_shares=[1 if shared else widest_share(group_layers(on, paging)) for on in stages],
        in_flight_tokens=release.batches_in_flight(settings) * batch_tokens,
        reserved_blocks=NULL_BLOCKS * release.counts_null_block,
        packed=paging.packed,
    )
