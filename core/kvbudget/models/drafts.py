"""The shapes of the small models that propose tokens for speculative decoding."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import attrs

from kvbudget._errors import InputError, UnsupportedError
from kvbudget.models._config import MOST_LAYERS, Config
from kvbudget.models._files import ModelFiles
from kvbudget.models._model import Model, read_model
from kvbudget.models._parts import Attention, Experts, Layer, Matrix, Mlp, Part, Shard, Split
from kvbudget.models._quantization import Format, Quantization
from kvbudget.models._sparse import CompressedAttention, Indexer

__all__ = ["Draft", "built_in_draft", "built_in_dspark", "read_draft", "speculator_defaults"]

_NAME = "the draft's config.json"
_LLAMAS = ("Llama", "MiniMaxM2", "Mistral", "Qwen2_5vl", "Qwen3vl")
# A draft's class by its method, and the family of its layers.
_CLASSES = {
    "eagle": {"LlamaForCausalLM": "llama", "EagleLlamaForCausalLM": "llama"},
    "eagle3": {
        **{f"{lead}{stem}ForCausalLM": "llama" for stem in _LLAMAS for lead in ("", "Eagle3")},
        "LlamaForCausalLMEagle3": "llama",
        **{f"{lead}Qwen3ForCausalLM": "qwen3" for lead in ("", "Eagle3")},
        **{f"Eagle3DeepseekV{version}ForCausalLM": "deepseek_v3" for version in (2, 3)},
    },
    "dflash": {"DFlashDraftModel": "qwen3"},
    "dspark": {"DSparkDraftModel": "qwen3", "Qwen3DSparkModel": "qwen3"},
}
_SHAPE_FIELDS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size", "head_dim"),
    *("num_attention_heads", "num_key_value_heads", "attention_bias", "max_position_embeddings"),
    *("rope_scaling", "rope_parameters", "dtype", "torch_dtype"),
)
_LATENT_FIELDS = ("q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim")
_DSPARK_STAGES = 3
_SLIDING = "sliding_attention"


class Draft(NamedTuple):
    """``model`` has the draft's own layers, and its vocabulary is the one that it scores.

    It reads so many ``hidden_states`` of each token from its target. ``own_head`` is None where
    its files do not show whether the target's is used instead, and so is ``own_embedding``.
    ``tokens`` is how many it was trained to propose, if its config says. With ``queries_anchor``
    the last accepted token is among its queries. ``lacks`` is a field without which it cannot load.
    """

    model: Model
    quantization: Quantization | None
    hidden_states: int = 1
    own_head: bool | None = False
    own_embedding: bool | None = False
    tokens: int | None = None
    queries_anchor: bool = False
    lacks: str | None = None


@attrs.frozen(kw_only=True, eq=False, repr=False)
class _Projection:
    """A linear layer outside the decoder's layers. One without a ``name`` is never quantized."""

    name: str | None
    outputs: int
    inputs: int
    split: bool = False

    def shard(self, hidden: int, split: Split) -> Shard:
        outputs = split.share(self.outputs, "hidden channels") if self.split else self.outputs
        if self.name is None:
            return Shard(plain_elements=outputs * self.inputs)
        return Shard(matrices=(Matrix(self.name, outputs, self.inputs),))


@attrs.frozen(kw_only=True, eq=False, repr=False)
class _SecondInput:
    """EAGLE-3's first attention reads a token's embedding beside its hidden state."""

    attention: Part

    def shard(self, hidden: int, split: Split) -> Shard:
        return Shard(matrices=self.attention.shard(hidden, split).matrices[:1])


@attrs.frozen(kw_only=True, eq=False, repr=False)
class _FusedKeys:
    """DFlash copies every layer's key and value weights into one matrix, for the context."""

    attention: Attention

    def shard(self, hidden: int, split: Split) -> Shard:
        heads = split.share_or_copy(self.attention.kv_heads, "key-value heads")
        return Shard(plain_elements=2 * heads * self.attention.head_dim * hidden)


@attrs.frozen(kw_only=True, eq=False, repr=False)
class _Renumbered(Quantization):
    """A draft's layers under the names that they have in their target's checkpoint."""

    target: Quantization
    first_layer: int
    prefix: str

    def format_of(self, layer: int | None, name: str) -> Format | None:
        if layer is None:
            return self.target.format_of(layer, name)
        if not self.prefix:
            return self.target.format_of(self.first_layer + layer, name)
        paths = f"{self.prefix}.layers.{layer}.{name}", f"{self.prefix}.{layer}.{name}"
        for modules, chosen in self.target.rules:
            if any(modules.holds(None, path) for path in paths):
                return chosen
        return self.target.default


def _with_layers(model: Model, layers: list[Layer], **changes: Any) -> Model:
    parts = tuple(dict.fromkeys(part for layer in layers for part in layer))
    return attrs.evolve(
        model, layers=tuple(layers), parts=parts, tower=None, wrapper=None, **changes
    )


def _last_with(target: Model, *kinds: Any) -> Layer:
    """The target's last layer that has a part of each kind of which it has any."""
    wanted = [kind for kind in kinds if target.has(kind)]
    for layer in reversed(target.layers):
        if all(any(isinstance(part, kind) for part in layer) for kind in wanted):
            return layer
    raise UnsupportedError("the MTP module of this model is not modelled")


def _like_the_last(target: Model) -> list[Layer]:
    return [_last_with(target, Attention, Experts, Indexer)]


def _uncompressed(target: Model) -> list[Layer]:
    parts = (part for part in target.layers[-1] if not isinstance(part, Indexer))
    return [
        tuple(
            attrs.evolve(part, stride=1) if isinstance(part, CompressedAttention) else part
            for part in parts
        )
    ]


def _by_own_pattern(target: Model) -> list[Layer]:
    config = target.config
    names = config.text("mtp_hybrid_override_pattern") or config.items("mtp_layers_block_type")
    kinds = {"*": Attention, "attention": Attention, "full_attention": Attention}
    if not names or any(name not in (*kinds, "E", "moe") for name in names):
        raise UnsupportedError("only MTP modules of attention and experts are modelled")
    return [_last_with(target, kinds.get(name, Experts)) for name in names]


def _windowed_and_dense(target: Model) -> list[Layer]:
    windowed = (each for each in target.parts if isinstance(each, Attention) and each.span)
    return [(*list(windowed)[:1], Mlp(width=target.config.size("intermediate_size")))]


class _Modules(NamedTuple):
    """How a family's checkpoint holds its multi-token prediction (MTP) modules.

    ``count_field`` has their number, which is otherwise ``usual``. They follow the target's
    layers, or go by a ``prefix``. Each joins an embedding to a hidden state by a matrix, which is
    quantized only if it has the name ``joiner``, and may be ``split`` over the ranks.
    """

    layers: Callable[[Model], list[Layer]] = _like_the_last
    count_field: str = "num_nextn_predict_layers"
    usual: int = 0
    prefix: str = ""
    joiner: str | None = None
    split: bool = False


_QWEN = _Modules(usual=1, prefix="mtp", joiner="fc", split=True)
_MODULES = {
    **dict.fromkeys(("deepseek_v3", "deepseek_v32", "glm_moe_dsa"), _Modules()),
    **dict.fromkeys(("glm4_moe", "glm4_moe_lite", "mimo"), _Modules()),
    "deepseek_v4": _Modules(_uncompressed, usual=1, prefix="mtp", joiner="e_proj"),
    "mimo_v2_flash": _Modules(_windowed_and_dense, count_field="", usual=1, prefix="mtp"),
    **dict.fromkeys(
        ("minimax_m3", "minimax_m3_vl_text"),
        _Modules(count_field="num_mtp_modules", usual=1, prefix="mtp", joiner="eh_proj"),
    ),
    "nemotron_h": _Modules(_by_own_pattern, prefix="mtp", joiner="eh_proj", split=True),
    "qwen3_5_moe_text": _QWEN._replace(count_field="mtp_num_hidden_layers"),
    "qwen3_5_text": _QWEN._replace(count_field="mtp_num_hidden_layers"),
    "qwen3_next": _QWEN,
}


def built_in_draft(target: Model, quantization: Quantization | None) -> Draft:
    """The multi-token prediction modules that a model's own checkpoint has."""
    modules = _MODULES.get(target.family_name)
    if modules is None:
        raise UnsupportedError(f"MTP modules are not modelled for {target.family_name}")
    count = target.config.size(modules.count_field, modules.usual, least=0)
    if not 0 < count <= MOST_LAYERS:
        raise InputError(
            f"this checkpoint has no MTP module ({modules.count_field!r}); name a draft"
        )
    hidden = target.hidden
    joiner = _Projection(
        name=modules.joiner, outputs=hidden, inputs=2 * hidden, split=modules.split
    )
    first, *later = modules.layers(target)
    return Draft(
        model=_with_layers(target, [(*first, joiner), *later] * count, rotary_elements=0),
        quantization=quantization and _renumbered(quantization, len(target.layers), modules.prefix),
        tokens=count,
    )


def built_in_dspark(target: Model, quantization: Quantization | None) -> Draft:
    """The stages that DeepSeek's DSpark checkpoints have in place of an MTP module."""
    if not target.has(CompressedAttention):
        raise UnsupportedError(f"a built-in DSpark draft is not modelled for {target.family_name}")
    config, hidden = target.config, target.hidden
    states = len(config.items("dspark_target_layer_ids"))
    rank = config.size("dspark_markov_rank", 0)
    count = config.checked_size("num_hidden_layers", config.size("n_mtp_layers", _DSPARK_STAGES))
    added = (
        _Projection(name="main_proj", outputs=hidden, inputs=states * hidden),
        # A copy of each stage's projection to keys, so that one product makes them all.
        _Projection(name="context_wkv", outputs=count * config.size("head_dim"), inputs=hidden),
        _Projection(name=None, outputs=2 * target.vocab, inputs=rank),
    )
    first, *later = _uncompressed(target) * count
    return Draft(
        model=_with_layers(target, [(*first, *added), *later], rotary_elements=0),
        quantization=quantization and _renumbered(quantization, len(target.layers), "mtp"),
        hidden_states=states,
        tokens=config.optional_size("dspark_block_size"),
        queries_anchor=True,
        lacks=None
        if states and rank
        else "dspark_markov_rank"
        if states
        else "dspark_target_layer_ids",
    )


def _renumbered(target: Quantization, first_layer: int, prefix: str) -> Quantization:
    fields = attrs.asdict(target, recurse=False, filter=lambda field, _: field.init)
    return _Renumbered(**fields, target=target, first_layer=first_layer, prefix=prefix)


def speculator_defaults(fields: Mapping[str, Any]) -> tuple[str, int | None]:
    """The method and the tokens that a checkpoint of the speculators library names, if any."""
    config = Config(fields, name=_NAME)
    proposals = config.section("speculators_config").get("proposal_methods")
    first = proposals[0] if isinstance(proposals, list) and proposals else None
    tokens = Config(first, name=_NAME) if isinstance(first, dict) else Config({})
    return config.text("speculators_model_type"), tokens.optional_size("speculative_tokens")


def _flattened(fields: Mapping[str, Any], method: str) -> Config:
    """The speculators library nests the layers' shape, and names no class that engines know."""
    outer = Config(fields, name=_NAME)
    if not (own := outer.text("speculators_model_type")):
        return outer
    if own != method or method == "eagle":
        raise UnsupportedError(f"a speculator of the kind {own!r:.40} is not modelled as {method}")
    inner = outer.section("transformer_layer_config")
    name = next(reversed(_CLASSES[method]))
    if method == "eagle3":
        name = f"Eagle3{'Qwen3' if inner.text('model_type') == 'qwen3' else 'Llama'}ForCausalLM"
    usual = {"sample_from_anchor": False}
    return Config({**usual, **fields, **inner.fields, "architectures": [name]}, name=_NAME)


def read_draft(files: ModelFiles, method: str, target: Model) -> Draft:
    """A checkpoint that drafts for ``target`` by eagle, eagle3, dflash or dspark."""
    config = _flattened(files.config, method)
    architecture = str(next(iter(config.items("architectures")), ""))
    family = _CLASSES[method].get(architecture)
    if family is None:
        raise UnsupportedError(f"the draft {architecture!r:.60} is not modelled for {method}")
    model = _layers_alone(config, family)
    hidden, (first, *later) = model.hidden, model.layers
    states = _hidden_states(config, method, len(model.layers))
    width = config.size("target_hidden_size", hidden)
    added: list[Part] = [_Projection(name="fc", outputs=hidden, inputs=2 * hidden)]
    if method != "eagle":
        added = [_Projection(name="fc", outputs=hidden, inputs=states * width)]
    if method == "eagle3":
        added.append(_SecondInput(attention=first[0]))
    elif method != "eagle" and isinstance(first[0], Attention):
        added += [_FusedKeys(attention=first[0])] * len(model.layers)
    vocab = config.size("draft_vocab_size", model.vocab)
    if method == "dspark":
        rank = config.size("markov_rank")
        added.append(_Projection(name=None, outputs=model.vocab + vocab, inputs=rank))
    own_head, own_embedding = _unshared(files, method, model, vocab, target)
    anchor = config.section("dflash_config").get("sample_from_anchor")
    anchor = config.get("sample_from_anchor") if anchor is None else anchor
    return Draft(
        model=_with_layers(model, [(*first, *added), *later], vocab=vocab, tied=False),
        quantization=files.quantization,
        hidden_states=states,
        own_head=own_head,
        own_embedding=own_embedding,
        tokens=config.optional_size("block_size") if method == "dspark" else None,
        queries_anchor=method == "dspark" if anchor is None else bool(anchor),
    )


def _unshared(
    files: ModelFiles, method: str, model: Model, vocab: int, target: Model
) -> tuple[bool | None, bool | None]:
    """Whether a draft has a head and an embedding of its own, which it needs for other shapes."""
    if model.hidden != target.hidden:
        return True, True
    saved = files.checkpoint
    head = bool(saved.nbytes("head", 1)) if saved else None if method == "eagle3" else False
    # A saved embedding is most often a copy of the target's, which then takes its place.
    small = saved and saved.nbytes("embedding", 1) < model.vocab * model.hidden
    embedding = None if method.startswith("eagle") and not small else False
    return vocab != target.vocab or head, embedding


def _layers_alone(config: Config, family: str) -> Model:
    """A draft's class builds one sort of dense layer, whatever else its config says."""
    latent = (*_LATENT_FIELDS, "v_head_dim") * (family == "deepseek_v3")
    fields = {key: config.fields[key] for key in (*_SHAPE_FIELDS, *latent) if key in config.fields}
    count, own = config.size("num_hidden_layers"), config.section("dflash_config")
    kinds = config.per_layer("layer_types", count)
    if own.flag("use_swa") and _SLIDING not in kinds:
        kinds = [_SLIDING] * count
    window = own.optional_size("swa_window_size") or config.optional_size("sliding_window")
    if _SLIDING in kinds and window and not latent:
        fields |= {"layer_types": kinds, "sliding_window": window, "use_sliding_window": True}
    return read_model(fields | {"model_type": family})


def _hidden_states(config: Config, method: str, layer_count: int) -> int:
    eagle = config.section("eagle_config")
    if method == "eagle" or eagle.get("use_aux_hidden_state") is False:
        return 1
    lists = (
        config.items("eagle_aux_hidden_state_layer_ids"),
        eagle.items("eagle_aux_hidden_state_layer_ids"),
        config.items("aux_hidden_state_layer_ids"),
        config.section("dflash_config").items("target_layer_ids"),
        config.items("target_layer_ids"),
    )
    usual = len(next(filter(None, lists), ())) or (3 if method == "eagle3" else layer_count)
    return config.size("num_aux_hidden_states", usual)
