"""Sorting layers into cache groups, each of which has one block table per request."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

import attrs

from kvbudget import InputError
from kvbudget.models import Kind, ceil_div, round_up
from kvbudget_vllm._paging.packing import pack

_ASCEND_BLOCK = 128

Slot = tuple[int, int]
"""A layer's index, and which of its caches is meant. A draft model's layers follow the target's."""


@attrs.frozen(kw_only=True, cache_hash=True)
class LayerCache:
    """What one layer keeps on one rank.

    ``unit_bytes`` is one token's keys and values, or a recurrent layer's whole state. ``span`` is
    the window or the chunk, in tokens; or a recurrent layer's own block size, if it has one.
    ``kernel_blocks`` are the only block sizes that a windowed layer's kernel takes, if it has such.
    A compressed cache keeps one unit every ``stride`` tokens. Only a ``paddable`` page can be
    padded to another layer's size. ``drafts`` marks a draft model's layer. ``convolution_bytes``
    are part of a recurrent layer's unit.
    """

    kind: Kind
    unit_bytes: int
    span: int = 0
    kernel_blocks: tuple[int, ...] = ()
    stride: int = 1
    page_alignment: int = 1
    paddable: bool = True
    drafts: bool = False
    convolution_bytes: int = 0

    def page_bytes(self, tokens: int) -> int:
        return round_up(self.unit_bytes * (tokens // self.stride), self.page_alignment)


@attrs.frozen(kw_only=True, eq=False, repr=False, slots=False)
class Paging:
    """The engine's choices that shape pages.

    A request holds up to ``state_blocks`` of each recurrent group. ``state_span`` is the tokens
    that one such block stands for, or None if that follows the attention block. With
    ``window_blocks_divide``, a windowed layer's smaller block divides the main one if it can. With
    ``packed``, a block's pages lie together, and so need not be of one size.
    """

    block_size: int
    hybrid: bool = True
    packed: bool = False
    window_blocks_divide: bool = False
    state_alignment: int = 1
    state_blocks: int = 1
    state_span: int | None = None
    states_fill_keys: bool = False


@attrs.frozen(kw_only=True, eq=False, repr=False, slots=False)
class Group:
    """Layers that share a block table. ``page_bytes`` maps each cache to its part of a block."""

    kind: Kind
    span: int
    block_size: int
    state_blocks: int
    page_bytes: Mapping[Slot, int]

    def blocks_admitted(self, length: int, in_flight_tokens: int) -> int:
        """The most that a request holds at any moment, which the scheduler demands up front."""
        match self.kind:
            case "full":
                return ceil_div(length, self.block_size)
            case "sliding":
                # The window need not start on a block boundary, hence one block more.
                return ceil_div(min(self.span - 1 + in_flight_tokens, length), self.block_size) + 1
            case "chunked":
                return ceil_div(min(self.span + in_flight_tokens, length), self.block_size)
            case "recurrent":
                return self.state_blocks

    def blocks_held(self, length: int) -> int:
        """What a request still holds as it decodes its last token."""
        match self.kind:
            case "full":
                dropped = 0
            case "sliding":
                dropped = max(0, length - self.span)
            case "chunked":
                dropped = (length - 1) // self.span * self.span
            case "recurrent":
                return self.state_blocks
        return ceil_div(length, self.block_size) - dropped // self.block_size


def group_layers(layers: Mapping[Slot, LayerCache], paging: Paging) -> tuple[Group, ...]:
    """Group a whole model's caches as vLLM does."""
    shapes = set(layers.values())
    block_size = _aligned_block_size(shapes, paging)
    blocks = {shape: _own_block_size(shape, block_size, paging) for shape in shapes}
    policies = {(shape.kind, shape.span, blocks[shape]) for shape in shapes}
    page = max(shape.page_bytes(blocks[shape]) for shape in shapes if shape.kind != "recurrent")
    unequal = any(not shape.paddable and page % shape.page_bytes(blocks[shape]) for shape in shapes)
    if len(policies) > 1 and (not paging.hybrid or (unequal and not paging.packed)):
        if any(shape.kind == "recurrent" for shape in shapes):
            raise InputError(
                "recurrent layers need the hybrid cache manager; "
                "drop --disable-hybrid-kv-cache-manager"
            )
        policies = {("full", 0, block_size)}
    if len(policies) == 1:
        [(kind, span, tokens)] = policies
        pages = {index: layer.page_bytes(tokens) for index, layer in layers.items()}
        return (Group(kind=kind, span=span, block_size=tokens, state_blocks=0, page_bytes=pages),)
    if paging.packed:
        return _packed_groups(layers, blocks)

    keys = {
        shape: (shape.kind, shape.span, _tokens_in_page(shape, page, blocks[shape], paging))
        for shape in shapes
    }
    if paging.states_fill_keys:
        page += max(shape.convolution_bytes for shape in shapes)
    buckets: defaultdict[tuple[Kind, int, int], list[Slot]] = defaultdict(list)
    for index, layer in layers.items():
        buckets[keys[layer]].append(index)
    # A draft's few windowed layers would cut the model's own into many small groups.
    counts = [
        len(members)
        for (kind, _, _), members in buckets.items()
        if kind != "sliding" or not all(layers[slot].drafts for slot in members)
    ] or [len(members) for members in buckets.values()]
    group_size = max(counts) if max(counts) < 1.5 * min(counts) else min(counts)
    return tuple(
        Group(
            kind=kind,
            span=span,
            block_size=tokens,
            state_blocks=paging.state_blocks if kind == "recurrent" else 0,
            # Dealt round-robin, so that every pipeline stage gets a share of every group.
            page_bytes=dict.fromkeys(members[first :: ceil_div(len(members), group_size)], page),
        )
        for (kind, span, tokens), members in buckets.items()
        for first in range(ceil_div(len(members), group_size))
    )


def _packed_groups(
    layers: Mapping[Slot, LayerCache], blocks: Mapping[LayerCache, int]
) -> tuple[Group, ...]:
    buckets: defaultdict[tuple[Kind, int, int], dict[Slot, int]] = defaultdict(dict)
    for slot, layer in layers.items():
        buckets[layer.kind, layer.span, blocks[layer]][slot] = layer.page_bytes(blocks[layer])
    divided = pack([(pages, kind == "sliding") for (kind, _, _), pages in buckets.items()])
    return tuple(
        Group(
            kind=kind,
            span=span,
            block_size=tokens,
            state_blocks=0,
            page_bytes={slot: pages[slot] for slot in members},
        )
        for ((kind, span, tokens), pages), groups in zip(buckets.items(), divided, strict=True)
        for members in groups
    )


def widest_share(groups: Iterable[Group]) -> float:
    """The widest group's part of what a block takes when no groups overlay one another."""
    widths = [sum(group.page_bytes.values()) for group in groups]
    return max(widths) / sum(widths)


def _own_block_size(shape: LayerCache, block_size: int, paging: Paging) -> int:
    """A window's blocks are freed one by one, so they are never split for the kernel."""
    fitting = [size for size in shape.kernel_blocks if size <= block_size]
    dividing = [size for size in fitting if block_size % size == 0 and paging.window_blocks_divide]
    return max(dividing or fitting, default=block_size)


def _aligned_block_size(shapes: set[LayerCache], paging: Paging) -> int:
    """Enlarge the block until an attention page can hold a recurrent state."""
    states = [shape.unit_bytes for shape in shapes if shape.kind == "recurrent"]
    if not states:
        return paging.block_size
    token_bytes = max(shape.unit_bytes for shape in shapes if shape.kind != "recurrent")
    if paging.states_fill_keys:
        state = max(states) - max(shape.convolution_bytes for shape in shapes)
        if state % (_ASCEND_BLOCK * token_bytes // 2):
            raise InputError(
                "this release needs a recurrent state to fill whole blocks of keys, which this "
                "model's does not; try another --tensor-parallel-size or --mamba-ssm-cache-dtype"
            )
        return max(paging.block_size, 2 * state // token_bytes)
    step = math.lcm(paging.block_size, paging.state_alignment)
    return round_up(ceil_div(max(states), token_bytes), step)


def _tokens_in_page(shape: LayerCache, page: int, block_size: int, paging: Paging) -> int:
    """A smaller page takes more tokens if it divides the common page, and is padded if not."""
    if shape.kind == "recurrent":
        return shape.span or paging.state_span or block_size
    multiple, remainder = divmod(page, shape.unit_bytes * block_size)
    return block_size if remainder else block_size * multiple
