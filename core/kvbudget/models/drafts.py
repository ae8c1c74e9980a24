"""The shapes of the small models that propose tokens for speculative decoding."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import attrs

from kvbudget._errors import InputError, UnsupportedError
from kvbudget.models._config import MOST_LAYERS, Config
from kvbudget.models._files import ModelFiles
from kvbudget.models._model import Model, read_model
from kvbudget.models._parts import Attention, Layer, Matrix, Part, Shard, Split
from kvbudget.models._quantization import Format, Quantization

__all__ = ["Draft", "built_in_draft", "read_draft", "speculator_defaults"]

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
_SLIDING = "sliding_attention"


class Draft(NamedTuple):
    """``model`` has the draft's own layers, and its vocabulary is the one that it scores.

    It reads so many ``hidden_states`` of each token from its target. ``own_head`` is None where only
    the weights' values say whether the target's head is used instead, and so is ``own_embedding``.
    ``tokens`` is how many it was trained to propose, if its config says.
    """

    model: Model
    quantization: Quantization | None
    hidden_states: int = 1
    own_head: bool | None = False
    own_embedding: bool | None = False
    tokens: int | None = None
    queries_anchor: bool = False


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


def _last_layers(fields: Mapping[str, Any], target: Model, count: int) -> list[Layer]:
    """The layers that would follow the target's, where it lists one entry for each."""
    total = len(target.layers)
    longer = {
        key: [*value, *value[-1:] * count]
        for key, value in target.config.fields.items()
        if isinstance(value, list) and total <= len(value) < total + count
    }
    changes = longer | {"num_hidden_layers": total + count}
    return list(read_model(fields, changes).layers[total:])


def _full_attention(fields: Mapping[str, Any], target: Model, count: int) -> list[Layer]:
    changes = {"num_hidden_layers": count, "layer_types": ["full_attention"] * count}
    return list(read_model(fields, changes).layers)


def _by_own_pattern(fields: Mapping[str, Any], target: Model, count: int) -> list[Layer]:
    config = target.config
    changes = {
        "hybrid_override_pattern": config.text("mtp_hybrid_override_pattern"),
        "layers_block_type": config.items("mtp_layers_block_type"),
        "layer_types": None,
    }
    return list(read_model(fields, changes).layers)


def _windowed_dense(fields: Mapping[str, Any], target: Model, count: int) -> list[Layer]:
    changes = {"num_hidden_layers": 1, "hybrid_layer_pattern": [1], "moe_layer_freq": [0]}
    return list(read_model(fields, changes).layers)


class _Heads(NamedTuple):
    """How a family's checkpoint holds its multi-token prediction (MTP) modules.

    ``count`` names their number, which is otherwise ``usual``. They follow the target's layers, or
    go by a ``prefix``. Each joins an embedding to a hidden state by a matrix, which may be named
    for quantization, and ``split`` over the ranks.
    """

    layers: Callable[[Mapping[str, Any], Model, int], list[Layer]] = _last_layers
    count: str = "num_nextn_predict_layers"
    usual: int = 0
    prefix: str = ""
    joiner: str | None = None
    split: bool = False


_QWEN = _Heads(_full_attention, usual=1, prefix="mtp", joiner="fc", split=True)
_HEADS = {
    **dict.fromkeys(("deepseek_v3", "glm4_moe", "glm4_moe_lite", "mimo"), _Heads()),
    "mimo_v2_flash": _Heads(_windowed_dense, count="", usual=1, prefix="mtp"),
    "nemotron_h": _Heads(_by_own_pattern, prefix="mtp", joiner="eh_proj", split=True),
    "qwen3_5_moe_text": _QWEN._replace(count="mtp_num_hidden_layers"),
    "qwen3_5_text": _QWEN._replace(count="mtp_num_hidden_layers"),
    "qwen3_next": _QWEN,
}


def built_in_draft(files: ModelFiles, target: Model, quantization: Quantization | None) -> Draft:
    """The multi-token prediction modules that a model's own checkpoint has."""
    heads = _HEADS.get(target.family_name)
    if heads is None:
        raise UnsupportedError(f"MTP modules are not modelled for {target.family_name}")
    count = target.config.size(heads.count, heads.usual, least=0)
    if not 0 < count <= MOST_LAYERS:
        raise InputError(f"this checkpoint has no MTP module ({heads.count!r}); name a draft model")
    hidden = target.hidden
    joiner = _Projection(name=heads.joiner, outputs=hidden, inputs=2 * hidden, split=heads.split)
    layers = heads.layers(files.config, target, count)
    starts = range(0, len(layers), max(1, len(layers) // count))
    joined = [(*layer, joiner) if index in starts else layer for index, layer in enumerate(layers)]
    return Draft(
        model=_with_layers(target, joined, rotary_elements=0),
        quantization=quantization and _renumbered(quantization, len(target.layers), heads.prefix),
        tokens=count,
    )


def _renumbered(target: Quantization, first_layer: int, prefix: str) -> Quantization:
    fields = {field.name: getattr(target, field.name) for field in attrs.fields(Quantization)}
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
    """A checkpoint for ``eagle``, ``eagle3``, ``dflash`` or ``dspark``, which drafts for ``target``."""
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
    saved_head = bool(files.checkpoint and files.checkpoint.nbytes("head", 2))
    same_width = hidden == target.hidden
    own_head: bool | None = vocab != target.vocab or not same_width
    if not own_head and (saved_head or (method == "eagle3" and not files.checkpoint)):
        own_head = None
    anchor = config.section("dflash_config").get("sample_from_anchor")
    anchor = config.get("sample_from_anchor") if anchor is None else anchor
    return Draft(
        model=_with_layers(model, [(*first, *added), *later], vocab=vocab, tied=False),
        quantization=files.quantization,
        hidden_states=states,
        own_head=own_head,
        own_embedding=None if same_width and method.startswith("eagle") else not same_width,
        tokens=config.optional_size("block_size") if method == "dspark" else None,
        queries_anchor=method == "dspark" if anchor is None else bool(anchor),
    )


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
