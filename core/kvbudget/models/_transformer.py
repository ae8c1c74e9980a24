"""Reading the layers of a decoder in which attention and a feed-forward block alternate."""

import functools
from typing import Literal

import attrs

from kvbudget._errors import UnsupportedError
from kvbudget.models._config import Config
from kvbudget.models._parts import (
    Attention,
    Experts,
    GatedDeltaNet,
    Kind,
    LatentAttention,
    Layer,
    Mlp,
    Part,
    Unsplit,
)
from kvbudget.models._patterns import Pattern, always

_KINDS: dict[str, Kind] = {
    "full_attention": "full",
    "attention": "full",
    "indexed_attention": "full",
    "deepseek_sparse_attention": "full",
    "sliding_attention": "sliding",
    "chunked_attention": "chunked",
    "linear_attention": "recurrent",
}


def _enabled(config: Config, switch: bool | str) -> bool:
    return config.flag(switch) if isinstance(switch, str) else switch


@attrs.frozen(kw_only=True, eq=False, repr=False, slots=False)
class Mixture:
    """Where a family keeps its experts' sizes, and which layers have experts.

    A shared expert is ``shared_width`` wide, times the field ``shared_count`` if that is named.
    """

    layers: Pattern = always
    name: str = "mlp"
    width: str = "moe_intermediate_size"
    shared_width: str | None = None
    shared_count: str | None = None
    shared_name: str = "shared_expert"
    shared_gate: bool = False
    gated: bool = True
    bias: bool = False
    float32_router: bool = False
    latent_width: str | None = None
    latent_names: tuple[str, ...] = ()

    def parts(self, config: Config) -> Layer:
        experts = Experts(
            name=f"{self.name}.experts".lstrip("."),
            count=config.size("num_experts"),
            active=config.size("num_experts_per_tok"),
            width=config.size(self.width),
            gated=self.gated,
            bias=self.bias,
            latent_names=self.latent_names,
            float32_router=self.float32_router,
            latent=config.optional_size(self.latent_width) if self.latent_width else None,
        )
        width = config.size(self.shared_width, 0, least=0) if self.shared_width else 0
        if self.shared_count:
            width *= config.size(self.shared_count, 0, least=0)
        if not width:
            return (experts,)
        name = f"{self.name}.{self.shared_name}".lstrip(".")
        gate = Unsplit(elements=config.size("hidden_size") * self.shared_gate)
        return experts, Mlp(name=name, width=width, gated=self.gated, is_shared_expert=True), gate


@attrs.frozen(kw_only=True, eq=False, repr=False, slots=False)
class Transformer:
    """The ways in which such decoders differ. A string in place of a bool names a config field.

    Unless the config lists ``layer_types``, the layers that ``local_layers`` picks are of the kind
    ``local``. A family without that pattern has one kind throughout, and all its layers have
    any ``sliding_window`` in the config. ``norm_vectors`` counts norm weights and biases per layer.
    """

    local: Kind = "sliding"
    local_layers: Pattern | None = None
    window_switch: bool | str = True
    attention_name: str = "self_attn"
    input_bias: bool | str = "attention_bias"
    output_bias: bool | str = "attention_bias"
    gated_attention: bool | str = False
    qk_norm: Literal["shared", "per_head"] | None = None
    qk_norm_switch: bool | str = True
    latent: bool = False
    norm_vectors: int = 2
    mlp_name: str = "mlp"
    mlp_width: str = "intermediate_size"
    mlp_widening: int | None = None
    mlp_bias: bool | str = "mlp_bias"
    gated_mlp: bool = True
    mixture: Mixture | None = None

    def __call__(self, config: Config) -> list[Layer]:
        norms = Unsplit(elements=self.norm_vectors * config.size("hidden_size"))
        mixer = functools.cache(functools.partial(self.mixer, config))
        feed_forward = functools.cache(functools.partial(self.feed_forward, config))
        layer = functools.cache(lambda kind, routed: (*mixer(kind), *feed_forward(routed), norms))
        return [
            layer(kind, self.mixture is not None and self.mixture.layers(config, index))
            for index, kind in enumerate(self.kinds(config))
        ]

    def kinds(self, config: Config) -> list[Kind]:
        count = config.size("num_hidden_layers")
        names = config.per_layer("layer_types", count)
        if not names:
            pattern = self.local_layers or always
            return [self.local if pattern(config, index) else "full" for index in range(count)]
        for name in dict.fromkeys(names):
            if _KINDS.get(name) not in ("full", self.local):
                raise UnsupportedError(f"{name!r} layers are not modelled for this family")
        if len(set(names)) > 1 and self.local_layers is None and self._span(config):
            raise UnsupportedError(
                "sliding windows on only some layers ('layer_types') are not modelled for this "
                "family"
            )
        return [_KINDS[name] for name in names]

    def mixer(self, config: Config, kind: Kind) -> Layer:
        if kind == "recurrent":
            return (_gated_delta_net(config),)
        if self.latent:
            return (latent_attention(config),)
        attention = self.attention(config, kind)
        if not (self.qk_norm and _enabled(config, self.qk_norm_switch)):
            return (attention,)
        vectors = 2 if self.qk_norm == "shared" else attention.heads + attention.kv_heads
        return attention, Unsplit(elements=vectors * attention.head_dim)

    def attention(self, config: Config, kind: Kind) -> Attention:
        heads = config.size("num_attention_heads")
        head_dim = config.size("head_dim", max(1, config.size("hidden_size") // heads))
        span = self._span(config) if kind != "full" else None
        return Attention(
            name=self.attention_name,
            heads=heads,
            kv_heads=config.optional_size("num_key_value_heads") or heads,
            head_dim=head_dim,
            value_dim=head_dim,
            kind=kind if span else "full",
            span=span or 0,
            input_bias=_enabled(config, self.input_bias),
            output_bias=_enabled(config, self.output_bias),
            gated=_enabled(config, self.gated_attention),
        )

    def feed_forward(self, config: Config, routed: bool) -> tuple[Part, ...]:
        if routed and self.mixture:
            return self.mixture.parts(config)
        usual = self.mlp_widening and self.mlp_widening * config.size("hidden_size")
        width = config.size(self.mlp_width, usual)
        bias = _enabled(config, self.mlp_bias)
        return (Mlp(name=self.mlp_name, width=width, gated=self.gated_mlp, bias=bias),)

    def _span(self, config: Config) -> int | None:
        if self.local == "chunked":
            return config.optional_size("attention_chunk_size")
        window = config.optional_size("sliding_window")
        return window if _enabled(config, self.window_switch) else None


def latent_attention(config: Config) -> LatentAttention:
    return LatentAttention(
        heads=config.size("num_attention_heads"),
        query_rank=config.optional_size("q_lora_rank"),
        latent_rank=config.size("kv_lora_rank"),
        rope_dim=config.size("qk_rope_head_dim"),
        nope_dim=config.size("qk_nope_head_dim"),
        value_dim=config.size("v_head_dim"),
    )


def _gated_delta_net(config: Config) -> GatedDeltaNet:
    return GatedDeltaNet(
        key_heads=config.size("linear_num_key_heads"),
        value_heads=config.size("linear_num_value_heads"),
        key_dim=config.size("linear_key_head_dim", 128),
        value_dim=config.size("linear_value_head_dim", 128),
        kernel=config.size("linear_conv_kernel_dim", 4),
    )
