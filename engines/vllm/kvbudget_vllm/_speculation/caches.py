"""What speculation changes in the cache: a draft's layers, and states for unverified tokens."""

from collections.abc import Sequence

import attrs

from kvbudget import UnsupportedError
from kvbudget.models import GatedDeltaNet, Mamba2, Model, ceil_div
from kvbudget_vllm._attention.backend import Workspace
from kvbudget_vllm._attention.choice import Kernels, choose_kernels, together
from kvbudget_vllm._caching import Caching
from kvbudget_vllm._dtypes import Dtypes
from kvbudget_vllm._paging.groups import Group, Paging
from kvbudget_vllm._paging.layout import StageCaches
from kvbudget_vllm._paging.pool import BlockPool
from kvbudget_vllm._speculation.choice import Speculation


def lay_out_speculating(
    caching: Caching, speculation: Speculation, dtypes: Dtypes, kernels: Kernels, work: Workspace
) -> tuple[Kernels, BlockPool]:
    """``kernels`` are the target's, and those that are returned include the draft's."""
    request, release, settings, _, model, *_ = caching
    first_layer, apart = len(model.layers), release.drafts_apart
    verifying = request.reuse(_with_longer_convolutions, model, speculation.tokens)
    stages = caching.stages(verifying, dtypes, kernels)
    own: StageCaches = {}
    if draft := speculation.draft:
        if speculation.settings.kv_cache_dtype != settings.kv_cache_dtype:
            cache = speculation.settings.kv_cache_dtype
            dtypes = dtypes._replace(cache=dtypes.model if cache == "auto" else cache)
        chosen = choose_kernels(
            draft.model, None, dtypes, speculation.settings, release, request.card, work
        )
        [own] = caching.draft_caches(draft.model, dtypes, chosen)
        _check_pages_divide(stages, own)
        kernels = together(kernels, chosen, settings, release)
    paging = caching.paging(kernels)
    paging = attrs.evolve(paging, state_blocks=paging.state_blocks + speculation.tokens)
    if own and not apart:  # The target alone settles how many tokens match a recurrent state.
        paging = attrs.evolve(paging, block_size=_block_size(caching.pool(stages, paging), paging))
    pool = caching.pool(_with_draft(stages, own, first_layer, apart=apart), paging)
    batches = release.batches_in_flight(settings)
    return kernels, _with_lookahead(pool, speculation, first_layer, batches, apart=apart)


def _block_size(pool: BlockPool, paging: Paging) -> int:
    recurrent = any(group.kind == "recurrent" for group in pool.groups)
    return pool.block_size if recurrent else paging.block_size


def _with_longer_convolutions(model: Model, tokens: int) -> Model:
    """A convolution's state also keeps the inputs of the tokens that may yet be rejected."""
    parts = {
        part: attrs.evolve(part, kernel=part.kernel + tokens)
        if isinstance(part, GatedDeltaNet | Mamba2)
        else part
        for part in model.parts
    }
    layers = {layer: tuple(map(parts.__getitem__, layer)) for layer in dict.fromkeys(model.layers)}
    longer = tuple(map(layers.__getitem__, model.layers))
    return attrs.evolve(model, layers=longer, parts=tuple(parts.values()))


def _with_draft(
    stages: Sequence[StageCaches], draft: StageCaches, first_layer: int, *, apart: bool
) -> list[StageCaches]:
    """The last stage runs the draft. With ``apart``, its windows do not size the cache groups."""
    moved = {
        (first_layer + index, number): attrs.evolve(cache, drafts=apart)
        for (index, number), cache in draft.items()
    }
    return [*stages[:-1], {**stages[-1], **moved}]


def _check_pages_divide(stages: Sequence[StageCaches], draft: StageCaches) -> None:
    """Beside recurrent layers, vLLM aligns a wider draft by a common multiple."""
    caches = [cache for stage in stages for cache in stage.values()]
    if any(cache.kind == "recurrent" for cache in caches):
        own = max(cache.unit_bytes for cache in caches if cache.kind != "recurrent")
        if any(cache.unit_bytes > own and cache.unit_bytes % own for cache in draft.values()):
            raise UnsupportedError(
                "beside recurrent layers, a draft whose cache is no multiple of its target's is "
                "not modelled"
            )


@attrs.frozen(kw_only=True, eq=False, repr=False)
class _TailWindow(Group):
    """A parallel draft writes only the end of each chunk of a prompt, so it holds no more."""

    lookahead: int
    unverified: int
    batches: int

    def blocks_admitted(self, length: int, in_flight_tokens: int) -> int:
        window = super().blocks_admitted(length, in_flight_tokens + self.lookahead)
        tail = ceil_div(self.span + self.unverified + self.lookahead, self.block_size) + 1
        return min(window, (self.batches + 1) * tail)


def _with_lookahead(
    pool: BlockPool, speculation: Speculation, first_layer: int, batches: int, *, apart: bool
) -> BlockPool:
    draft, tokens = speculation.draft, speculation.tokens
    if draft and speculation.method == "mtp" and min(draft.tokens or 1, tokens) > 1:
        # Each further module reads one token further back, which a window must still hold.
        return attrs.evolve(pool, in_flight_tokens=pool.in_flight_tokens + tokens - 1)
    if not (draft and speculation.in_parallel and apart):
        return pool
    groups = [
        _TailWindow(
            **attrs.asdict(group, recurse=False),
            lookahead=tokens + (not draft.queries_anchor),
            unverified=tokens * batches,
            batches=batches,
        )
        if group.kind == "sliding" and min(group.page_bytes)[0] >= first_layer
        else group
        for group in pool.groups
    ]
    return attrs.evolve(pool, groups=tuple(groups))
