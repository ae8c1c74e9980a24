"""Google's Gemma."""

import functools

import attrs

from kvbudget.models import _patterns as patterns
from kvbudget.models._config import Config
from kvbudget.models._families.common import (
    defaults,
)
from kvbudget.models._family import Family
from kvbudget.models._parts import Kind, Layer, Mlp, Unsplit
from kvbudget.models._patterns import all_but_every
from kvbudget.models._transformer import Mixture, Transformer

_GEMMA = defaults(8192, kv_heads=4, tied=True, window=4096, head_dim=256, vocab_size=256000)


def _gemma4(config: Config) -> list[Layer]:
    """Global layers have wider heads, and the last layers may read an earlier layer's cache."""
    shape = Transformer(local_layers=all_but_every("sliding_window_pattern", 6))
    kinds = shape.kinds(config)
    kinds[-1] = "full"
    hidden = config.size("hidden_size")
    first_borrower = len(kinds) - config.size("num_kv_shared_layers", 0, least=0)
    overrides = config.section("per_layer_config")
    overridden = {str(key).lstrip("0") or "0": key for key in overrides.fields}
    experts: Layer = ()
    if config.optional_size("num_experts"):
        experts = (*Mixture(name="").parts(config), Unsplit(elements=4 * hidden))
    inputs = config.size("hidden_size_per_layer_input", least=0)

    @functools.cache
    def layer(kind: Kind, head_dim: int | None, kv_heads: int | None, borrows: bool) -> Layer:
        attention = shape.attention(config, kind)
        head_dim = head_dim or attention.head_dim
        doubled = borrows and config.flag("use_double_wide_mlp")
        return (
            attrs.evolve(
                attention,
                head_dim=head_dim,
                value_dim=head_dim,
                kv_heads=kv_heads or attention.kv_heads,
                borrows_cache=borrows,
            ),
            Mlp(width=config.size("intermediate_size") * (1 + doubled)),
            *experts,
            Unsplit(elements=hidden * (4 + 2 * inputs + bool(inputs)) + 2 * head_dim),
        )

    def heads(index: int) -> tuple[int | None, int | None]:
        if overridden:
            own = overrides.section(overridden.get(str(index), ""))
            return own.optional_size("head_dim"), own.optional_size("num_key_value_heads")
        if kinds[index] != "full":
            return None, None
        fewer = config.flag("attention_k_eq_v")
        kv_heads = config.optional_size("num_global_key_value_heads") if fewer else None
        return config.size("global_head_dim", 512), kv_heads

    return [layer(kind, *heads(i), i >= first_borrower) for i, kind in enumerate(kinds)]


FAMILIES = {
    "gemma": Family(
        architecture="Gemma",
        layers=Transformer(),
        defaults=_GEMMA | {"num_key_value_heads": 16, "sliding_window": None},
    ),
    "gemma2": Family(
        architecture="Gemma2",
        layers=Transformer(local_layers=patterns.even, norm_vectors=4),
        defaults=_GEMMA,
    ),
    "gemma3_text": Family(
        architecture="Gemma3",
        layers=Transformer(
            local_layers=all_but_every("sliding_window_pattern", 6),
            qk_norm="shared",
            norm_vectors=4,
        ),
        defaults=_GEMMA
        | {"max_position_embeddings": 131072, "num_attention_heads": 8, "vocab_size": 262208},
    ),
    "gemma4_text": Family(
        architecture="Gemma4",
        layers=_gemma4,
        ignores=("sliding_window_pattern",),
        has_layer_inputs=True,
        defaults=defaults(
            131072, kv_heads=4, tied=True, window=512, head_dim=256, hidden_size_per_layer_input=256
        ),
    ),
}
