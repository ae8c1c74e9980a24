"""Settings that vLLM takes in two places, gathered in the one that the planner reads."""

import re
from pathlib import Path
from typing import Any

import attrs

from kvbudget import InputError
from kvbudget.models import Config
from kvbudget.planning import Request
from kvbudget.planning.toolkit import flag
from kvbudget_vllm._features import read_model_files
from kvbudget_vllm._settings import Settings

# A flag, and the field of a JSON flag that means the same. The planner reads the flag.
_LIFTED = {
    "attention_backend": ("attention_config", "backend"),
    "moe_backend": ("kernel_config", "moe_backend"),
    "linear_backend": ("kernel_config", "linear_backend"),
}
_OF_SPECULATION = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
}


def served(request: Request, settings: Settings) -> tuple[Request, Settings]:
    """A checkpoint of the speculators library stands for its target with itself as the draft."""
    settings = _gathered(settings)
    speculator = Config(read_model_files(request, settings).config).section("speculators_config")
    if not speculator.fields:
        return request, settings
    target = speculator.section("verifier").text("name_or_path")
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", target) or Path(target).exists():
        raise InputError(
            "this speculator names no target on the Hub; give the target as the model, and the "
            "speculator as 'model' in --speculative-config"
        )
    draft = {"model": request.model, "revision": settings.revision}
    speculation = {**(settings.speculative_config or {}), **draft}
    settings = attrs.evolve(settings, speculative_config=speculation, revision=None)
    return attrs.evolve(request, model=target), settings


def _gathered(settings: Settings) -> Settings:
    changes: dict[str, Any] = {}
    fields = attrs.fields_dict(Settings)
    for name, (holder, key) in _LIFTED.items():
        if (value := (getattr(settings, holder) or {}).get(key)) is not None:
            if getattr(settings, name) != "auto":
                raise _twice(name, holder, key)
            changes[name] = fields[name].metadata["read"](value)
    speculation = {k.replace("-", "_"): v for k, v in (settings.speculative_config or {}).items()}
    for name, key in _OF_SPECULATION.items():
        if (value := getattr(settings, name)) is not None:
            if key in speculation:
                raise _twice(name, "speculative_config", key)
            speculation[key] = value
    if speculation:
        changes["speculative_config"] = speculation
    return attrs.evolve(settings, **changes) if changes else settings


def _twice(name: str, holder: str, key: str) -> InputError:
    return InputError(f"{flag(name)} and {key!r} in {flag(holder)} exclude each other; drop one")
