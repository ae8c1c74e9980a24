"""What attention and recurrent kernels take beside a layer's own temporaries. Sizes are bytes."""

from collections.abc import Iterator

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
from kvbudget_vllm._dtypes import ELEMENT_BYTES
from kvbudget_vllm._features import Features
from kvbudget_vllm._hardware import cuda_major
from kvbudget_vllm._loading import contexts_gathered, shared_workspace
from kvbudget_vllm._startup import Scratch

_FLOAT32_BYTES = _INDEX_BYTES = 4
_MOST_CONTEXT_TOKENS = 64 * 1024
_INDEXER_LOGITS_BYTES, _MOST_DECODE_LOGITS_BYTES = 512 * MiB, 2048 * MiB
_GATHERED_PROMPTS = 4
_MAMBA_CHUNK, _DELTA_CHUNK = 128, 64
_FLASHMLA_HEADS = 64  # It pads a rank's heads to a multiple of this.
_INDEXED_BLOCK = 128
_FLASH_SPLITS = 32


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
        max(one.stranded for one in each),
        max(one.context for one in each),
        shared_workspace(features),
    )


def _of_part(features: Features, part: object, prompts: int) -> Scratch:
    tokens, ranks = features.batch.tokens, features.parallel.split.ranks
    column = tokens * features.dtypes.element_bytes
    if isinstance(part, Indexer) and part.query_rank and features.card.platform != "ascend":
        return _indexer(features, part)
    if isinstance(part, CompressedAttention):
        rows = features.context.length // part.stride * (part.stride > 1) + part.window + tokens
        gathered = _GATHERED_PROMPTS * rows * part.value_dim * features.dtypes.element_bytes
        chosen = tokens * (part.top_k + part.window) * _INDEX_BYTES
        return Scratch(gathered + chosen, warmed=_absorbed(features, part, prompts))
    if isinstance(part, LatentAttention) and part.top_k:
        return Scratch(warmed=_absorbed(features, part, prompts))
    if isinstance(part, LatentAttention) and cuda_major(features.card) not in (9, None):
        # Hopper's kernels decode a short prompt; others also build its context's keys and output.
        row = part.heads // ranks * (2 * part.nope_dim + part.rope_dim + 2 * part.value_dim)
        nbytes = context_tokens(features) * row * features.dtypes.element_bytes
        return Scratch(context=nbytes)
    if isinstance(part, Mamba2):  # Every chunk has a state before and after it is passed on.
        chunks = tokens // _MAMBA_CHUNK + prompts
        states = chunks * part.heads // ranks * part.head_dim * part.state_size
        passed = states * ELEMENT_BYTES[features.dtypes.state]
        return Scratch(warmed=(states * _FLOAT32_BYTES, passed), stranded=passed)
    if isinstance(part, Attention) and part.top_k and cuda_major(features.card) == 10:
        # Each of the chosen blocks gives an output of its own, which are then combined.
        width = part.heads // ranks * part.value_dim
        return Scratch(warmed=(part.top_k // _INDEXED_BLOCK * width * column,))
    if isinstance(part, GatedDeltaNet):
        return _delta_net(features, part, prompts)
    return Scratch()


def _absorbed(features: Features, part: LatentAttention, prompts: int) -> tuple[int, ...]:
    """Sparse kernels take queries and give outputs as wide as the latent, beside the logits."""
    heads = part.heads // features.parallel.split.ranks
    if "flashmla_sparse" in features.kernels.names and features.dtypes.quantized_cache:
        heads = 0  # They are then in its workspace, or are made for a few tokens at a time.
    elif any("flashmla" in name for name in features.kernels.names):
        heads = round_up(heads, _FLASHMLA_HEADS)
    elif isinstance(part, CompressedAttention):  # Its own are that wide already.
        heads = 0
    width = heads * (part.latent_rank + part.rope_dim)
    nbytes = features.batch.tokens * width * features.dtypes.element_bytes
    indexers = (each for each in features.model.parts if isinstance(each, Indexer))
    logits = max((_decode_logits(features, each, prompts) for each in indexers), default=0)
    return nbytes, nbytes, logits


def _indexer(features: Features, part: Indexer) -> Scratch:
    """It gathers a prefill's keys, and scores a decode batch against the longest context."""
    length = features.context.length
    contexts = 8 * contexts_gathered(length)
    logits = _decode_logits(features, part, features.decode_rows)
    keys = contexts * length // part.stride * (part.head_dim + _FLOAT32_BYTES)
    if features.card.platform == "rocm":
        return Scratch(max(keys, logits), _INDEXER_LOGITS_BYTES)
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
        return Scratch(warmed=(column,) * 4)
    # Triton's kernels keep a state for each chunk, in the model's dtype.
    chunks = features.batch.tokens // _DELTA_CHUNK + prompts
    return Scratch(
        warmed=(chunks * state // 2, *[prompts * state] * 2, *[column] * 16),
        stranded=8 * column * (prompts > 2),
    )


def late_buffers(features: Features) -> Iterator[int]:
    """What is made with the cache, and so after the profile run."""
    model, length, sequences = features.model, features.context.length, features.batch.sequences
    for group in features.pool.groups:  # A block table is staged in a second one.
        yield 2 * sequences * ceil_div(length, group.block_size) * _INDEX_BYTES
    if not (features.compilation.captures or features.sizing.extensible):
        yield features.kernels.workspace_bytes  # Otherwise it counts with the graphs.
    latent = next((part for part in model.parts if isinstance(part, LatentAttention)), None)
    drafts = bool(features.speculation and features.speculation.draft)
    if latent and not isinstance(latent, CompressedAttention):
        width = latent.latent_rank + latent.rope_dim
        yield (
            context_tokens(features)
            * width
            * features.dtypes.element_bytes
            * (1 + bool(latent.top_k) + drafts)
        )
    if model.has(CompressedAttention):  # The most compressed layers list all that they have.
        yield 2 * features.batch.tokens * ceil_div(length, 128) * _INDEX_BYTES
    indexer = next((part for part in model.parts if isinstance(part, Indexer)), None)
    if indexer and not indexer.query_rank and cuda_major(features.card) == 10:
        heads = max(1, indexer.heads // features.parallel.split.ranks)
        yield features.batch.tokens * heads * ceil_div(length, _INDEXED_BLOCK) * _FLOAT32_BYTES
    elif indexer and indexer.query_rank:
        yield features.decode_rows * ceil_div(length, features.kernels.block_size) * _INDEX_BYTES


def in_graphs(features: Features, rows: int) -> int:
    """What attention takes in a graph that decodes so many rows."""
    indexers = (part for part in features.model.parts if isinstance(part, Indexer))
    logits = (_decode_logits(features, part, rows) for part in indexers if part.query_rank)
    return max(logits, default=0) + _split_outputs(features, rows)


def _split_outputs(features: Features, rows: int) -> int:
    """In a graph, FlashAttention 3 splits every row's context in as many parts as it may."""
    names = features.kernels.names
    splits = cuda_major(features.card) == 9 and not features.dtypes.quantized_cache
    if not (splits and any("flash_attn" in name for name in names)):
        return 0
    widths = [
        part.heads * (part.value_dim if isinstance(part, Attention) else part.latent_rank)
        for part in features.model.parts
        if isinstance(part, Attention | LatentAttention)
    ]
    return _FLASH_SPLITS * rows * max(widths) // features.parallel.split.ranks * _FLOAT32_BYTES
