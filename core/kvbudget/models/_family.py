"""What describes a model family, and the spellings that configs use for the same field."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs

from kvbudget.models._config import Config
from kvbudget.models._parts import Layer

# Spellings that the families which have these fields use interchangeably.
ALIASES = {
    "num_experts": ("num_local_experts", "n_routed_experts"),
    "num_experts_per_tok": ("top_k_experts", "experts_per_token"),
    "moe_intermediate_size": ("expert_intermediate_size",),
    "mamba_num_heads": ("mamba_n_heads",),
    "mamba_n_groups": ("n_groups",),
    "mamba_d_state": ("ssm_state_size",),
    "mamba_d_conv": ("conv_kernel",),
    "dtype": ("torch_dtype",),
}


@attrs.frozen(kw_only=True, eq=False, repr=False, slots=False)
class Family:
    """``architecture`` is a pattern for how the family's class names begin.

    ``position_offset`` is set for learned positions: the rows that the table has beyond the
    context. ``aliases`` are the family's own spellings, and ``ignores`` lists fields that its
    layers do not follow, although other families' do.
    """

    architecture: str
    layers: Callable[[Config], list[Layer]]
    defaults: Mapping[str, Any]
    final_norm_vectors: int = 1
    position_offset: int | None = None
    head_bias: bool = False
    aliases: Mapping[str, tuple[str, ...]] = attrs.field(factory=dict)
    ignores: tuple[str, ...] = ()
    vocab_field: str = "vocab_size"
    has_embedding_projection: bool = False
    has_layer_inputs: bool = False
