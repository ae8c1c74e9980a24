"""What attention and recurrent kernels take beside a layer's own temporaries. Sizes are bytes."""

from collections.abc import Iterator
from typing import NamedTuple

from kvbudget import MiB
from kvbudget.models import (
    Attention,
    CompressedAttention,
    DeltaAttention,
    GatedDeltaNet,
    Indexer,
    LatentAttention,
    Mamba2,
    ceil_div,
    round_up,
)
from kvbudget_vllm._features import Features
from kvbudget_vllm._hardware import cuda_major
from kvbudget_vllm._loading import contexts_gathered

_FLOAT32_BYTES = _INDEX_BYTES = 4
_MOST_CONTEXT_TOKENS = 64 * 1024
_INDEXER_LOGITS_BYTES, _MOST_DECODE_LOGITS_BYTES = 512 * MiB, 2048 * MiB
_GATHERED_PROMPTS = 4
_MAMBA_CHUNK, _DELTA_CHUNK = 128, 64
_FLASH_SPLITS = 32


class Scratch(NamedTuple):
    """Kernels share one ``workspace`` with the experts, which grows to the largest request.

    The profile run takes ``profiled`` for a moment, and the warm-up each of ``warmed`` together.
    """

    workspace: int = 0
    profiled: int = 0
    warmed: tuple[int, ...] = ()


def context_tokens(features: Features) -> int:
    """How much of its context latent attention expands at once."""
    least = 4 * features.batch.sequences * features.kernels.block_size
    return min(max(8 * features.context.length, least), _MOST_CONTEXT_TOKENS)


def scratch(features: Features, *, spreads_prompts: bool) -> Scratch:
    """With ``spreads_prompts``, the warm-up has a prompt in each of the batch's sequences."""
    prompts = features.batch.sequences if spreads_prompts else 2
    each = [_of_part(features, part, prompts) for part in features.model.parts]
    return Scratch(
        max(one.workspace for one in each),
        max(one.profiled for one in each),
        max((one.warmed for one in each), key=sum),
    )


def _of_part(features: Features, part: object, prompts: int) -> Scratch:
    tokens, ranks = features.batch.tokens, features.parallel.split.ranks
    column = tokens * features.dtypes.element_bytes
    if isinstance(part, Indexer) and part.query_rank:
        return _indexer(features, part)
    if isinstance(part, CompressedAttention):
        rows = features.context.length // part.stride * (part.stride > 1) + part.window + tokens
        gathered = _GATHERED_PROMPTS * rows * part.value_dim * features.dtypes.element_bytes
        padded = round_up(part.heads // ranks, 64) * part.value_dim * column
        return Scratch(
            gathered + tokens * (part.top_k + part.window) * _INDEX_BYTES, 0, (padded,) * 2
        )
    if isinstance(part, Mamba2):  # Every chunk has a state before and after it is passed on.
        state = part.heads // ranks * part.head_dim * part.state_size * _FLOAT32_BYTES
        states = (tokens // _MAMBA_CHUNK + prompts) * state
        return Scratch(warmed=(states,) * (2 + (prompts > 2)))
    if isinstance(part, GatedDeltaNet):
        return _delta_net(features, part, prompts)
    return Scratch()


def _indexer(features: Features, part: Indexer) -> Scratch:
    """It gathers the keys of a prefill's contexts, and scores a decode batch against the longest."""
    length = features.context.length
    contexts = 8 * contexts_gathered(length)
    logits = _decode_logits(features, part, features.batch.sequences)
    keys = contexts * length // part.stride * (part.head_dim + _FLOAT32_BYTES)
    return Scratch(keys, max(_INDEXER_LOGITS_BYTES, logits))


def _decode_logits(features: Features, part: Indexer, rows: int) -> int:
    nbytes = rows * (features.context.length // part.stride) * _FLOAT32_BYTES
    return min(nbytes, _MOST_DECODE_LOGITS_BYTES) if cuda_major(features.card) == 10 else nbytes


def _delta_net(features: Features, part: GatedDeltaNet, prompts: int) -> Scratch:
    width = part.value_heads // features.parallel.split.ranks * part.value_dim
    state = width * part.key_dim * _FLOAT32_BYTES
    column = width * features.batch.tokens * features.dtypes.element_bytes
    fused = cuda_major(features.card) in (9, 10, 12)
    if isinstance(part, DeltaAttention) and fused and part.full_rank_gate:
        return Scratch(warmed=(prompts * state, *[column] * 7))
    if fused and not isinstance(part, DeltaAttention):
        return Scratch(warmed=(column,) * 2)
    # Triton's kernels keep a state for each chunk, in the model's dtype.
    chunks = features.batch.tokens // _DELTA_CHUNK + prompts
    return Scratch(warmed=(chunks * state // 2, *[prompts * state] * 2, *[column] * 12))


def late_buffers(features: Features) -> Iterator[int]:
    """What is made with the cache, and so after the profile run."""
    model, length, sequences = features.model, features.context.length, features.batch.sequences
    for group in features.pool.groups:  # A block table is staged in a second one.
        yield 2 * sequences * ceil_div(length, group.block_size) * _INDEX_BYTES
    latent = next((part for part in model.parts if isinstance(part, LatentAttention)), None)
    if latent and not isinstance(latent, CompressedAttention):
        width = latent.latent_rank + latent.rope_dim
        yield (
            context_tokens(features)
            * width
            * features.dtypes.element_bytes
            * (1 + bool(latent.top_k))
        )
    if model.has(Indexer):
        yield sequences * ceil_div(length, features.kernels.block_size) * _INDEX_BYTES


def in_graphs(features: Features, rows: int) -> int:
    """What attention takes in a graph that decodes so many rows."""
    indexers = (part for part in features.model.parts if isinstance(part, Indexer))
    logits = (_decode_logits(features, part, rows) for part in indexers if part.query_rank)
    return max(logits, default=0) + _split_outputs(features, rows)


def _split_outputs(features: Features, rows: int) -> int:
    """In a graph, FlashAttention 3 splits every row's context in as many parts as it may."""
    names = features.kernels.names
    if cuda_major(features.card) != 9 or not any("flash_attn" in name for name in names):
        return 0
    widths = [
        part.heads * (part.value_dim if isinstance(part, Attention) else part.latent_rank)
        for part in features.model.parts
        if isinstance(part, Attention | LatentAttention)
    ]
    return _FLASH_SPLITS * rows * max(widths) // features.parallel.split.ranks * _FLOAT32_BYTES
