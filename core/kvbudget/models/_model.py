"""From a config to a model's shapes, or to a refusal that names what is not modelled."""

import re
from collections.abc import Mapping
from typing import Any

import attrs

from kvbudget._errors import InputError, UnsupportedError
from kvbudget.models._config import Config
from kvbudget.models._families import FAMILIES
from kvbudget.models._family import ALIASES, Family
from kvbudget.models._parts import Attention, LatentAttention, Layer, Part
from kvbudget.models._vision import WRAPPERS, Tower

# Fields that change the cache or the weights. One that is set, and that the family's reader did
# not ask for, means that the model is not what its model_type says.
_CACHE_FEATURES = {
    "compress_ratios": "a compressed cache",
    "index_topk": "sparse attention with an indexer cache",
    "sparse_attention_config": "sparse attention",
    "block_configs": "a different searched shape for each layer",
    "dual_chunk_attention_config": "dual chunk attention",
    "linear_attn_config": "Kimi delta attention",
    "dsa_config": "sparse attention with an indexer cache",
    "cross_attention_layers": "cross-attention",
    "add_cross_attention": "cross-attention",
    "is_encoder_decoder": "an encoder and a decoder",
}
_FEATURES = _CACHE_FEATURES | {
    "per_layer_config": "a different shape for each layer",
    "linear_num_value_heads": "linear attention",
    "hybrid_override_pattern": "Mamba layers",
    "mamba_d_state": "Mamba layers",
    "ssm_state_size": "Mamba layers",
    "ssm_cfg": "Mamba layers",
    "kv_lora_rank": "latent attention",
    "attention_chunk_size": "chunked attention",
    "num_kv_shared_layers": "layers that share a cache",
    "num_experts": "a mixture of experts",
    "num_local_experts": "a mixture of experts",
    "n_routed_experts": "a mixture of experts",
    "vision_config": "a vision tower",
    "audio_config": "an audio tower",
    "vision_n_layers": "a vision tower",
    "vision_lora": "a vision adapter",
}
_TIED = "tie_word_embeddings"
_GENERATING = r"(ForCausalLM|LMHeadModel|ForConditionalGeneration|(?<=ChatGLM)Model)"


@attrs.frozen(kw_only=True, eq=False, repr=False, slots=False)
class Model:
    """A decoder's shapes, before they are split over ranks. Sizes are in elements.

    ``position_elements`` are whole on every rank, and ``layer_input_elements`` are split.
    ``rotary_elements`` is the table of sines and cosines. ``config`` is the text model's, with the
    family's defaults, and ``wrapper`` the ``model_type`` of a multimodal model that holds it.
    """

    family_name: str
    family: Family
    wrapper: str | None
    architecture: str | None
    config: Config
    layers: tuple[Layer, ...]
    parts: tuple[Part, ...]
    hidden: int
    vocab: int
    embedding_width: int
    tied: bool
    position_elements: int
    layer_input_elements: int
    rotary_elements: int
    dtype: str
    tower: Tower | None

    def has(self, kind: type) -> bool:
        return any(isinstance(part, kind) for part in self.parts)

    @property
    def modalities(self) -> tuple[str, ...]:
        """The inputs that the tower takes."""
        return WRAPPERS[self.wrapper].modalities if self.wrapper else ()


def text_config(fields: Mapping[str, Any]) -> tuple[str, Config]:
    """Give the text model's family, and its fields with that family's defaults."""
    name, text_fields = _text_family(Config(fields, aliases=ALIASES))
    family = FAMILIES[name]
    return name, Config(
        text_fields,
        defaults=family.defaults,
        aliases={**ALIASES, **family.aliases},
        ignored=family.ignores,
    )


def read_model(fields: Mapping[str, Any], changes: Mapping[str, Any] | None = None) -> Model:
    """Read a ``config.json``. Raises ``UnsupportedError``, naming what is not modelled.

    ``changes`` replace fields of the text model, where an engine reads them in its own way.
    """
    outer = Config(fields, aliases=ALIASES)
    name, config = text_config(fields)
    config.fields = {**config.fields, **(changes or {})}
    family = FAMILIES[name]
    if (
        config.get("use_bidirectional_attention") in (True, "all")
        or config.get("is_causal") is False
    ):
        raise UnsupportedError("bidirectional attention keeps no KV cache, and is not modelled")
    layers = tuple(family.layers(config))
    parts = _parts(layers)
    attention = [part for part in parts if isinstance(part, Attention | LatentAttention)]
    if not attention:
        raise UnsupportedError("a model with no attention layers is not modelled")
    hidden, vocab = config.size("hidden_size"), config.size(family.vocab_field)
    wrapper = WRAPPERS.get(outer.text("model_type"))
    if wrapper:
        config.read.update(("vision_config", "audio_config"))
    _refuse_features(config, _FEATURES, name)

    projects = family.has_embedding_projection
    embedding_width = config.size("word_embed_proj_dim", hidden) if projects else hidden
    positions = config.size("max_position_embeddings")
    position_elements = 0 if embedding_width == hidden else 2 * hidden * embedding_width
    if family.position_offset is not None:
        position_elements += hidden * (positions + family.position_offset)
    layer_inputs = 0
    if family.has_layer_inputs:
        layer_inputs = len(layers) * config.size("hidden_size_per_layer_input", 0, least=0)
    rotary_widths = {
        part.head_dim if isinstance(part, Attention) else part.rope_dim for part in attention
    }
    rotary_share = config.section("rope_parameters").number(
        "partial_rotary_factor", config.number("partial_rotary_factor", 1)
    ) * (family.position_offset is None)
    return Model(
        family_name=name,
        family=family,
        wrapper=outer.text("model_type") if wrapper else None,
        architecture=next(map(str, outer.items("architectures")), None),
        config=config,
        layers=layers,
        parts=parts,
        hidden=hidden,
        vocab=vocab,
        embedding_width=embedding_width,
        tied=config.flag(_TIED),
        position_elements=position_elements,
        layer_input_elements=layer_inputs
        * (config.size("vocab_size_per_layer_input", vocab, least=0) + hidden),
        rotary_elements=int(positions * sum(rotary_widths) * min(rotary_share, 1)),
        dtype=outer.text("dtype") or config.text("dtype"),
        tower=wrapper.tower(outer, hidden) if wrapper else None,
    )


def _parts(layers: tuple[Layer, ...]) -> tuple[Part, ...]:
    return tuple(dict.fromkeys(part for layer in dict.fromkeys(layers) for part in layer))


def _text_family(outer: Config) -> tuple[str, Mapping[str, Any]]:
    """Find the family and the fields of the text model, which a wrapper may nest."""
    model_type = outer.text("model_type")
    if not model_type:
        raise InputError("config.json has no 'model_type'; use the model's complete config")
    nested = outer.section("text_config")
    if model_type in WRAPPERS:
        inner = nested.text("model_type")
        name = inner if inner in FAMILIES else WRAPPERS[model_type].text_family
        stem = r"\w+"
    elif model_type in FAMILIES:
        name, stem = model_type, FAMILIES[model_type].architecture
    else:
        for section in (nested, outer):
            _refuse_features(section, _CACHE_FEATURES, model_type)
        raise UnsupportedError(
            f"the model family {model_type!r:.60} is not modelled; those that are: "
            f"{', '.join(sorted([*FAMILIES, *WRAPPERS]))}"
        )
    for architecture in outer.items("architectures")[:1]:
        if not re.fullmatch(stem + _GENERATING, str(architecture), re.IGNORECASE):
            raise UnsupportedError(
                f"the architecture {architecture!r} is not modelled; only the text-generating "
                f"form of the family {model_type!r} is"
            )
    if model_type not in WRAPPERS or not nested.fields:
        return name, outer.fields
    # transformers saves each level's own default, so a level that unties is the one to believe.
    ties = {level.flag(_TIED) for level in (outer, nested) if level.get(_TIED) is not None}
    return name, {**nested.fields, _TIED: all(ties) if ties else None}


def _refuse_features(config: Config, features: Mapping[str, str], family_name: str) -> None:
    for key, feature in features.items():
        if config.fields.get(key) and key not in config.read:
            raise UnsupportedError(
                f"this {family_name!r} model has {feature} ({key!r}), which is not modelled for "
                "the family"
            )
