"""The parts that layers are made of, and the share of each that one rank holds.

Parts compare by identity: a model's many like layers share a few part objects. They have no
slots, which would double the time to make each class, and every plan waits for that.
"""

from typing import Literal, NamedTuple, Protocol

import attrs

from kvbudget._errors import InputError
from kvbudget._units import ceil_div, round_up

Kind = Literal["full", "sliding", "chunked", "recurrent"]


class Split(NamedTuple):
    """How an engine divides a model among ranks.

    ``ranks`` share each layer and ``tower_ranks`` the vision tower. Experts are shared by
    ``expert_replicas`` times ``ranks``: whole with ``expert_parallel``, and otherwise each in
    slices. Their inputs and widths are padded to ``expert_tile``, and the vocabulary to
    ``vocab_multiple``. With ``whole_shared_experts``, ranks split those experts' tokens instead.
    """

    ranks: int = 1
    tower_ranks: int = 1
    expert_replicas: int = 1
    expert_parallel: bool = False
    expert_tile: tuple[int, int] = (1, 1)
    vocab_multiple: int = 1
    whole_shared_experts: bool = False

    def share(self, total: int, what: str) -> int:
        if total % self.ranks:
            sizes = [str(size) for size in range(1, 17) if total % size == 0]
            raise InputError(
                f"--tensor-parallel-size {self.ranks} does not divide the model's {total} {what}; "
                f"sizes that do: {', '.join(sizes)}"
            )
        return total // self.ranks

    def share_or_copy(self, total: int, what: str) -> int:
        """With more ranks than heads, each head is copied to several ranks."""
        return 1 if self.ranks % total == 0 else self.share(total, what)


class Matrix(NamedTuple):
    """A linear layer's weight, which may be quantized. Fused ones go by one member's name.

    ``piece`` is the outputs of a fused one's narrowest member, if that must fill whole tiles.
    """

    name: str
    outputs: int
    inputs: int
    copies: int = 1
    piece: int = 0

    @property
    def splits_inputs(self) -> bool:
        """Whether tensor parallelism divides its inputs, rather than its outputs."""
        return self.name.endswith(("o_proj", "out_proj", "down_proj", "wo_b"))


class TokenCache(NamedTuple):
    """What attention keeps for each token: ``elements`` in all, in ``heads`` vectors.

    ``span`` is the window or the chunk, in tokens. A compressed cache keeps those elements once
    every ``stride`` tokens. ``role`` sets apart an indexer's keys, and the float32 vectors that a
    compressor has yet to pool.
    """

    kind: Kind
    elements: int
    heads: int
    span: int = 0
    role: Literal["attention", "index", "compressor"] = "attention"
    stride: int = 1


class RecurrentState(NamedTuple):
    """What a recurrent layer keeps for each request, in elements."""

    convolution: int
    state: int


class Shard(NamedTuple):
    """One rank's share of a part. Sizes are in elements of the model's dtype.

    ``temporaries`` are alive together during the part's forward pass, and ``workspaces`` are kept
    after it; both are per token. ``context_width`` is per token of context expanded in a prefill.
    """

    matrices: tuple[Matrix, ...] = ()
    plain_elements: int = 0
    temporaries: tuple[int, ...] = ()
    workspaces: tuple[int, ...] = ()
    context_width: int = 0
    caches: tuple[TokenCache | RecurrentState, ...] = ()


class Part(Protocol):
    def shard(self, hidden: int, split: Split) -> Shard: ...


Layer = tuple[Part, ...]


@attrs.frozen(kw_only=True, eq=False, repr=False, slots=False)
class Unsplit:
    """Parameters that every rank holds whole, such as norms."""

    elements: int

    def shard(self, hidden: int, split: Split) -> Shard:
        return Shard(plain_elements=self.elements)


@attrs.frozen(kw_only=True, eq=False, repr=False, slots=False)
class Attention:
    """Multi-head, grouped-query or multi-query attention. It is sparse if it has a ``top_k``."""

    name: str = "self_attn"
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    kind: Kind = "full"
    span: int = 0
    input_bias: bool = False
    output_bias: bool = False
    gated: bool = False
    borrows_cache: bool = False
    top_k: int = 0

    def shard(self, hidden: int, split: Split) -> Shard:
        heads = split.share(self.heads, "attention heads")
        kv_heads = split.share_or_copy(self.kv_heads, "key-value heads")
        kv_width = 0 if self.borrows_cache else kv_heads * (self.head_dim + self.value_dim)
        projected = heads * self.head_dim * (1 + self.gated) + kv_width
        attended = heads * self.value_dim
        cache = TokenCache(self.kind, kv_width, kv_heads, self.span)
        return Shard(
            matrices=(
                Matrix(f"{self.name}.q_proj", projected, hidden),
                Matrix(f"{self.name}.o_proj", hidden, attended),
            ),
            plain_elements=projected * self.input_bias + hidden * self.output_bias,
            temporaries=(projected, attended),
            caches=() if self.borrows_cache else (cache,),
        )


@attrs.frozen(kw_only=True, eq=False, repr=False, slots=False)
class LatentAttention:
    """Multi-head latent attention (MLA). Its one latent per token is whole on every rank.

    A sparse one attends to ``top_k`` tokens.
    """

    heads: int
    query_rank: int | None
    latent_rank: int
    rope_dim: int
    nope_dim: int
    value_dim: int
    gated: bool = False
    top_k: int = 0

    def shard(self, hidden: int, split: Split) -> Shard:
        heads = split.share(self.heads, "attention heads")
        latent = self.latent_rank + self.rope_dim
        query = heads * (self.nope_dim + self.rope_dim)
        expanded = heads * (self.nope_dim + self.value_dim)
        query_rank = self.query_rank or 0
        gate = heads * self.value_dim * self.gated
        query_name = "q_b_proj" if query_rank else "q_proj"
        return Shard(
            matrices=(
                Matrix("self_attn.kv_a_proj_with_mqa", latent + query_rank + gate, hidden),
                Matrix(f"self_attn.{query_name}", query, query_rank or hidden),
                Matrix("self_attn.kv_b_proj", expanded, self.latent_rank),
                Matrix("self_attn.o_proj", hidden, heads * self.value_dim),
            ),
            plain_elements=self.latent_rank + query_rank,
            temporaries=(latent + query_rank + gate, query, heads * self.value_dim),
            context_width=expanded,
            caches=(TokenCache("full", latent, heads=1),),
        )


@attrs.frozen(kw_only=True, eq=False, repr=False, slots=False)
class Mamba2:
    name: str
    heads: int
    head_dim: int
    groups: int
    state_size: int
    kernel: int

    def shard(self, hidden: int, split: Split) -> Shard:
        heads = split.share(self.heads, "Mamba heads")
        groups = 1 if self.groups == 1 else split.share(self.groups, "Mamba groups")
        inner = heads * self.head_dim
        channels = inner + 2 * groups * self.state_size
        projected = inner + channels + heads
        return Shard(
            matrices=(
                Matrix(f"{self.name}.in_proj", projected, hidden, piece=heads),
                Matrix(f"{self.name}.out_proj", hidden, inner),
            ),
            plain_elements=channels * (self.kernel + 1) + inner + 4 * heads,
            temporaries=(projected, inner, inner),
            caches=(RecurrentState(channels * (self.kernel - 1), inner * self.state_size),),
        )


@attrs.frozen(kw_only=True, eq=False, repr=False, slots=False)
class GatedDeltaNet:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    kernel: int

    def shard(self, hidden: int, split: Split) -> Shard:
        value_heads = split.share(self.value_heads, "linear-attention value heads")
        values = value_heads * self.value_dim
        channels = 2 * split.share(self.key_heads, "linear-attention key heads") * self.key_dim
        channels += values
        gates = 2 * value_heads * hidden
        return Shard(
            matrices=(
                Matrix("linear_attn.in_proj_qkv", channels + values, hidden),
                Matrix("linear_attn.out_proj", hidden, values),
            ),
            plain_elements=gates + channels * self.kernel + self.value_dim + 3 * value_heads,
            temporaries=(channels + values, channels, values),
            caches=(RecurrentState(channels * (self.kernel - 1), values * self.key_dim),),
        )


@attrs.frozen(kw_only=True, eq=False, repr=False, slots=False)
class DeltaAttention(GatedDeltaNet):
    """Kimi's delta net, in which each channel decays at its own rate."""

    full_rank_gate: bool

    def shard(self, hidden: int, split: Split) -> Shard:
        heads = split.share(self.value_heads, "delta-attention heads")
        width, rank = heads * self.value_dim, self.value_dim
        projected = 3 * width + heads + rank + (width if self.full_rank_gate else rank)
        raised = width * (1 if self.full_rank_gate else 2)
        return Shard(
            matrices=(
                Matrix("self_attn.q_proj", projected, hidden),
                Matrix("self_attn.f_b_proj", raised, rank),
                Matrix("self_attn.o_proj", hidden, width),
            ),
            # The convolution's weights and the decay's bias are in float32.
            plain_elements=2 * (3 * self.kernel + 1) * width + rank,
            temporaries=(projected, raised, width),
            caches=(RecurrentState(3 * width * (self.kernel - 1), width * self.key_dim),),
        )


@attrs.frozen(kw_only=True, eq=False, repr=False, slots=False)
class Mlp:
    name: str = "mlp"
    width: int
    gated: bool = True
    bias: bool = False
    is_shared_expert: bool = False

    def shard(self, hidden: int, split: Split) -> Shard:
        whole = self.is_shared_expert and split.whole_shared_experts
        width = self.width if whole else split.share(self.width, "MLP channels")
        raised = width * (1 + self.gated)
        return Shard(
            matrices=(
                Matrix(f"{self.name}.up_proj", raised, hidden),
                Matrix(f"{self.name}.down_proj", hidden, width),
            ),
            plain_elements=(raised + hidden) * self.bias,
            temporaries=(raised, width),
        )


@attrs.frozen(kw_only=True, eq=False, repr=False, slots=False)
class Experts:
    """Routed experts and their router. With ``latent``, experts work in a narrower space.

    The projections to it and back may be quantized if they have ``latent_names``.
    """

    name: str = "mlp.experts"
    count: int
    active: int
    width: int
    gated: bool = True
    bias: bool = False
    latent: int | None = None
    latent_names: tuple[str, ...] = ()
    float32_router: bool = False

    def shard(self, hidden: int, split: Split) -> Shard:
        sharers = Split(ranks=split.ranks * split.expert_replicas)
        if split.expert_parallel:
            count, width = ceil_div(self.count, sharers.ranks), self.width
        else:
            count, width = self.count, sharers.share(self.width, "expert channels")
        inputs, width = map(round_up, (self.latent or hidden, width), split.expert_tile)
        raised = width * (1 + self.gated)
        named = [Matrix(name, self.latent, hidden) for name in self.latent_names if self.latent]
        projections = 0 if named else 2 * hidden * (self.latent or 0)
        router = self.count * hidden * (1 + self.float32_router)
        biases = (count * (raised + inputs) + self.count) * self.bias
        return Shard(
            matrices=(
                Matrix(f"{self.name}.0.up_proj", raised, inputs, count),
                Matrix(f"{self.name}.0.down_proj", inputs, width, count),
                *named,
            ),
            plain_elements=router + projections + biases,
            temporaries=(self.count, inputs),
            workspaces=(self.active * max(width, inputs), self.active * max(raised, inputs)),
        )
