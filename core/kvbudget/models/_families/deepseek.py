"""DeepSeek, and Moonshot's Kimi K2, which shares its layers."""

import functools

import attrs

from kvbudget._errors import InputError, UnsupportedError
from kvbudget.models._config import Config
from kvbudget.models._families.common import DEEPSEEK_EXPERTS, defaults, with_indexers
from kvbudget.models._family import Family
from kvbudget.models._parts import Layer, Unsplit
from kvbudget.models._sparse import CompressedAttention, HyperConnections, Indexer
from kvbudget.models._transformer import Transformer

_DEEPSEEK = Transformer(latent=True, mixture=DEEPSEEK_EXPERTS)
_V3_DEFAULTS = defaults(4096, q_lora_rank=1536, first_k_dense_replace=3, n_shared_experts=1)
_DEEPSEEK_V3 = Family(architecture="DeepseekV3", layers=_DEEPSEEK, defaults=_V3_DEFAULTS)
_INDEXED_STRIDE = 4
_STRIDES = {
    **dict.fromkeys((0, "sliding_attention"), 1),
    **dict.fromkeys((4, "compressed_sparse_attention"), _INDEXED_STRIDE),
    **dict.fromkeys((128, "heavily_compressed_attention"), 128),
}


def _strides(config: Config) -> list[int]:
    count = config.size("num_hidden_layers")
    ratios = config.per_layer("compress_ratios", count)
    listed = config.per_layer("layer_types", count) or ratios
    if not listed:
        raise InputError(f"{config.name} needs 'compress_ratios' or 'layer_types'")
    rates = config.section("compress_rates")
    others = [each for each in listed if each not in _STRIDES]
    others += [rates.size(key) for key in rates.fields if rates.size(key) != _STRIDES.get(key)]
    if others:
        raise UnsupportedError(f"a compression of {others[0]!r:.40} is not modelled")
    return [_STRIDES[each] for each in listed]


def _deepseek_v4(config: Config) -> list[Layer]:
    """The first layers choose their experts by the token alone, from a table."""
    strides, hidden = _strides(config), config.size("hidden_size")
    width, query_rank = config.size("head_dim"), config.size("q_lora_rank")
    rope_dim = min(width, config.size("qk_rope_head_dim"))
    routers = config.per_layer("mlp_layer_types", len(strides))
    hashed = routers.count("hash_moe") if routers else config.size("num_hash_layers", least=0)
    table = Unsplit(elements=2 * config.size("vocab_size") * config.size("num_experts_per_tok"))
    rest = (
        *attrs.evolve(DEEPSEEK_EXPERTS, name="ffn").parts(config),
        HyperConnections(streams=config.size("hc_mult")),
        Unsplit(elements=2 * hidden),
    )
    indexer = Indexer(
        name="attn",
        heads=config.size("index_n_heads"),
        head_dim=config.size("index_head_dim"),
        query_rank=query_rank,
        stride=_INDEXED_STRIDE,
    )

    @functools.cache
    def layer(stride: int) -> Layer:
        attention = CompressedAttention(
            heads=config.size("num_attention_heads"),
            query_rank=query_rank,
            latent_rank=width - rope_dim,
            rope_dim=rope_dim,
            nope_dim=width - rope_dim,
            value_dim=width,
            top_k=config.size("index_topk"),
            window=config.size("sliding_window"),
            stride=stride,
            output_groups=config.size("o_groups"),
            output_rank=config.size("o_lora_rank"),
        )
        return attention, *[indexer] * (stride == _INDEXED_STRIDE), *rest

    return [(*layer(stride), *[table] * (i < hashed)) for i, stride in enumerate(strides)]


FAMILIES = {
    "deepseek_v2": Family(
        architecture="DeepseekV2",
        layers=_DEEPSEEK,
        defaults=defaults(2048, q_lora_rank=1536, n_shared_experts=2),
    ),
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": Family(
        architecture="DeepseekV32",
        layers=with_indexers(_DEEPSEEK),
        defaults=_V3_DEFAULTS | {"max_position_embeddings": 163840, "index_n_heads": 64},
    ),
    "deepseek_v4": Family(
        architecture="DeepseekV4",
        layers=_deepseek_v4,
        defaults=defaults(
            1048576,
            window=128,
            head_dim=512,
            qk_rope_head_dim=64,
            q_lora_rank=1024,
            o_groups=8,
            o_lora_rank=1024,
            index_n_heads=64,
            index_head_dim=128,
            index_topk=512,
            hc_mult=4,
            num_hash_layers=3,
            n_shared_experts=1,
        ),
    ),
    "kimi_k2": _DEEPSEEK_V3,
}
