"""What loading a model allocates beside its parameters, all of which vLLM counts as weights."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from kvbudget import MiB
from kvbudget.cards import Card
from kvbudget.models import (
    Attention,
    CompressedAttention,
    DeltaAttention,
    Experts,
    Indexer,
    LatentAttention,
    Model,
    round_up,
)
from kvbudget_vllm._hardware import cuda_major
from kvbudget_vllm._quirks import has_layers, has_rotary_table, residual_streams

if TYPE_CHECKING:
    from kvbudget_vllm._features import Features

_UNSPLIT_BYTES, _SEGMENT_MULTIPLE = 21 * MiB, 2 * MiB
_MOST_SPARE_BYTES = 20 * MiB
_FLOAT32_BYTES = _INDEX_BYTES = 4
_KDA_TILE, _KDA_TILE_BYTES = 16, 13824
_CUTLASS_WORKSPACE_BYTES = 128 * MiB


def as_allocated(sizes: Iterable[int], card: Card) -> list[int]:
    """While it loads, vLLM has the allocator leave large segments whole."""
    whole = card.platform in ("cuda", "rocm")
    return [
        round_up(size, _SEGMENT_MULTIPLE) if whole and size >= _UNSPLIT_BYTES else size
        for size in sizes
    ]


def allocations(features: "Features", layers: range, parameters: Sequence[int]) -> tuple[int, ...]:
    """What a rank with these layers and tensors is left holding.

    A tensor takes all of a slightly larger segment that was freed, as those are in which the rotary
    table was computed.
    """
    sizes = as_allocated([*parameters, *_buffers(features, layers)], features.card)
    if features.card.platform not in ("cuda", "rocm"):
        return tuple(sizes)
    # Of several tables, the widest leaves the segments that matter.
    widths = {part.head_dim for part in features.model.parts if isinstance(part, Attention)} or {1}
    table = features.model.rotary_elements * max(widths) // sum(widths)
    table *= _FLOAT32_BYTES * _keeps_angles(features)
    freed = [size for size in (*[table // 2] * 3, table) if size >= _UNSPLIT_BYTES]
    for place, size in enumerate(parameters if freed else ()):
        near = [each for each in freed if 0 <= each - size < _MOST_SPARE_BYTES]
        if near and size >= _UNSPLIT_BYTES:
            sizes[place] = freed.pop(freed.index(near[0]))
    return tuple(sizes)


def _buffers(features: "Features", layers: range) -> Iterator[int]:
    """The bytes of each, on a rank that holds these layers."""
    model, batch = features.model, features.batch
    if _keeps_angles(features):
        yield from _rotary_tables(model, layers, features.dtypes.element_bytes)
    yield from _expanded_projections(features, layers)
    yield shared_workspace(features)
    tries_cutlass = features.settings.attention_backend in ("auto", "cutlass_mla")
    if tries_cutlass and _latent_on_blackwell(features):  # Importing it makes its workspace.
        yield _CUTLASS_WORKSPACE_BYTES
    if features.card.platform == "ascend" and model.has(Indexer):  # Sines and cosines, repeated.
        yield from [model.rotary_elements * features.dtypes.element_bytes] * 2
    if features.dtypes.cache.startswith("nvfp4") and "flashinfer" in features.kernels.names:
        # That kernel's output is fp8, for which each layer has a buffer.
        parts = (part for at in layers for part in model.layers[at] if isinstance(part, Attention))
        ranks = features.parallel.split.ranks
        yield from (batch.tokens * part.heads // ranks * part.head_dim for part in parts)
    if model.family_name == "gpt_oss" and features.weights.quantization:
        yield from [_widened_experts(features)] * len(layers)
    yield from _sparse_buffers(features, layers)


def shared_workspace(features: "Features") -> int:
    """What layers reserve, as they are made, of the workspace that all kernels share."""
    parts = features.model.parts
    sizes = [_delta_workspace(features, part) for part in parts if isinstance(part, DeltaAttention)]
    if "flashmla_sparse" in features.kernels.names:
        sizes.append(_flashmla_workspace(features))
    if part := _latent_on_blackwell(features):
        chosen = (features.settings.attention_config or {}).get("mla_prefill_backend")
        usual = "trtllm_ragged" if part.value_dim == 256 else "flash_attn"
        if str(chosen or usual).lower() in ("trtllm_ragged", "flashinfer"):
            sizes.append(features.variables.vllm_flashinfer_workspace_buffer_size)
    return max(sizes, default=0)


def _latent_on_blackwell(features: "Features") -> LatentAttention | None:
    if cuda_major(features.card) != 10 or features.model.has(CompressedAttention):
        return None
    return next((part for part in features.model.parts if isinstance(part, LatentAttention)), None)


def _sparse_buffers(features: "Features", layers: range) -> Iterator[int]:
    """The tokens that indexers choose: for a batch, and again for each indexer's decode step."""
    model, batch, speculation = features.model, features.batch, features.speculation
    draft = speculation and speculation.draft and speculation.draft.model
    own_draft = draft if draft and layers.stop == len(model.layers) else None
    top_k = max(
        (part.top_k for part in model.parts if isinstance(part, LatentAttention)), default=0
    )
    yield _INDEX_BYTES * top_k * batch.tokens
    if model.has(CompressedAttention):
        if own_draft and speculation and speculation.method == "mtp":  # It is handed every stream.
            streams = residual_streams(model)
            yield batch.tokens * streams * model.hidden * features.dtypes.element_bytes
        return
    held = model.layers[layers.start : layers.stop]
    if own_draft and own_draft.has(Indexer):
        held += own_draft.layers
        yield _INDEX_BYTES * top_k * batch.tokens
    indexers = (part for layer in held for part in layer if isinstance(part, Indexer))
    yield from (_INDEX_BYTES * top_k * (features.decode_rows + 1) for _ in indexers)


def _keeps_angles(features: "Features") -> bool:
    """Transformers' classes compute them at each step."""
    return features.built.native and has_rotary_table(features.model)


def _rotary_tables(model: Model, layers: range, element_bytes: int) -> list[int]:
    if model.has(CompressedAttention):  # Compressed layers turn at another rate.
        positions = model.config.size("max_position_embeddings")
        held = (part for index in layers for part in model.layers[index])
        parts = [part for part in held if isinstance(part, CompressedAttention)]
        widths = {part.stride > 1: part.rope_dim for part in parts}
        return [positions * width * _FLOAT32_BYTES for width in widths.values()]
    if model.family_name == "gpt_oss":
        return [model.rotary_elements * _FLOAT32_BYTES]
    # An indexer that pairs its channels in another way than attention has a table of its own.
    apart = model.has(Indexer) and model.has(LatentAttention)
    apart &= not model.config.flag("indexer_rope_interleave")
    # Gemma 3's windowed layers turn at another rate.
    apart |= model.family_name == "gemma3_text" and has_layers(model, "full")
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


def latent_copies(features: "Features", layers: range) -> Iterator[int]:
    """vllm-ascend keeps latent attention's unquantized input projections a second time."""
    model, split = features.model, features.parallel.split
    for part in (part for index in layers for part in model.layers[index]):
        if isinstance(part, LatentAttention) and not part.top_k:
            *inputs, expansion, _ = part.shard(model.hidden, split).matrices
            fuses = part.query_rank and not features.weights.quantization
            for matrix in (expansion, *(inputs if fuses else ())):
                yield matrix.outputs * matrix.inputs * features.dtypes.element_bytes


def _widened_experts(features: "Features") -> int:
    """gpt-oss's kernels but Marlin take biases in float32. On Hopper, Triton pads scales."""
    part = next(part for part in features.model.parts if isinstance(part, Experts))
    extra = 0
    for matrix in part.shard(features.model.hidden, features.parallel.split).matrices:
        extra += 2 * matrix.copies * matrix.outputs * (features.experts.name != "marlin")
        if features.experts.name == "triton" and cuda_major(features.card) == 9:
            padded = round_up(matrix.outputs, 256) * round_up(matrix.inputs, 128)
            scales = (
                matrix.copies * size // 32 for size in (matrix.outputs * matrix.inputs, padded)
            )
            before, after = as_allocated(scales, features.card)
            extra += after - before
    return extra


def _delta_workspace(features: "Features", part: DeltaAttention) -> int:
    heads, batch = part.value_heads // features.parallel.split.ranks, features.batch
    states = batch.sequences * heads * part.key_dim * part.value_dim * _FLOAT32_BYTES
    if not (part.full_rank_gate and cuda_major(features.card) in (9, 10, 12)):
        return states * features.settings.caches_prefixes  # Triton's checkpoints.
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
