"""Microsoft's Phi."""

import attrs

from kvbudget.models._families.common import (
    BIASED,
    MIXTRAL_EXPERTS,
    defaults,
)
from kvbudget.models._family import Family
from kvbudget.models._transformer import Transformer

FAMILIES = {
    "phi": Family(
        architecture="Phi",
        layers=attrs.evolve(BIASED, norm_vectors=2),
        defaults=defaults(2048),
        final_norm_vectors=2,
        head_bias=True,
    ),
    "phi3": Family(architecture="Phi3", layers=Transformer(), defaults=defaults(4096)),
    "phimoe": Family(
        architecture="PhiMoE",
        layers=Transformer(norm_vectors=4, mixture=MIXTRAL_EXPERTS),
        defaults=defaults(131072, kv_heads=8),
        final_norm_vectors=2,
        head_bias=True,
    ),
}
