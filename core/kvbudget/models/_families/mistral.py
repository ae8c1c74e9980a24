"""Mistral AI's families."""

from kvbudget.models._families.common import LLAMA, MIXTRAL_EXPERTS, defaults
from kvbudget.models._family import Family
from kvbudget.models._transformer import Transformer

FAMILIES = {
    "ministral": Family(
        # transformers gives this type to a Mistral config that lists its layers.
        architecture="Mi(ni)?stral",
        layers=LLAMA,
        defaults=defaults(131072, kv_heads=8, window=4096),
    ),
    "ministral3": Family(
        architecture="Ministral3",
        layers=LLAMA,
        defaults=defaults(262144, kv_heads=8, head_dim=128),
    ),
    "mistral": Family(
        architecture="Mistral", layers=LLAMA, defaults=defaults(131072, kv_heads=8, window=4096)
    ),
    "mixtral": Family(
        architecture="Mixtral",
        layers=Transformer(mixture=MIXTRAL_EXPERTS),
        defaults=defaults(131072, kv_heads=8, num_experts=8, num_experts_per_tok=2),
    ),
}
