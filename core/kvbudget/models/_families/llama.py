"""Llama, and the families that only vary its layers."""

import attrs

from kvbudget.models import _patterns as patterns
from kvbudget.models._families.common import LLAMA, defaults
from kvbudget.models._family import Family
from kvbudget.models._patterns import all_but_every
from kvbudget.models._transformer import Mixture, Transformer

_OLMO2 = Transformer(qk_norm="per_head")


FAMILIES = {
    "llama": Family(architecture="Llama", layers=LLAMA, defaults=defaults(2048)),
    "llama4_text": Family(
        architecture="Llama4",
        layers=Transformer(
            local="chunked",
            local_layers=patterns.with_rope,
            mlp_name="feed_forward",
            mlp_width="intermediate_size_mlp",
            mixture=Mixture(
                layers=patterns.llama4_routed,
                name="feed_forward",
                width="intermediate_size",
                shared_width="intermediate_size",
            ),
        ),
        defaults=defaults(131072, kv_heads=8, head_dim=128, attention_chunk_size=8192),
    ),
    "olmo": Family(
        architecture="Olmo",
        layers=Transformer(norm_vectors=0),
        defaults=defaults(2048),
        final_norm_vectors=0,
    ),
    "olmo2": Family(architecture="Olmo2", layers=_OLMO2, defaults=defaults(2048)),
    "olmo3": Family(
        architecture="Olmo3",
        layers=attrs.evolve(_OLMO2, local_layers=all_but_every("sliding_window_pattern", 4)),
        defaults=defaults(2048, window=4096),
        ignores=("sliding_window_pattern",),
    ),
    "olmoe": Family(
        architecture="Olmoe",
        layers=attrs.evolve(_OLMO2, mixture=Mixture(width="intermediate_size")),
        defaults=defaults(4096),
    ),
    "seed_oss": Family(
        architecture="SeedOss",
        layers=Transformer(output_bias="attention_out_bias"),
        defaults=defaults(524288, kv_heads=8, head_dim=128, attention_bias=True),
    ),
    "smollm3": Family(
        architecture="SmolLM3",
        layers=Transformer(local_layers=patterns.without_rope, window_switch="use_sliding_window"),
        defaults=defaults(32768, kv_heads=4, tied=True),
    ),
}
