"""Alibaba's Qwen, and Xiaomi's MiMo, which began as Qwen2."""

import functools

import attrs

from kvbudget._errors import InputError
from kvbudget.models import _patterns as patterns
from kvbudget.models._config import Config
from kvbudget.models._families.common import (
    defaults,
)
from kvbudget.models._family import Family
from kvbudget.models._parts import Attention, Layer, Unsplit
from kvbudget.models._patterns import all_but_every
from kvbudget.models._transformer import Mixture, Transformer

_QWEN2 = Transformer(
    local_layers=patterns.past_window_layers,
    window_switch="use_sliding_window",
    input_bias=True,
    output_bias=False,
)
_QWEN3 = attrs.evolve(
    _QWEN2, input_bias="attention_bias", output_bias="attention_bias", qk_norm="shared"
)
_QWEN_EXPERTS = Mixture(
    layers=patterns.qwen_routed, shared_width="shared_expert_intermediate_size", shared_gate=True
)
_QWEN_HYBRID = Transformer(
    local="recurrent",
    local_layers=all_but_every("full_attention_interval", 4),
    gated_attention="attn_output_gate",
    qk_norm="shared",
)
_QWEN_HYBRID_DEFAULTS = defaults(
    32768, kv_heads=2, head_dim=256, attn_output_gate=True, partial_rotary_factor=0.25
)
_QWEN3_5 = Family(
    architecture="Qwen3_5",
    layers=_QWEN_HYBRID,
    defaults=_QWEN_HYBRID_DEFAULTS | {"num_key_value_heads": 4},
)


def _mimo_v2(config: Config) -> list[Layer]:
    """Windowed layers have their own head counts, and values are narrower than keys."""
    config.get("attention_chunk_size")  # A leftover in the config, which nothing reads.
    count = config.size("num_hidden_layers")
    windowed = config.per_layer("hybrid_layer_pattern", count)
    routed = config.per_layer("moe_layer_freq", count)
    if not (windowed and routed):
        raise InputError(f"{config.name} needs 'hybrid_layer_pattern' and 'moe_layer_freq'")
    shape = Transformer(mixture=Mixture(float32_router=True))
    norms = Unsplit(elements=2 * config.size("hidden_size"))

    @functools.cache
    def layer(sliding: bool, has_experts: bool) -> Layer:
        prefix = "swa_" if sliding else ""
        head_dim = config.size(f"{prefix}head_dim")
        attention = Attention(
            heads=config.size(f"{prefix}num_attention_heads"),
            kv_heads=config.size(f"{prefix}num_key_value_heads"),
            head_dim=head_dim,
            value_dim=config.size(f"{prefix}v_head_dim", head_dim),
            kind="sliding" if sliding else "full",
            span=config.size("sliding_window_size") if sliding else 0,
        )
        return attention, *shape.feed_forward(config, has_experts), norms

    return [layer(kind == 1, bool(moe)) for kind, moe in zip(windowed, routed, strict=True)]


FAMILIES = {
    "qwen2": Family(
        architecture="Qwen2", layers=_QWEN2, defaults=defaults(32768, kv_heads=32, window=4096)
    ),
    "qwen2_moe": Family(
        architecture="Qwen2Moe",
        layers=attrs.evolve(
            _QWEN2, local_layers=patterns.even_window_layers, mixture=_QWEN_EXPERTS
        ),
        defaults=defaults(32768, kv_heads=16, window=4096, shared_expert_intermediate_size=5632),
    ),
    "qwen3": Family(
        architecture="Qwen3",
        layers=_QWEN3,
        defaults=defaults(32768, kv_heads=32, window=4096, head_dim=128),
    ),
    "qwen3_moe": Family(
        architecture="Qwen3Moe",
        layers=attrs.evolve(_QWEN3, local_layers=None, mixture=_QWEN_EXPERTS),
        defaults=defaults(32768, kv_heads=4, window=4096),
    ),
    "qwen3_next": Family(
        architecture="Qwen3Next",
        layers=attrs.evolve(_QWEN_HYBRID, mixture=_QWEN_EXPERTS),
        defaults=_QWEN_HYBRID_DEFAULTS,
    ),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": attrs.evolve(
        _QWEN3_5,
        architecture="Qwen3_5Moe",
        layers=attrs.evolve(_QWEN_HYBRID, mixture=_QWEN_EXPERTS),
        defaults=_QWEN_HYBRID_DEFAULTS,
    ),
    "mimo": Family(architecture="MiMo", layers=_QWEN2, defaults=defaults(32768, kv_heads=32)),
    "mimo_v2_flash": Family(architecture="MiMoV2Flash", layers=_mimo_v2, defaults=defaults(32768)),
}
