"""NVIDIA's Nemotron."""

import functools

from kvbudget._errors import InputError, UnsupportedError
from kvbudget.models._config import Config
from kvbudget.models._families.common import (
    NEWER_LAYER_NAMES,
    defaults,
    mamba,
)
from kvbudget.models._family import Family
from kvbudget.models._parts import Layer, Unsplit
from kvbudget.models._transformer import Mixture, Transformer

_NEMOTRON_SYMBOLS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}


def _nemotron_h(config: Config) -> list[Layer]:
    """Each layer is one part: Mamba-2, attention, an MLP or experts."""
    pattern = config.text("hybrid_override_pattern")
    names = [_NEMOTRON_SYMBOLS.get(symbol, symbol) for symbol in pattern]
    names = names or config.items("layers_block_type") or config.items("layer_types")
    if not names:
        raise InputError(f"{config.name} has no 'hybrid_override_pattern' or 'layers_block_type'")
    config.checked_size("num_hidden_layers", len(names))
    config.get("num_experts")  # Written into every config, with or without expert layers.
    mixture = Mixture(
        name="mixer",
        shared_name="shared_experts",
        shared_width="moe_shared_expert_intermediate_size",
        shared_count="n_shared_experts",
        gated=False,
        float32_router=True,
        latent_width="moe_latent_size",
        latent_names=("mixer.fc1_latent_proj", "mixer.fc2_latent_proj"),
    )
    shape = Transformer(attention_name="mixer", mlp_name="mixer", gated_mlp=False, mixture=mixture)
    norm = Unsplit(elements=config.size("hidden_size"))

    @functools.cache
    def layer(name: str) -> Layer:
        match NEWER_LAYER_NAMES.get(name, name):
            case "mamba":
                return mamba(config, "mixer", config.size("mamba_head_dim")), norm
            case "attention":
                return shape.attention(config, "sliding"), norm
            case "mlp" | "moe":
                return *shape.feed_forward(config, routed=name == "moe"), norm
        raise UnsupportedError(f"{name!r} layers are not modelled for this family")

    return [layer(name) for name in names]


FAMILIES = {
    "nemotron_h": Family(
        architecture="NemotronH",
        layers=_nemotron_h,
        defaults=defaults(
            4096,
            kv_heads=8,
            head_dim=128,
            mamba_n_groups=8,
            mamba_d_state=128,
            mamba_ssm_cache_dtype="float32",
            n_shared_experts=1,
        ),
    ),
}
