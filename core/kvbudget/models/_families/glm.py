"""Zhipu's GLM."""

import attrs

from kvbudget._errors import UnsupportedError
from kvbudget.models._config import Config
from kvbudget.models._families.common import DEEPSEEK_EXPERTS, defaults, with_indexers
from kvbudget.models._family import Family
from kvbudget.models._parts import Layer, Unsplit
from kvbudget.models._transformer import Transformer

_GLM_EXPERTS = attrs.evolve(DEEPSEEK_EXPERTS, float32_router=True)
_GLM = defaults(131072, kv_heads=2, head_dim=128, attention_bias=True)


def _chatglm(config: Config) -> list[Layer]:
    if config.get("quantization_bit"):
        raise UnsupportedError("ChatGLM's own quantization ('quantization_bit') is not modelled")
    shape = Transformer(
        attention_name="self_attention",
        input_bias="add_qkv_bias",
        output_bias="add_bias_linear",
        mlp_bias="add_bias_linear",
        mlp_width="ffn_hidden_size",
    )
    attention = shape.attention(config, shape.kinds(config)[0])
    if config.flag("multi_query_attention"):
        attention = attrs.evolve(attention, kv_heads=config.size("multi_query_group_num", 1))
    norms = Unsplit(elements=2 * config.size("hidden_size"))
    layer = attention, *shape.feed_forward(config, routed=False), norms
    return [layer] * config.size("num_hidden_layers")


FAMILIES = {
    "chatglm": Family(
        architecture="ChatGLM",
        layers=_chatglm,
        defaults=defaults(2048),
        aliases={"num_hidden_layers": ("num_layers",), "max_position_embeddings": ("seq_length",)},
        ignores=("head_dim", "num_key_value_heads"),
        vocab_field="padded_vocab_size",
    ),
    "glm": Family(architecture="Glm", layers=Transformer(output_bias=False), defaults=_GLM),
    "glm4": Family(
        architecture="Glm4",
        layers=Transformer(output_bias=False, norm_vectors=4),
        defaults=_GLM,
    ),
    "glm4_moe": Family(
        architecture="Glm4Moe",
        layers=Transformer(
            output_bias=False,
            qk_norm="shared",
            qk_norm_switch="use_qk_norm",
            mixture=_GLM_EXPERTS,
        ),
        defaults=defaults(131072, kv_heads=8, first_k_dense_replace=1, n_shared_experts=1),
        ignores=("moe_layer_freq",),
    ),
    "glm_moe_dsa": Family(
        architecture="GlmMoeDsa",
        layers=with_indexers(Transformer(latent=True, mixture=DEEPSEEK_EXPERTS)),
        defaults=defaults(
            202752, q_lora_rank=2048, first_k_dense_replace=3, n_shared_experts=1, index_n_heads=32
        ),
    ),
    "glm4_moe_lite": Family(
        architecture="Glm4MoeLite",
        layers=Transformer(latent=True, mixture=_GLM_EXPERTS),
        defaults=defaults(202752, q_lora_rank=768, first_k_dense_replace=1, n_shared_experts=1),
    ),
}
