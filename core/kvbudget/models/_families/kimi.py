"""Moonshot's Kimi Linear, which is also the text model of Kimi K3."""

import functools

import attrs

from kvbudget.models._config import Config
from kvbudget.models._families.common import DEEPSEEK_EXPERTS, defaults
from kvbudget.models._family import Family
from kvbudget.models._parts import DeltaAttention, Layer, Part, Unsplit
from kvbudget.models._transformer import Transformer, latent_attention

_EXPERTS = attrs.evolve(
    DEEPSEEK_EXPERTS, name="block_sparse_moe", latent_width="routed_expert_hidden_size"
)


def _kimi_linear(config: Config) -> list[Layer]:
    linear = config.section("linear_attn_config")
    recurrent = set(linear.items("kda_layers"))  # These count from 1.
    vectors = 6 if config.optional_size("attn_res_block_size") else 2
    norms = Unsplit(elements=vectors * config.size("hidden_size"))
    feed_forward = functools.cache(
        functools.partial(Transformer(mixture=_EXPERTS).feed_forward, config)
    )

    @functools.cache
    def mixer(is_recurrent: bool) -> Part:
        if not is_recurrent:
            gated = config.flag("mla_use_output_gate")
            return attrs.evolve(latent_attention(config), gated=gated)
        heads, width = linear.size("num_heads"), linear.size("head_dim")
        return DeltaAttention(
            key_heads=heads,
            value_heads=heads,
            key_dim=width,
            value_dim=width,
            kernel=linear.size("short_conv_kernel_size"),
            full_rank_gate=linear.flag("use_full_rank_gate"),
        )

    return [
        (mixer(index + 1 in recurrent), *feed_forward(_EXPERTS.layers(config, index)), norms)
        for index in range(config.size("num_hidden_layers"))
    ]


FAMILIES = {
    "kimi_linear": Family(
        architecture="KimiLinear",
        layers=_kimi_linear,
        defaults=defaults(4096, partial_rotary_factor=0, mamba_ssm_dtype="float32"),
        aliases={
            "num_experts_per_tok": ("num_experts_per_token",),
            "n_shared_experts": ("num_shared_experts",),
        },
    ),
}
