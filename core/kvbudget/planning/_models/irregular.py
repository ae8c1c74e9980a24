"""Reading the families whose layers do not follow the usual transformer's pattern."""

import functools

import attrs

from kvbudget._errors import InputError, UnsupportedError
from kvbudget._layout.groups import Kind
from kvbudget.planning._models.config import Config
from kvbudget.planning._models.parts import Attention, Layer, Mamba2, Mlp, Part, Unsplit
from kvbudget.planning._models.patterns import all_but_every
from kvbudget.planning._models.transformer import Mixture, Transformer

_NEMOTRON_SYMBOLS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
_NEWER_LAYER_NAMES = {"linear_attention": "mamba", "full_attention": "attention"}


def chatglm(config: Config) -> list[Layer]:
    if config.get("quantization_bit"):
        raise UnsupportedError("ChatGLM's own quantization ('quantization_bit') is not modelled")
    shape = Transformer(
        attention_name="self_attention",
        input_bias="add_qkv_bias",
        output_bias="add_bias_linear",
        mlp_bias="add_bias_linear",
        mlp_width="ffn_hidden_size",
    )
    attention = shape.attention(config, "sliding")
    if config.flag("multi_query_attention"):
        attention = attrs.evolve(attention, kv_heads=config.size("multi_query_group_num", 1))
    norms = Unsplit(elements=2 * config.size("hidden_size"))
    layer = attention, *shape.feed_forward(config, routed=False), norms
    return [layer] * config.size("num_hidden_layers")


def falcon(config: Config) -> list[Layer]:
    renewed = config.flag("new_decoder_architecture")
    heads = config.size("num_attention_heads")
    if renewed:
        kv_heads = config.size("num_kv_heads", heads)
    else:
        kv_heads = 1 if config.flag("multi_query") else heads
    two_norms = renewed or not config.flag("parallel_attn")
    shape = Transformer(
        input_bias="bias",
        output_bias="bias",
        mlp_bias="bias",
        gated_mlp=False,
        mlp_width="ffn_hidden_size",
        mlp_widening=4,
    )
    layer = (
        attrs.evolve(shape.attention(config, "full"), kv_heads=kv_heads),
        *shape.feed_forward(config, routed=False),
        Unsplit(elements=(4 if two_norms else 2) * config.size("hidden_size")),
    )
    return [layer] * config.size("num_hidden_layers")


def gemma4(config: Config) -> list[Layer]:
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


def mimo_v2(config: Config) -> list[Layer]:
    """Windowed layers have their own head counts, and values are narrower than keys."""
    config.get("attention_chunk_size")  # A leftover in the config, which vLLM removes.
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


def nemotron_h(config: Config) -> list[Layer]:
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
    )
    shape = Transformer(attention_name="mixer", mlp_name="mixer", gated_mlp=False, mixture=mixture)
    norm = Unsplit(elements=config.size("hidden_size"))

    @functools.cache
    def layer(name: str) -> Layer:
        match _NEWER_LAYER_NAMES.get(name, name):
            case "mamba":
                return _mamba(config, "mixer", config.size("mamba_head_dim")), norm
            case "attention":
                return shape.attention(config, "sliding"), norm
            case "mlp" | "moe":
                return *shape.feed_forward(config, routed=name == "moe"), norm
        raise UnsupportedError(f"{name!r} layers are not modelled for this family")

    return [layer(name) for name in names]


def granite_hybrid(config: Config) -> list[Layer]:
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
        "mamba": _mamba(config, "mamba", head_dim),
        "attention": Transformer().attention(config, "full"),
    }
    layers = {name: (mixer, *rest) for name, mixer in mixers.items()}
    try:
        return [layers[_NEWER_LAYER_NAMES.get(name, name)] for name in names]
    except KeyError as error:
        raise UnsupportedError(f"{error} layers are not modelled for this family") from None


def _mamba(config: Config, name: str, head_dim: int) -> Mamba2:
    return Mamba2(
        name=name,
        heads=config.size("mamba_num_heads"),
        head_dim=head_dim,
        groups=config.size("mamba_n_groups"),
        state_size=config.size("mamba_d_state"),
        kernel=config.size("mamba_d_conv", 4),
    )
