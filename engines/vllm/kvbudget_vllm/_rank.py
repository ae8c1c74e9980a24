"""One rank of a pipeline stage: what it loads and runs, and how its card is then divided."""

import functools
from typing import NamedTuple

import attrs

from kvbudget import InputError, format_size
from kvbudget.models import (
    Experts,
    Section,
    Split,
    Weights,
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
from kvbudget_vllm import _communicators, _estimates
from kvbudget_vllm._allowances import Worker, allowances_of, with_allowances
from kvbudget_vllm._features import Features
from kvbudget_vllm._graph_memory import estimate_graph_memory
from kvbudget_vllm._paging.pool import BlockCost
from kvbudget_vllm._parallel import stage_sections
from kvbudget_vllm._release import Release
from kvbudget_vllm._scratch import late_buffers
from kvbudget_vllm._settings import Settings
from kvbudget_vllm._startup import Startup, play_startup, read_profile
from kvbudget_vllm._tensors import flashinfer_sampler
from kvbudget_vllm._work import describe_work

_EXPERT_TILE = 128  # FlashInfer's expert kernels pad a rank's share of the width up to this.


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
    tensors = request.reuse(rank_tensors, features.weights, sections, parallel.split)
    parameters, padded = (
        sum(request.reuse(rank_tensors, features.weights, sections, split))
        for split in _least_and_most_padded(features)
    )
    weigh = functools.partial(
        _estimates.weights,
        features,
        unpadded_bytes=sum(tensors) - parameters,
        padding_bytes=max(0, padded - sum(tensors)),
    )
    work = describe_work(request, release, settings, features, layers, tensors)
    late = _communicators.in_warm_up(features)
    if release.charges_token_counts and not request.profile:  # These too are the newer runner's.
        late = added(late, known(sum(late_buffers(features)), "exact"))
    allowances = allowances_of(Worker(request, release, settings, features, layers))
    if request.profile:
        weights = weigh(sum(tensors))
        if not layers.start:
            extra = sum(each.nbytes for each in allowances if each.term == "weights")
            weights = _with_features_measured(request.profile.weights_bytes, weights, extra)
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
        startup = startup._replace(parameter_bytes=parameters, other_bytes=work.buffer_bytes)
        workspaces = _estimates.workspaces(startup.workspace_bytes)
        transient = _estimates.transient(model, startup.transient_bytes)
        if work.logits and work.sampler is flashinfer_sampler:
            transient = _estimates.without_flashinfer(transient, work.logits)
        libraries = estimate_non_torch(request.card, parallel.ranks)
        buffers = _estimates.hccl_buffers(features.variables.hccl_buffsize, parallel.ranks)
        shared = _communicators.before_sizing(features)
        non_torch = added(libraries, buffers, shared, known(startup.other_bytes, "exact"))
    estimates = Estimates(
        context=estimate_context(request, parallel.ranks, _communicators.count_at_start(features)),
        weights=weights,
        workspaces=workspaces,
        transient=transient,
        non_torch=added(non_torch, late) if sizing.extensible else non_torch,
        graphs=estimate_graph_memory(features, release, work, len(layers)),
        fragment_bytes=startup.fragment_bytes,
        unused_bytes=startup.unused_bytes,
    )
    estimates = with_allowances(estimates, allowances)
    taken = None if cache_bytes is None else cost.budget_bytes(cache_bytes)
    memory = divide_card(request, estimates, sizing.rule, sizing.utilization, taken)
    if cost.usable_share < 1:
        memory = _with_unshared_groups(memory, cost, cache_bytes)
    if not sizing.extensible:
        memory = _with_uncharged(_with_unseen_errors(memory), late)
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


def _with_uncharged(memory: Memory, late: Figure) -> Memory:
    """What is taken once the cache has its size comes out of the headroom.

    While that can hold it, a sized cache's figures are left to add up to the request.
    """
    spare = attrs.evolve(memory.headroom, low=memory.headroom.low - late.high)
    if not late.high or (memory.kv_cache.basis != "given" and late.bytes <= spare.bytes):
        return attrs.evolve(memory, headroom=spare)
    spare = Figure(
        bytes=spare.bytes - late.bytes, low=spare.low, high=spare.high - late.low, basis="estimated"
    )
    return attrs.evolve(memory, non_torch=added(memory.non_torch, late), headroom=spare)


def _with_unseen_errors(memory: Memory) -> Memory:
    """A cache sized before capture does not shrink for larger graphs, or a larger context."""
    errors = sum(figure.high - figure.bytes for figure in (memory.context, memory.graphs))
    low = min(memory.headroom.low, memory.headroom.bytes - errors)
    return attrs.evolve(memory, headroom=attrs.evolve(memory.headroom, low=low))


def _least_and_most_padded(features: Features) -> tuple[Split, Split]:
    """Another expert kernel than the expected one may pad them less, or more."""
    split = features.parallel.split
    sharers = 1 if split.expert_parallel else split.ranks * split.expert_replicas
    experts = (part for part in features.model.parts if isinstance(part, Experts))
    ragged = any(part.width // sharers % _EXPERT_TILE for part in experts)
    widest = split.expert_tile[0], max(split.expert_tile[1], _EXPERT_TILE)
    pads = ragged and features.card.platform == "cuda"
    return split._replace(expert_tile=(1, 1)), split._replace(expert_tile=widest) if pads else split


def rank_tensors(weights: Weights, sections: tuple[Section, ...], split: Split) -> tuple[int, ...]:
    return tuple(weights.on_rank(sections, split))


def _with_features_measured(measured: int | None, plain: Figure, extra_bytes: int) -> Figure:
    """Adapters' slots, a draft and offloading change the weights, and a profile must show that."""
    whole = added(plain, known(extra_bytes, "exact"))
    if measured and abs(measured - plain.bytes) < abs(measured - whole.bytes):
        raise InputError(
            f"the profile's weights are {format_size(measured)}, but with these adapters, draft or "
            f"offloading they take {format_size(whole.bytes)}; save one with the same flags"
        )
    return whole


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
