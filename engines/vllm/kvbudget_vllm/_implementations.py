"""Which class runs a model, vLLM's own or transformers', and the model as that class builds it."""

import re
from typing import Any, NamedTuple

import attrs

from kvbudget import InputError, UnsupportedError
from kvbudget.models import (
    Attention,
    CompressedAttention,
    GatedDeltaNet,
    Indexer,
    LatentAttention,
    Mamba2,
    Model,
    ModelFiles,
    Shard,
    Split,
    TokenCache,
    read_model,
)
from kvbudget_vllm._quirks import TOWERS, has_layers, quirks

_KV_HEAD_FIELDS = (
    *("n_head_kv", "num_kv_heads", "num_key_value_heads"),
    *("multi_query_group_num", "num_attention_groups"),
)
_HEAD_SIZE_FIELDS = ("head_dim", "hidden_size_per_head", "v_head_dim")


class Implementations(NamedTuple):
    """A release runs its ``generic`` families, and any unregistered name, with transformers' class.

    Its own classes for the others keep an embedding, or that and an output head, on every pipeline
    stage if they are listed here; and a vision tower, with ``spare_towers``. With
    ``any_name``, an unregistered name need not be one of
    transformers'. With ``drops_windows``, a class that cannot give only some layers a window runs
    without one, if it does not refuse by itself.
    """

    generic: frozenset[str]
    spare_embeddings: frozenset[str]
    spare_heads: frozenset[str]
    spare_towers: bool = True
    any_name: bool = False
    drops_windows: bool = False

    def revised(self, *, generic: str = "", lean: str = "", **changes: Any) -> "Implementations":
        """Hand more families to transformers, and let the ``lean`` ones drop their spares."""
        dropped = set(lean.split())
        return self._replace(
            generic=self.generic.union(generic.split()),
            spare_embeddings=self.spare_embeddings - dropped,
            spare_heads=self.spare_heads - dropped,
            **changes,
        )


class Built(NamedTuple):
    """A model with the ``changes`` that its class makes to its config, and that class's spares."""

    model: Model
    changes: tuple[tuple[str, Any], ...]
    spare_embedding: bool
    spare_head: bool
    spare_tower: bool
    native: bool


def as_configured(files: ModelFiles, implementations: Implementations) -> Built:
    """The model as vLLM builds it by default."""
    model = read_model(files.config)
    family, own = model.family_name, quirks(model)
    registered = _is_registered(model)
    # A Mistral config that lists its layers becomes Ministral's, but keeps its class.
    by_class = "mistral" if model.architecture == "MistralForCausalLM" else family
    native = registered and by_class not in implementations.generic
    if not (registered or implementations.any_name or model.architecture == own.transformers_name):
        raise InputError(
            f"neither this release nor transformers has a class {model.architecture!r:.60}; "
            "correct 'architectures' with --hf-overrides"
        )
    if own.own_class_only and not native:
        raise UnsupportedError(
            f"vLLM does not register {model.architecture!r:.60}, and only its own class for "
            f"{family} is modelled; correct 'architectures' with --hf-overrides"
        )
    _check_heads(model, native)
    changes = _native_changes(model, implementations) if native else {}
    if changes:
        model = read_model(files.config, changes)
    if model.wrapper and _is_text_class(model):
        model = attrs.evolve(model, tower=None)
    spare_head = native and family in implementations.spare_heads
    spare_embedding = spare_head or (native and family in implementations.spare_embeddings)
    return Built(
        model,
        tuple(changes.items()),
        spare_embedding,
        spare_head,
        implementations.spare_towers,
        native,
    )


def _is_text_class(model: Model) -> bool:
    suffix = "(ForCausalLM|LMHeadModel|(?<=GLM)(Model|ForConditionalGeneration))"
    return bool(re.fullmatch(model.family.architecture + suffix, model.architecture or ""))


def _is_registered(model: Model) -> bool:
    """vLLM looks a name up letter for letter: it has PhiMoEForCausalLM, but not Phimoe."""
    if model.architecture is None or _is_text_class(model):
        return True
    if model.wrapper is None:
        return False
    stem = TOWERS[model.wrapper].architecture if model.wrapper in TOWERS else r"\w+"
    if not re.fullmatch(f"({stem})ForConditionalGeneration", model.architecture):
        raise UnsupportedError(
            f"the architecture {model.architecture!r:.60} is not modelled for {model.wrapper!r}; "
            "only the family's own class is"
        )
    return True


def _check_heads(model: Model, native: bool) -> None:
    """Refuse a field from which vLLM would size a cache that does not suit the layers.

    It reads the first of several spellings, whatever the family, for transformers' class and to
    align recurrent layers.
    """
    part = next((part for part in model.parts if isinstance(part, Attention)), None)
    if part is None:
        return
    expected = {}
    if not native or model.has(GatedDeltaNet) or model.has(Mamba2):
        expected = dict.fromkeys(_KV_HEAD_FIELDS, part.kv_heads)
        expected |= dict.fromkeys(_HEAD_SIZE_FIELDS, part.head_dim)
    if native and quirks(model).derives_head_size:
        expected["head_dim"] = model.hidden // part.heads
    for key, value in expected.items():
        if model.config.fields.get(key) not in (None, 0, value):
            raise InputError(
                f"vLLM builds this {model.family_name} model with {value} for {key!r}, but the "
                f"config has {model.config.fields[key]!r:.40}; correct or remove that field"
            )


def _native_changes(model: Model, implementations: Implementations) -> dict[str, Any]:
    own, config = quirks(model), model.config
    changes: dict[str, Any] = {key: None for key in own.ignores if config.fields.get(key)}
    if own.ties not in (None, config.flag("tie_word_embeddings")):
        changes["tie_word_embeddings"] = own.ties
    if own.window_extra and (window := config.optional_size("sliding_window")):
        changes["sliding_window"] = window + own.window_extra
    if own.some_windows != "kept" and has_layers(model, "sliding") and has_layers(model, "full"):
        if own.some_windows == "refused" or not implementations.drops_windows:
            raise InputError(
                f"this release cannot give only some layers of {model.family_name} a window; "
                "set 'use_sliding_window' to false with --hf-overrides"
            )
        changes["sliding_window"] = None
    return changes


def as_served(files: ModelFiles, built: Built, windows: bool, tower: bool, latent: bool) -> Model:
    """The same, perhaps without its windows, its tower or its latent cache."""
    model = built.model
    if not windows and has_layers(model, "sliding"):
        if quirks(model).needs_window:
            raise InputError(
                f"{model.family_name} needs its windows; drop --disable-sliding-window"
            )
        unwindowed = read_model(files.config, dict(built.changes) | {"sliding_window": None})
        model = attrs.evolve(unwindowed, tower=model.tower)
    if not latent and model.has(LatentAttention):
        if any(map(model.has, (Indexer, CompressedAttention, GatedDeltaNet))):
            raise UnsupportedError(
                f"VLLM_MLA_DISABLE is not modelled for {model.family_name}; unset it"
            )
        model = _with_whole_heads(model)
    if not tower:
        return attrs.evolve(model, tower=None)
    if model.tower and model.tower.beside_audio:
        raise UnsupportedError(
            "an audio tower ('audio_config') is not modelled; pass --language-model-only"
        )
    return model


@attrs.frozen(kw_only=True, eq=False, repr=False, slots=False)
class _WholeHeads(Attention):
    """Latent attention's weights, with every head cached. Values are padded to the keys' width."""

    latent: LatentAttention

    def shard(self, hidden: int, split: Split) -> Shard:
        heads = split.share(self.heads, "attention heads")
        shard = self.latent.shard(hidden, split)
        cached = 2 * heads * self.head_dim
        return shard._replace(
            temporaries=(*shard.temporaries, shard.context_width, cached),
            context_width=0,
            caches=(TokenCache(self.kind, cached, heads, self.span),),
        )


def _with_whole_heads(model: Model) -> Model:
    window = model.config.optional_size("sliding_window")
    parts = {
        part: _WholeHeads(
            latent=part,
            kind="sliding" if window else "full",
            span=window or 0,
            heads=part.heads,
            kv_heads=part.heads,
            head_dim=part.nope_dim + part.rope_dim,
            value_dim=part.nope_dim + part.rope_dim,
        )
        if isinstance(part, LatentAttention)
        else part
        for part in model.parts
    }
    layers = tuple(tuple(parts[part] for part in layer) for layer in model.layers)
    return attrs.evolve(model, layers=layers, parts=tuple(parts.values()))
