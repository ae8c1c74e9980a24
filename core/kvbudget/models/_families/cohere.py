"""Cohere's Command."""

import attrs

from kvbudget.models._families.common import (
    defaults,
)
from kvbudget.models._family import Family
from kvbudget.models._patterns import all_but_every
from kvbudget.models._transformer import Transformer

_COHERE = Transformer(norm_vectors=1, qk_norm="per_head", qk_norm_switch="use_qk_norm")


FAMILIES = {
    "cohere": Family(architecture="Cohere", layers=_COHERE, defaults=defaults(8192, tied=True)),
    "cohere2": Family(
        architecture="Cohere2",
        layers=attrs.evolve(_COHERE, local_layers=all_but_every("sliding_window_pattern", 4)),
        defaults=defaults(8192, tied=True, window=4096),
    ),
}
