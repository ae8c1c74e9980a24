"""Settings that vLLM takes in two places, gathered in the one that the planner reads."""

from typing import Any

import attrs

from kvbudget import InputError
from kvbudget.planning.toolkit import flag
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


def gathered(settings: Settings) -> Settings:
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
