"""Decode context parallelism, which deals each request's tokens out among ranks of one layer."""

from collections.abc import Collection

import attrs

from kvbudget import InputError, UnsupportedError
from kvbudget.cards import Card
from kvbudget.models import Attention, Model, ceil_div
from kvbudget_vllm._attention.backend import Backend, Backends, Layer
from kvbudget_vllm._paging.groups import Group
from kvbudget_vllm._paging.pool import BlockPool
from kvbudget_vllm._settings import Settings
from kvbudget_vllm._variables import Variables

_FLAG = "--decode-context-parallel-size"
# These cannot give the sums by which the ranks' partial results are combined.
_WITHOUT_SUMS = (
    *("flash_attn_mla_sparse", "flex_attention", "rocm_aiter_fa", "rocm_aiter_unified_attn"),
    *("rocm_attn", "triton_attn", "triton_attn_diffkv", "turboquant"),
)


def check(model: Model, settings: Settings, variables: Variables, card: Card) -> None:
    if card.platform not in ("cuda", "rocm"):
        raise UnsupportedError(f"{_FLAG} is not modelled on {card.name}")
    if settings.dcp_q_replicate or variables.vllm_dcp_q_replicate:
        raise UnsupportedError(f"{_FLAG} with copies of the queries' weights is not modelled")
    size, ranks = settings.decode_context_parallel_size, settings.tensor_parallel_size
    if ranks % size:
        raise InputError(f"{_FLAG} {size} does not divide the {ranks} tensor ranks; change either")
    for part in model.parts:
        if not isinstance(part, Attention):
            continue
        if part.kind != "full":
            raise InputError(f"{_FLAG} cannot serve windowed or chunked layers; drop it")
        copies = ranks // part.kv_heads
        if size > copies or part.heads // part.kv_heads % size:
            raise InputError(
                f"{_FLAG} {size} must divide the query heads of a key-value head, and be at most "
                f"the {max(1, copies)} ranks that hold a copy of it; lower it"
            )


def _lacks_sums(layer: Layer) -> str:
    return "has no decode context parallelism"


def backends(table: Backends) -> Backends:
    rows: list[Backend] = [table.rows[name] for name in _WITHOUT_SUMS if name in table.rows]
    return table.with_rows(*(row._replace(limits=[*row.limits, _lacks_sums]) for row in rows))


@attrs.frozen(kw_only=True, eq=False, repr=False)
class _Dealt(Group):
    ranks: int

    def blocks_admitted(self, length: int, in_flight_tokens: int) -> int:
        return super().blocks_admitted(ceil_div(length, self.ranks), in_flight_tokens)

    def blocks_held(self, length: int) -> int:
        return super().blocks_held(ceil_div(length, self.ranks))


def dealt(pool: BlockPool, ranks: int, *, holds_a_state: bool) -> BlockPool:
    """With ``holds_a_state``, a recurrent group keeps one more until all ranks' blocks are full."""
    kinds: Collection[str] = {group.kind for group in pool.groups}
    if not {"full", "recurrent"}.issuperset(kinds):
        raise UnsupportedError(f"{_FLAG} is not modelled for windowed or compressed caches")
    groups = (
        _Dealt(**attrs.asdict(group, recurse=False), ranks=ranks)
        if group.kind == "full"
        else attrs.evolve(group, state_blocks=group.state_blocks + holds_a_state)
        for group in pool.groups
    )
    return attrs.evolve(pool, groups=tuple(groups))
