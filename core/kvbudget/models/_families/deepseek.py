"""DeepSeek, and Moonshot's Kimi, which shares its layers."""

from kvbudget.models._families.common import DEEPSEEK_EXPERTS, defaults
from kvbudget.models._family import Family
from kvbudget.models._transformer import Transformer

_DEEPSEEK = Transformer(latent=True, mixture=DEEPSEEK_EXPERTS)
_DEEPSEEK_V3 = Family(
    architecture="DeepseekV3",
    layers=_DEEPSEEK,
    defaults=defaults(4096, q_lora_rank=1536, first_k_dense_replace=3, n_shared_experts=1),
)


FAMILIES = {
    "deepseek_v2": Family(
        architecture="DeepseekV2",
        layers=_DEEPSEEK,
        defaults=defaults(2048, q_lora_rank=1536, n_shared_experts=2),
    ),
    "deepseek_v3": _DEEPSEEK_V3,
    "kimi_k2": _DEEPSEEK_V3,
}
