"""MiniMax's families."""

import functools

import attrs

from kvbudget._errors import UnsupportedError
from kvbudget.models._config import Config
from kvbudget.models._families.common import MIXTRAL_EXPERTS, defaults
from kvbudget.models._family import Family
from kvbudget.models._parts import Layer, Unsplit
from kvbudget.models._sparse import Indexer
from kvbudget.models._transformer import Transformer

_EXPERTS = attrs.evolve(MIXTRAL_EXPERTS, float32_router=True)
_M3 = Transformer(
    mlp_width="dense_intermediate_size",
    mixture=attrs.evolve(_EXPERTS, shared_name="shared_experts", shared_width="intermediate_size"),
)
_INDEXED = {"full_attention": False, "indexed_attention": True, "minimax_m3_sparse": True}


def _minimax_m3(config: Config) -> list[Layer]:
    """Most layers attend to a few blocks of tokens, which an indexer chooses."""
    count, sparse = config.size("num_hidden_layers"), config.section("sparse_attention_config")
    kinds = config.per_layer("layer_types", count)
    if others := [kind for kind in kinds if kind not in _INDEXED]:
        raise UnsupportedError(f"{others[0]!r:.40} layers are not modelled for this family")
    indexed = [_INDEXED[kind] for kind in kinds] or sparse.per_layer("sparse_attention_freq", count)
    routed = [kind == "sparse" for kind in config.per_layer("mlp_layer_types", count)]
    routed = routed or config.per_layer("moe_layer_freq", count) or [True] * count
    dense = _M3.attention(config, "full")
    block = sparse.size("sparse_block_size", config.size("index_block_size", 128))
    blocks = sparse.size("sparse_topk_blocks", config.size("index_topk_blocks", 16))
    indexer = Indexer(
        heads=sparse.size("sparse_num_index_heads", config.size("index_n_heads", 4)),
        head_dim=sparse.size("sparse_index_dim", config.size("index_head_dim", 128)),
        query_rank=None,
    )
    mixers = (dense,), (attrs.evolve(dense, top_k=blocks * block), indexer)
    feed_forward = functools.cache(functools.partial(_M3.feed_forward, config))
    norms = Unsplit(elements=2 * config.size("hidden_size") + 2 * dense.head_dim)
    return [
        (*mixers[bool(has_indexer)], *feed_forward(bool(has_experts)), norms)
        for has_indexer, has_experts in zip(indexed or [0] * count, routed, strict=True)
    ]


_MINIMAX_M3 = Family(
    architecture="MiniMaxM3(Sparse)?",
    layers=_minimax_m3,
    defaults=defaults(
        524288, kv_heads=4, head_dim=128, dense_intermediate_size=12288, partial_rotary_factor=0.5
    ),
)

FAMILIES = {
    "minimax_m2": Family(
        architecture="MiniMaxM2",
        layers=Transformer(qk_norm="per_head", mixture=_EXPERTS),
        defaults=defaults(196608, kv_heads=8, head_dim=128),
    ),
    "minimax_m3": _MINIMAX_M3,
    "minimax_m3_vl_text": _MINIMAX_M3,
}
