"""One rank of a pipeline stage: what it loads and runs, and how its card is then divided."""

import functools
from typing import NamedTuple

import attrs

from kvbudget import MiB
from kvbudget.models import (
    CompressedAttention,
    Experts,
    Model,
    Section,
    Shard,
    Split,
    Weights,
    shards,
    vocab_rows,
)
from kvbudget.planning import Figure, Memory, Request
from kvbudget.planning.toolkit import (
    Estimates,
    added,
    check_profile,
    divide_card,
    estimate_context,
    estimate_non_torch,
    known,
)
from kvbudget_vllm import _estimates, _loading, _scratch
from kvbudget_vllm._allowances import Worker, allowances_of, with_allowances
from kvbudget_vllm._features import Features
from kvbudget_vllm._graph_memory import estimate_graph_memory
from kvbudget_vllm._graphs import compiling_is_charged
from kvbudget_vllm._paging.pool import BlockCost
from kvbudget_vllm._parallel import stage_sections
from kvbudget_vllm._release import Release
from kvbudget_vllm._settings import Settings
from kvbudget_vllm._startup import Encoding, Startup, Work, play_startup, read_profile
from kvbudget_vllm._tensors import Logits, flashinfer_sampler

_PROMPT_LOGPROB_ROWS = 1024
_EXPERT_TILE = 128  # FlashInfer's expert kernels pad a rank's share of the width up to this.
_INPUT_BYTES = 48 * MiB
_GPUS = ("cuda", "rocm")


class Rank(NamedTuple):
    startup: Startup
    cost: BlockCost
    memory: Memory
    notes: tuple[str, ...]

    @property
    def ceiling(self) -> Figure:
        """The cache that the profile run alone would allow, with nothing for graphs or a margin."""
        memory = self.memory
        costs = added(memory.weights, memory.activations, memory.non_torch)
        left = memory.requested.bytes + self.startup.fragment_bytes
        return Figure(
            bytes=left - costs.bytes,
            low=left - costs.high,
            high=left - costs.low,
            basis=costs.basis,
        )


def size_rank(
    request: Request,
    release: Release,
    settings: Settings,
    features: Features,
    layers: range,
    cost: BlockCost,
    cache_bytes: int | None,
) -> Rank:
    """``cache_bytes`` is the cache's size if the user fixed it."""
    model, parallel, sizing = features.model, features.parallel, features.sizing
    sections = stage_sections(model, features.built, layers)
    tensors = request.reuse(_tensors, features.weights, sections, parallel.split)
    padding = 0
    if request.card.platform == "cuda" and _has_ragged_experts(model, parallel.split):
        tiled = parallel.split._replace(expert_tile=(1, _EXPERT_TILE))
        padding = sum(request.reuse(_tensors, features.weights, sections, tiled)) - sum(tensors)
    weigh = functools.partial(_estimates.weights, features, padding_bytes=max(0, padding))
    work = _work(request, release, settings, features, layers, tensors)
    late = sum(_scratch.late_buffers(features)) if request.card.platform in _GPUS else 0
    if request.profile:
        weights = weigh(sum(tensors))
        startup = _from_profile(request, settings, features, weights if not layers.start else None)
        weights, workspaces, transient, non_torch = (
            known(nbytes, "measured")
            for nbytes in (
                startup.parameter_bytes,
                startup.workspace_bytes,
                startup.transient_bytes,
                startup.other_bytes,
            )
        )
    else:
        startup = request.reuse(play_startup, work)
        # vLLM reads its weights off the allocator, before it has made its own buffers.
        weights = weigh(startup.parameter_bytes + startup.other_bytes - work.buffer_bytes)
        startup = startup._replace(parameter_bytes=sum(tensors), other_bytes=work.buffer_bytes)
        workspaces = _estimates.workspaces(startup.workspace_bytes)
        transient = _estimates.transient(model, startup.transient_bytes)
        if work.logits and work.sampler is flashinfer_sampler:
            transient = _estimates.without_flashinfer(transient, work.logits)
        libraries = estimate_non_torch(request.card, parallel.ranks)
        buffers = _estimates.hccl_buffers(features.variables.hccl_buffsize, parallel.ranks)
        non_torch = added(libraries, buffers, known(startup.other_bytes, "exact"))
    estimates = Estimates(
        context=estimate_context(request, parallel.ranks),
        weights=weights,
        workspaces=workspaces,
        transient=transient,
        non_torch=added(non_torch, known(late * sizing.extensible, "exact")),
        graphs=estimate_graph_memory(features, release, work, len(layers)),
        fragment_bytes=startup.fragment_bytes,
        unused_bytes=startup.unused_bytes,
    )
    allowances = allowances_of(Worker(request, release, settings, features, layers))
    estimates = with_allowances(estimates, allowances)
    taken = None if cache_bytes is None else cost.budget_bytes(cache_bytes)
    memory = divide_card(request, estimates, sizing.rule, sizing.utilization, taken)
    if cost.usable_share < 1:
        memory = _with_unshared_groups(memory, cost, cache_bytes)
    if not sizing.extensible:
        memory = _with_unseen_errors(_with_uncharged(memory, late))
    return Rank(startup, cost, memory, tuple(each.note for each in allowances if each.note))


def _with_unshared_groups(memory: Memory, cost: BlockCost, cache_bytes: int | None) -> Memory:
    """The engine reports the cache that it could have had with shared buffers, and holds more."""
    whole = memory.kv_cache
    if cache_bytes is None:
        middle, low, high = (
            min(nbytes, cost.usable_bytes(nbytes))
            for nbytes in (whole.bytes, whole.low, whole.high)
        )
        cache = Figure(bytes=middle, low=low, high=high, basis=whole.basis)
    else:
        cache = known(cache_bytes, whole.basis)
    rest = known(whole.bytes - cache.bytes, "exact")
    return attrs.evolve(memory, kv_cache=cache, non_torch=added(memory.non_torch, rest))


def _with_uncharged(memory: Memory, nbytes: int) -> Memory:
    """What is allocated once the cache has its size comes out of the headroom."""
    return attrs.evolve(
        memory,
        non_torch=added(memory.non_torch, known(nbytes, "exact")),
        headroom=added(memory.headroom, known(-nbytes, "exact")),
    )


def _with_unseen_errors(memory: Memory) -> Memory:
    """A cache sized before capture does not shrink for larger graphs, or a larger context."""
    errors = sum(figure.high - figure.bytes for figure in (memory.context, memory.graphs))
    low = min(memory.headroom.low, memory.headroom.bytes - errors)
    return attrs.evolve(memory, headroom=attrs.evolve(memory.headroom, low=low))


def _has_ragged_experts(model: Model, split: Split) -> bool:
    if split.expert_tile != (1, 1):
        return False
    sharers = 1 if split.expert_parallel else split.ranks
    experts = (part for part in model.parts if isinstance(part, Experts))
    return any(part.width // sharers % _EXPERT_TILE for part in experts)


def _tensors(weights: Weights, sections: tuple[Section, ...], split: Split) -> tuple[int, ...]:
    return tuple(weights.on_rank(sections, split))


def _sorts_of_shard(weights: Weights, split: Split, layers: range) -> tuple[Shard, ...]:
    """Like parts reuse one another's blocks, so one of each sort gives the same peak as all."""
    shares = shards(weights.model, split)
    distinct = dict.fromkeys(weights.model.layers[layers.start : layers.stop])
    return tuple(dict.fromkeys(shares[part] for layer in distinct for part in layer))


def _work(
    request: Request,
    release: Release,
    settings: Settings,
    features: Features,
    layers: range,
    tensors: tuple[int, ...],
) -> Work:
    model, split, batch = features.model, features.parallel.split, features.batch
    length, element_bytes = features.context.length, features.dtypes.element_bytes
    first, last = layers.start == 0, layers.stop == len(model.layers)
    compiles, warms_up = features.compilation.compiles, features.sizing.extensible
    sorts = request.reuse(_sorts_of_shard, features.weights, split, layers)
    rows = vocab_rows(model, split)
    logits = Logits(batch.sequences, rows * split.ranks, split.ranks, element_bytes)
    prompt_logits = logits._replace(rows=min(_PROMPT_LOGPROB_ROWS, batch.tokens, length))
    encoding = None
    if model.tower and first and not settings.skip_mm_profiling:
        tokens = max(batch.tokens, min(model.tower.item_tokens, length))
        encoding = Encoding(model.tower, tokens, split.tower_ranks)
    expands = any(shard.context_width for shard in sorts)
    charged = compiles and first
    charged = charged and compiling_is_charged(features.variables, release, cold=request.cold)
    token_counts = 4 * batch.sequences * model.vocab * (last and release.charges_token_counts)
    # The runner's inputs and sampling state, with a bit for each token of each prompt.
    inputs = token_counts // 32 + _INPUT_BYTES * (request.card.platform in _GPUS)
    scratch = _scratch.scratch(features, spreads_prompts=release.spreads_prompts)
    work = Work(
        allocator=request.card.allocator,
        tensors=_loading.as_allocated(
            [*tensors, *_loading.buffers(features, layers)], request.card
        ),
        buffer_bytes=token_counts + inputs,
        shards=tuple(map(features.experts.running, sorts)),
        hidden=model.hidden,
        element_bytes=element_bytes,
        tokens=batch.tokens,
        context_tokens=_scratch.context_tokens(features) if expands else 0,
        encoding=encoding,
        sampler=release.card_sampler(request.card, features.variables) or release.sampler,
        logits=logits if last else None,
        prompt_logits=prompt_logits if last and warms_up else None,
        compiles=compiles,
        warms_up=warms_up,
        compiled_embedding_bytes=rows * model.embedding_width * element_bytes if charged else 0,
        expert_batches=split.expert_replicas,
        streams=model.config.size("hc_mult") if model.has(CompressedAttention) else 1,
        workspace_bytes=scratch.workspace,
        profiled_bytes=scratch.profiled,
        warmed_bytes=scratch.warmed,
    )
    if features.speculation and last:
        from kvbudget_vllm._speculation.memory import speculating

        return speculating(work, features.speculation, split)
    return work


def _from_profile(
    request: Request, settings: Settings, features: Features, weights: Figure | None
) -> Startup:
    """One profile stands for every stage, and is checked against the first one's weights."""
    saved = request.profile
    assert saved is not None
    if weights:
        planned = {
            "dtype": features.dtypes.model,
            "quantization": settings.quantization,
            "max_num_batched_tokens": features.batch.tokens,
            "max_num_seqs": features.batch.sequences,
            "tensor_parallel_size": features.parallel.split.ranks,
            "pipeline_parallel_size": len(features.parallel.stages),
        }
        tower = features.model.tower is not None
        check_profile(saved, features.files, planned, weights=weights, tower=tower)
    return read_profile(saved, saved.weights_bytes or 0)
