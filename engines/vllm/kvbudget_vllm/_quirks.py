"""Where vLLM's own model classes depart from what a family's config says."""

from typing import Any, Literal, NamedTuple

import attrs

from kvbudget import UnsupportedError
from kvbudget.models import Attention, Model, ModelFiles, read_model, text_config


class Quirks(NamedTuple):
    """``ties`` ties or unties the embeddings whatever the config says.

    ``window_extra`` is added to the window. ``state_dtype_field`` names the field that gives a
    recurrent state's dtype. ``beyond_flashinfer`` keeps FlashInfer from the family before Hopper.
    """

    ties: bool | None = None
    window_extra: int = 0
    refuses_float16: bool = False
    ignores_cache_dtype: bool = False
    beyond_flashinfer: bool = False
    state_dtype_field: str | None = None


class TowerQuirks(NamedTuple):
    """When a tower is split over the ranks, and whether an item must be prefilled in one batch."""

    sharded: Literal["always", "by_default", "never"] = "by_default"
    unsplit_items: bool = False


_UNTIED = Quirks(ties=False)
_FAMILIES = {
    "cohere": Quirks(ties=True),
    # Cohere's window leaves out the token itself, and vLLM's includes it.
    "cohere2": Quirks(window_extra=1),
    "deepseek_v2": _UNTIED,
    "deepseek_v3": _UNTIED,
    "falcon": Quirks(ignores_cache_dtype=True),
    "gemma2": Quirks(ties=True, refuses_float16=True),
    "gemma3_text": Quirks(refuses_float16=True),
    "gemma4_text": Quirks(beyond_flashinfer=True),
    "glm4": Quirks(refuses_float16=True),
    "glm4_moe": _UNTIED,
    "glm4_moe_lite": _UNTIED,
    "gpt_oss": Quirks(ties=False, beyond_flashinfer=True),
    "kimi_k2": _UNTIED,
    "mimo_v2_flash": _UNTIED,
    "minimax_m2": _UNTIED,
    "nemotron_h": Quirks(ties=False, state_dtype_field="mamba_ssm_cache_dtype"),
    "phimoe": _UNTIED,
    "qwen3_5_moe_text": Quirks(state_dtype_field="mamba_ssm_dtype"),
    "qwen3_5_text": Quirks(state_dtype_field="mamba_ssm_dtype"),
    "qwen3_next": _UNTIED,
}
_TOWERS = {
    "gemma3": TowerQuirks("always", unsplit_items=True),
    "gemma4": TowerQuirks("never", unsplit_items=True),
    "mistral3": TowerQuirks("always"),
    "pixtral": TowerQuirks("always"),
}


def quirks(model: Model) -> Quirks:
    return _FAMILIES.get(model.family_name, Quirks())


def tower_quirks(model: Model) -> TowerQuirks:
    return _TOWERS.get(model.wrapper or "", TowerQuirks()) if model.tower else TowerQuirks()


def as_configured(files: ModelFiles) -> Model:
    """The model as vLLM builds it by default."""
    return read_model(files.config, _changes(files))


def as_served(files: ModelFiles, model: Model, windows: bool, tower: bool) -> Model:
    """The same, perhaps without its windows or its tower."""
    if not windows and has_windows(model):
        model = read_model(files.config, _changes(files) | {"sliding_window": None})
    if not tower:
        return attrs.evolve(model, tower=None)
    if model.tower and model.tower.beside_audio:
        raise UnsupportedError(
            "an audio tower ('audio_config') is not modelled; pass --language-model-only"
        )
    return model


def has_windows(model: Model) -> bool:
    return any(isinstance(part, Attention) and part.kind == "sliding" for part in model.parts)


def _changes(files: ModelFiles) -> dict[str, Any]:
    family, config = text_config(files.config)
    own = _FAMILIES.get(family, Quirks())
    changes: dict[str, Any] = {}
    if own.ties is not None:
        changes["tie_word_embeddings"] = own.ties
    if own.window_extra and (window := config.optional_size("sliding_window")):
        changes["sliding_window"] = window + own.window_extra
    return changes
