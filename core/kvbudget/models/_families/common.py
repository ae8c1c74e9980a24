"""What several lineages share."""

from collections.abc import Callable
from typing import Any

import attrs

from kvbudget.models import _patterns as patterns
from kvbudget.models._config import Config
from kvbudget.models._parts import Layer, Mamba2
from kvbudget.models._sparse import Indexer
from kvbudget.models._transformer import Mixture, Transformer, latent_attention


def defaults(
    context: int,
    *,
    kv_heads: int | None = None,
    tied: bool = False,
    window: int | None = None,
    **others: Any,
) -> dict[str, Any]:
    return {
        "max_position_embeddings": context,
        "num_key_value_heads": kv_heads,
        "tie_word_embeddings": tied,
        "sliding_window": window,
        **others,
    }


LLAMA = Transformer(local_layers=patterns.always)

BIASED = Transformer(
    input_bias=True, output_bias=True, mlp_bias=True, gated_mlp=False, norm_vectors=4
)

DEEPSEEK_EXPERTS = Mixture(
    layers=patterns.deepseek_routed,
    shared_name="shared_experts",
    shared_width="moe_intermediate_size",
    shared_count="n_shared_experts",
)

MIXTRAL_EXPERTS = Mixture(name="block_sparse_moe", width="intermediate_size")

NEWER_LAYER_NAMES = {"linear_attention": "mamba", "full_attention": "attention"}


def mamba(config: Config, name: str, head_dim: int) -> Mamba2:
    return Mamba2(
        name=name,
        heads=config.size("mamba_num_heads"),
        head_dim=head_dim,
        groups=config.size("mamba_n_groups"),
        state_size=config.size("mamba_d_state"),
        kernel=config.size("mamba_d_conv", 4),
    )


def with_indexers(shape: Transformer) -> Callable[[Config], list[Layer]]:
    """DeepSeek's sparse attention. A layer without an indexer reuses an earlier layer's choice."""

    def layers(config: Config) -> list[Layer]:
        attention = attrs.evolve(latent_attention(config), top_k=config.size("index_topk", 2048))
        indexer = Indexer(
            heads=config.size("index_n_heads"),
            head_dim=config.size("index_head_dim", 128),
            query_rank=config.size("q_lora_rank"),
        )
        count = config.size("num_hidden_layers")
        indexed = patterns.indexed_layers(config, count)
        return [
            (attention, *[indexer] * own, *layer[1:])
            for own, layer in zip(indexed, shape(config), strict=True)
        ]

    return layers
