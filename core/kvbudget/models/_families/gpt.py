"""OpenAI's families, and those in the style of GPT-2."""

import attrs

from kvbudget.models import _patterns as patterns
from kvbudget.models._config import Config
from kvbudget.models._families.common import BIASED, defaults
from kvbudget.models._family import Family
from kvbudget.models._parts import Layer, Unsplit
from kvbudget.models._transformer import Mixture, Transformer

_SIZES = {
    "hidden_size": ("n_embd", "n_embed"),
    "num_hidden_layers": ("n_layer",),
    "num_attention_heads": ("n_head",),
}
_WHOLE_HEADS = ("num_key_value_heads", "head_dim")


def _falcon(config: Config) -> list[Layer]:
    renewed = config.flag("new_decoder_architecture")
    heads = config.size("num_attention_heads")
    if renewed:
        kv_heads = config.size("num_kv_heads", heads)
    else:
        kv_heads = 1 if config.flag("multi_query") else heads
    two_norms = renewed or not config.flag("parallel_attn")
    shape = Transformer(
        input_bias="bias",
        output_bias="bias",
        mlp_bias="bias",
        gated_mlp=False,
        mlp_width="ffn_hidden_size",
        mlp_widening=4,
    )
    layer = (
        attrs.evolve(shape.attention(config, "full"), kv_heads=kv_heads),
        *shape.feed_forward(config, routed=False),
        Unsplit(elements=(4 if two_norms else 2) * config.size("hidden_size")),
    )
    return [layer] * config.size("num_hidden_layers")


FAMILIES = {
    "falcon": Family(
        architecture="Falcon",
        layers=_falcon,
        defaults=defaults(2048, tied=True, multi_query=True, parallel_attn=True),
        aliases=_SIZES,
        ignores=_WHOLE_HEADS,
        final_norm_vectors=2,
    ),
    "gpt2": Family(
        architecture="GPT2",
        layers=attrs.evolve(BIASED, attention_name="attn", mlp_width="n_inner", mlp_widening=4),
        aliases=_SIZES | {"max_position_embeddings": ("n_positions",)},
        ignores=_WHOLE_HEADS,
        defaults=defaults(1024, tied=True),
        final_norm_vectors=2,
        position_offset=0,
    ),
    "gpt_neox": Family(
        architecture="GPTNeoX",
        layers=attrs.evolve(BIASED, input_bias="attention_bias", output_bias="attention_bias"),
        defaults=defaults(2048, attention_bias=True),
        ignores=_WHOLE_HEADS,
        final_norm_vectors=2,
    ),
    "gpt_oss": Family(
        architecture="GptOss",
        layers=Transformer(
            local_layers=patterns.even, mixture=Mixture(width="intermediate_size", bias=True)
        ),
        defaults=defaults(131072, kv_heads=8, window=128, head_dim=64, attention_bias=True),
    ),
    "opt": Family(
        architecture="OPT",
        layers=attrs.evolve(BIASED, mlp_width="ffn_dim"),
        ignores=_WHOLE_HEADS,
        has_embedding_projection=True,
        defaults=defaults(2048, tied=True),
        final_norm_vectors=2,
        position_offset=2,
    ),
    "starcoder2": Family(
        architecture="Starcoder2",
        layers=attrs.evolve(
            BIASED, input_bias="use_bias", output_bias="use_bias", mlp_bias="use_bias"
        ),
        defaults=defaults(4096, kv_heads=2, tied=True, use_bias=True),
        final_norm_vectors=2,
    ),
}
