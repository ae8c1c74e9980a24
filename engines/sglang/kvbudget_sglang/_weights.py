"""What SGLang's loader leaves on each rank."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import attrs

from kvbudget import InputError, MiB
from kvbudget.models import (
    Experts,
    LatentAttention,
    Model,
    Quantization,
    Section,
    Shard,
    Split,
    Weights,
    count_weights,
    vocab_rows,
)
from kvbudget.models.drafts import Draft
from kvbudget.planning import Figure, Request
from kvbudget.planning.toolkit import around
from kvbudget_sglang._attention import element_bytes
from kvbudget_sglang._deployment import Deployment
from kvbudget_sglang._model import Loaded

_VOCAB_MULTIPLE = 64
_FLOAT32 = 4
# With data-parallel attention, these split their embedding over all ranks, and those not at all.
_EMBEDDING_OVER_ALL = ("llama", "mistral", "mixtral")
_EMBEDDING_WHOLE = ("deepseek_v4", "qwen3_5_text", "qwen3_5_moe_text")


class Part(Protocol):
    def shard(self, hidden: int, split: Split) -> Shard: ...


class Placement(NamedTuple):
    """How many ranks split each sort of weight. No ``tower_ranks`` means that it is left out."""

    ranks: int
    attention_ranks: int
    embedding_ranks: int
    head_ranks: int
    dense_ranks: int
    shared_expert_ranks: int
    expert_ranks: int
    tower_ranks: int
    element_bytes: int
    expert_tile: tuple[int, int]
    widens_experts: bool
    pads_blocks: bool


class RankWeights(NamedTuple):
    """``borrowed_bytes`` are a draft's copies of its target's tables, which it frees later."""

    figure: Figure
    stage_bytes: tuple[int, ...]
    borrowed_bytes: int
    mismatch: str | None


@attrs.frozen(kw_only=True, eq=False, repr=False)
class _Placed:
    """A part that is split in its own way, except where its whole size is asked for."""

    whole: Part
    held: Part
    split: Split

    def shard(self, hidden: int, split: Split) -> Shard:
        if split == Split():
            return self.whole.shard(hidden, split)
        return self.held.shard(hidden, self.split)


def weights_on_rank(request: Request, deployment: Deployment) -> RankWeights:
    """The heaviest stage's, since every rank is sized by the least that any has free."""
    loaded, where, speculation = deployment.loaded, _placement(deployment), deployment.speculation
    stages, mismatch = request.reuse(_stage_bytes, loaded, where, deployment.stages)
    nbytes, borrowed = max(stages), 0
    if speculation and speculation.draft:
        own, borrowed = request.reuse(_draft_bytes, speculation.draft, loaded, where)
        borrowed *= not deployment.release.draft_shares_early
        nbytes += own + borrowed
    # Kernels repack quantized weights, each in its own way.
    error = nbytes * (0.015 if loaded.quantization else 0.002)
    figure = around(nbytes + request.correction_bytes, error, 2 * error + 128 * MiB)
    return RankWeights(figure, stages, borrowed, mismatch)


def _placement(deployment: Deployment) -> Placement:
    settings, family = deployment.settings, deployment.loaded.model.family_name
    ranks, within_group = settings.tp_size, deployment.attention_ranks
    dispatched = settings.moe_a2a_backend != "none"
    embedding = ranks if family in _EMBEDDING_OVER_ALL else within_group
    tower = 1 if settings.mm_enable_dp_encoder else within_group
    tile, widens = _mxfp4_kernels(deployment)
    return Placement(
        ranks=ranks,
        attention_ranks=within_group,
        embedding_ranks=1 if within_group < ranks and family in _EMBEDDING_WHOLE else embedding,
        head_ranks=within_group if settings.enable_dp_lm_head else ranks,
        dense_ranks=settings.moe_dense_tp_size or ranks,
        shared_expert_ranks=1 if dispatched or deployment.variables.whole_shared_experts else ranks,
        expert_ranks=ranks if dispatched else settings.ep_size,
        tower_ranks=tower if deployment.vision.loads_tower else 0,
        element_bytes=element_bytes(deployment.dtype),
        expert_tile=tile,
        widens_experts=widens,
        pads_blocks=deployment.hardware.amd and deployment.variables.aiter,
    )


def _mxfp4_kernels(deployment: Deployment) -> tuple[tuple[int, int], bool]:
    """The tile to which MXFP4 experts are padded, and whether they are widened to 16 bits."""
    quantization, hardware = deployment.loaded.quantization, deployment.hardware
    if not (quantization and quantization.name == "mxfp4"):
        return (1, 1), False
    runner = deployment.settings.moe_runner_backend
    if runner == "marlin" or (runner == "auto" and hardware.hopper):
        return (256, 128), False
    if runner == "flashinfer_mxfp4" or (runner == "auto" and hardware.blackwell):
        return (128, 128), False
    if hardware.amd and deployment.variables.aiter:
        return (256, 256), False
    return (1, 64), runner in ("auto", "triton")


def _stage_bytes(
    loaded: Loaded, where: Placement, stages: tuple[range, ...]
) -> tuple[tuple[int, ...], str | None]:
    model = loaded.model
    quantization, checkpoint = loaded.quantization, loaded.files.checkpoint
    if where.widens_experts:
        quantization = checkpoint = None
    weights = _counted(model, quantization, where, checkpoint)

    def held(sections: Iterable[Section], ranks: int) -> int:
        return sum(weights.on_rank(sections, _split(where, ranks)))

    sizes = [held(stage, where.attention_ranks) + _buffers(model, stage, where) for stage in stages]
    sizes[0] += held(["embedding"], where.embedding_ranks)
    sizes[0] += held(["tower"], where.attention_ranks) if where.tower_ranks else 0
    if len(stages) > 1 or not model.tied:
        sizes[-1] += held(["head"], where.head_ranks)
    return tuple(sizes), weights.mismatch


def _draft_bytes(draft: Draft, target: Loaded, where: Placement) -> tuple[int, int]:
    """What a draft keeps, and what it loads only to replace with its target's."""
    model, layers = draft.model, range(len(draft.model.layers))
    weights = _counted(model, draft.quantization, where)
    own = sum(weights.on_rank(layers, _split(where, where.attention_ranks)))
    own += _buffers(model, layers, where)
    row_bytes = model.hidden * where.element_bytes
    embedding = row_bytes * vocab_rows(target.model, _split(where, where.embedding_ranks))
    head = row_bytes * vocab_rows(model, _split(where, where.head_ranks))
    kept = embedding * bool(draft.own_embedding) + head * (draft.own_head is not False)
    return own + kept, embedding + head - kept


def _split(where: Placement, ranks: int) -> Split:
    return Split(ranks, where.tower_ranks or 1, vocab_multiple=_VOCAB_MULTIPLE)


def _counted(
    model: Model,
    quantization: Quantization | None,
    where: Placement,
    checkpoint: Any = None,
) -> Weights:
    """The model's own weights are counted first, as that compares them with the checkpoint."""
    weights = count_weights(model, where.element_bytes, quantization, checkpoint)
    if where.pads_blocks and where.expert_tile == (1, 1) and _expert_block(weights) > 1:
        where = where._replace(expert_tile=(1, _expert_block(weights)))
    parts = {part: _placed(part, model.hidden, where) for part in model.parts}
    layers = {layer: tuple(parts[part] for part in layer) for layer in set(model.layers)}
    placed = attrs.evolve(
        model, parts=tuple(parts.values()), layers=tuple(layers[each] for each in model.layers)
    )
    _check_blocks(weights, where)
    return attrs.evolve(weights, model=placed)


def _placed(part: Part, hidden: int, where: Placement) -> Part:
    """Attention is split within its group of ranks, and MLPs and experts over all groups."""
    if isinstance(part, Experts):
        slices = where.ranks // where.expert_ranks
        if part.count % where.expert_ranks:
            raise InputError(f"--ep-size {where.expert_ranks} does not divide {part.count} experts")
        if slices == 1:
            split = Split(where.ranks, expert_parallel=True, expert_tile=where.expert_tile)
            return _Placed(whole=part, held=part, split=split)
        held = attrs.evolve(part, count=part.count // where.expert_ranks)
        split = Split(slices, expert_tile=where.expert_tile)
        return _Placed(whole=part, held=held, split=split)
    names = [matrix.name for matrix in part.shard(hidden, Split()).matrices]
    if not any(name.endswith("up_proj") for name in names):
        return part
    ranks = where.shared_expert_ranks if "shared" in names[0] else where.dense_ranks
    return _Placed(whole=part, held=part, split=Split(ranks))


def _expert_block(weights: Weights) -> int:
    """The side of the squares in which FP8 experts are scaled, or 1."""
    quantization, layers = weights.quantization, weights.model.layers
    for index in reversed(range(len(layers))):
        for part in layers[index]:
            if quantization and isinstance(part, Experts):
                chosen = quantization.format_of(index, f"{part.name}.0.up_proj")
                return chosen.tile_outputs if chosen else 1
    return 1


def _check_blocks(weights: Weights, where: Placement) -> None:
    block, slices = _expert_block(weights), where.ranks // where.expert_ranks
    if where.pads_blocks or 1 in (block, slices):
        return
    for part in weights.model.parts:
        if isinstance(part, Experts) and part.width % (slices * block):
            raise InputError(
                f"{slices} ranks cannot split experts of {part.width} channels into whole FP8 "
                f"blocks of {block}; add --ep-size {where.ranks}"
            )


def _buffers(model: Model, layers: range, where: Placement) -> int:
    """The rotary table, and the copy of latent attention's expansion that decoding absorbs."""
    absorbed = sum(
        part.heads * part.latent_rank * (part.nope_dim + part.value_dim)
        for index in layers
        for part in model.layers[index]
        if type(part) is LatentAttention
    )
    return (
        model.rotary_elements * _FLOAT32 + absorbed * where.element_bytes // where.attention_ranks
    )
