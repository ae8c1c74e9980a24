"""What loading a model allocates beside its parameters, all of which vLLM counts as weights."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from kvbudget import MiB
from kvbudget.cards import Card
from kvbudget.models import (
    CompressedAttention,
    DeltaAttention,
    Indexer,
    LatentAttention,
    Model,
    round_up,
)
from kvbudget_vllm._hardware import cuda_major

if TYPE_CHECKING:
    from kvbudget_vllm._features import Features

_UNSPLIT_BYTES, _SEGMENT_MULTIPLE = 21 * MiB, 2 * MiB
_FLOAT32_BYTES = _INDEX_BYTES = 4
_KDA_TILE, _KDA_TILE_BYTES = 16, 13824
# These backends make their workspaces with the layers.
_EARLY_WORKSPACES = {
    "cutlass_mla": 128 * MiB,
    "flash_attn_mla_sparse_fa4": 128 * MiB,
    "flashinfer_mla": 128 * MiB,
    "flashinfer_mla_sparse": (128 + 394) * MiB,
}


def as_allocated(sizes: Iterable[int], card: Card) -> tuple[int, ...]:
    """While it loads, vLLM has the allocator leave large segments whole."""
    if card.platform not in ("cuda", "rocm"):
        return tuple(sizes)
    return tuple(
        round_up(size, _SEGMENT_MULTIPLE) if size >= _UNSPLIT_BYTES else size for size in sizes
    )


def buffers(features: "Features", layers: range) -> Iterator[int]:
    """The bytes of each, on a rank that holds these layers."""
    model, batch = features.model, features.batch
    if features.built.native:  # Transformers' classes compute their angles at each step.
        yield from _rotary_tables(model, features.dtypes.element_bytes)
    yield from _expanded_projections(features, layers)
    yield from (_EARLY_WORKSPACES.get(name, 0) for name in features.kernels.names)
    if "flashmla_sparse" in features.kernels.names:
        yield _flashmla_workspace(features)
    for part in model.parts:
        if isinstance(part, DeltaAttention):
            yield _delta_workspace(features, part)
    top_k = max(
        (part.top_k for part in model.parts if isinstance(part, LatentAttention)), default=0
    )
    yield _INDEX_BYTES * top_k * batch.tokens
    if not model.has(CompressedAttention):
        indexers = (part for at in layers for part in model.layers[at] if isinstance(part, Indexer))
        yield from (_INDEX_BYTES * top_k * (batch.sequences + 1) for _ in indexers)


def _rotary_tables(model: Model, element_bytes: int) -> list[int]:
    if model.has(CompressedAttention):  # Compressed layers turn at another rate.
        positions = model.config.size("max_position_embeddings")
        parts = [part for part in model.parts if isinstance(part, CompressedAttention)]
        widths = {part.stride > 1: part.rope_dim for part in parts}
        return [positions * width * _FLOAT32_BYTES for width in widths.values()]
    if model.family_name == "gpt_oss":
        return [model.rotary_elements * _FLOAT32_BYTES]
    # An indexer that pairs its channels in another way than attention has a table of its own.
    apart = model.has(Indexer) and model.has(LatentAttention)
    apart &= not model.config.flag("indexer_rope_interleave")
    return [model.rotary_elements * element_bytes] * (1 + apart)


def _expanded_projections(features: "Features", layers: range) -> Iterator[int]:
    """Decoding needs latent attention's up-projection unquantized."""
    model, quantization = features.model, features.weights.quantization
    if not quantization or model.has(CompressedAttention):
        return
    for index in layers:
        for part in model.layers[index]:
            if isinstance(part, LatentAttention) and quantization.format_of(
                index, "self_attn.kv_b_proj"
            ):
                heads = part.heads // features.parallel.split.ranks
                elements = heads * part.latent_rank * (part.nope_dim + part.value_dim)
                yield elements * features.dtypes.element_bytes


def _delta_workspace(features: "Features", part: DeltaAttention) -> int:
    heads, batch = part.value_heads // features.parallel.split.ranks, features.batch
    states = batch.sequences * heads * part.key_dim * part.value_dim * _FLOAT32_BYTES
    if not (part.full_rank_gate and cuda_major(features.card) in (9, 10, 12)):
        return states
    # FlashKDA keeps each sequence's final state and a checkpoint, its output, and tiles of scratch.
    tiles = heads * (batch.tokens // _KDA_TILE + batch.sequences)
    output = batch.tokens * heads * part.value_dim * features.dtypes.element_bytes
    return 2 * states + output + tiles * _KDA_TILE_BYTES


def _flashmla_workspace(features: "Features") -> int:
    """It holds the queries, and for many heads over a packed cache also the unpacked contexts."""
    part = next(part for part in features.model.parts if isinstance(part, LatentAttention))
    heads, width = part.heads // features.parallel.split.ranks, part.latent_rank + part.rope_dim
    padded, tokens, length = round_up(heads, 64), features.batch.tokens, features.context.length
    if not features.dtypes.quantized_cache:
        return 2 * tokens * padded * width
    elements = tokens * heads * width
    if heads >= 32:
        elements += contexts_gathered(length) * length * width
        elements += tokens * (padded * (width + part.latent_rank) + heads * part.latent_rank)
    return 2 * elements


def contexts_gathered(length: int) -> int:
    """How many full contexts a sparse prefill's workspace holds."""
    return 5 if length <= 256 * 1024 else 2
