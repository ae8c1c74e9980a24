"""IBM's Granite."""

import attrs

from kvbudget._errors import UnsupportedError
from kvbudget.models._config import Config
from kvbudget.models._families.common import (
    LLAMA,
    MIXTRAL_EXPERTS,
    NEWER_LAYER_NAMES,
    defaults,
    mamba,
)
from kvbudget.models._family import Family
from kvbudget.models._parts import Layer, Mlp, Part, Unsplit
from kvbudget.models._transformer import Mixture, Transformer


def _granite_hybrid(config: Config) -> list[Layer]:
    """Mamba-2 or attention, then a shared MLP beside any experts."""
    hidden = config.size("hidden_size")
    count = config.size("num_hidden_layers")
    names = config.per_layer("layer_types", count) or ["mamba"] * count
    rest: Layer = (Unsplit(elements=2 * hidden),)
    if width := config.optional_size("shared_intermediate_size"):
        rest += (Mlp(name="shared_mlp", width=width),)
    if config.optional_size("num_experts"):
        rest += Mixture(name="block_sparse_moe", width="intermediate_size").parts(config)
    head_dim = config.size("mamba_expand", 2) * hidden // config.size("mamba_num_heads")
    mixers: dict[str, Part] = {
        "mamba": mamba(config, "mamba", head_dim),
        "attention": Transformer().attention(config, "full"),
    }
    layers = {name: (mixer, *rest) for name, mixer in mixers.items()}
    try:
        return [layers[NEWER_LAYER_NAMES.get(name, name)] for name in names]
    except KeyError as error:
        raise UnsupportedError(f"{error} layers are not modelled for this family") from None


FAMILIES = {
    "granite": Family(architecture="Granite", layers=LLAMA, defaults=defaults(2048)),
    "granitemoe": Family(
        architecture="GraniteMoe",
        layers=attrs.evolve(LLAMA, mixture=MIXTRAL_EXPERTS),
        defaults=defaults(2048),
    ),
    "granitemoehybrid": Family(
        architecture="GraniteMoeHybrid",
        layers=_granite_hybrid,
        defaults=defaults(
            2048, mamba_num_heads=128, mamba_n_groups=1, mamba_d_state=256, num_experts=8
        ),
    ),
}
