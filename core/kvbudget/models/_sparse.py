"""Attention that reads only part of its context, and the indexers that choose the part."""

import attrs

from kvbudget.models._parts import LatentAttention, Matrix, Shard, Split, TokenCache

_FLOAT32 = 2  # In elements of a 16-bit dtype.


@attrs.frozen(kw_only=True, eq=False, repr=False, slots=False)
class Indexer:
    """Scores every earlier token against one small key, which each rank caches whole.

    Its queries come from attention's own, of ``query_rank``; with none they come from the layer's
    input, and their heads are split like key-value heads. It caches a key every ``stride`` tokens.
    """

    name: str = "self_attn"
    heads: int
    head_dim: int
    query_rank: int | None
    stride: int = 1

    def shard(self, hidden: int, split: Split) -> Shard:
        cache = TokenCache("full", self.head_dim, heads=1, role="index", stride=self.stride)
        if self.query_rank is None:
            projected = (split.share_or_copy(self.heads, "indexer heads") + 1) * self.head_dim
            matrix = Matrix(f"{self.name}.q_proj", projected, hidden)
            return Shard(matrices=(matrix,), plain_elements=2 * self.head_dim, caches=(cache,))
        queries = self.heads * self.head_dim
        keys = _compressor(hidden, self.head_dim, self.stride)
        return Shard(
            matrices=(Matrix(f"{self.name}.indexer.wq_b", queries, self.query_rank),),
            plain_elements=self.heads * hidden + (keys.plain_elements or self.head_dim * hidden),
            temporaries=(queries, queries // 2, *keys.temporaries),
            caches=(cache, *keys.caches),
        )


@attrs.frozen(kw_only=True, eq=False, repr=False, slots=False)
class CompressedAttention(LatentAttention):
    """One vector is both key and value. It is kept for each token of a short ``window``, and for
    every ``stride`` tokens of the whole context if that is above 1.

    The heads' outputs are narrowed to ``output_rank`` in each of ``output_groups``.
    """

    window: int
    stride: int
    output_groups: int
    output_rank: int

    def shard(self, hidden: int, split: Split) -> Shard:
        heads = split.share(self.heads, "attention heads")
        groups = split.share(self.output_groups, "output groups")
        width, query_rank = self.value_dim, self.query_rank or 0
        narrowed = groups * self.output_rank
        compressor = _compressor(hidden, width, self.stride)
        compressed = TokenCache("full", width, heads=1, stride=self.stride)
        return Shard(
            matrices=(
                Matrix("attn.wq_a", query_rank + width, hidden),
                Matrix("attn.wq_b", heads * width, query_rank),
                Matrix("attn.wo_a", narrowed, heads * width // groups),
                Matrix("attn.wo_b", hidden, narrowed),
            ),
            plain_elements=query_rank + width + compressor.plain_elements,
            temporaries=(query_rank + width, heads * width, heads * width, *compressor.temporaries),
            caches=(
                TokenCache("sliding", width, heads=1, span=self.window),
                *([compressed] if self.stride > 1 else []),
                *compressor.caches,
            ),
        )


def _compressor(hidden: int, width: int, stride: int) -> Shard:
    """It keeps each token's vector and score, in float32, until they have been pooled."""
    if stride == 1:
        return Shard()
    overlap = 2 if stride == 4 else 1  # A short stretch is pooled with the one before it.
    projected = 2 * overlap * width
    return Shard(
        plain_elements=projected * hidden + _FLOAT32 * stride * overlap * width + width,
        temporaries=(_FLOAT32 * projected,),
        caches=(TokenCache("sliding", projected, 1, overlap * stride, role="compressor"),),
    )


@attrs.frozen(kw_only=True, eq=False, repr=False, slots=False)
class HyperConnections:
    """The residual is several ``streams``, which float32 weights mix before each block."""

    streams: int

    def shard(self, hidden: int, split: Split) -> Shard:
        mixes = (2 + self.streams) * self.streams
        return Shard(plain_elements=2 * _FLOAT32 * mixes * self.streams * hidden)
