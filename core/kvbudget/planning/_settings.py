"""Declaring an engine's settings, and reading their values, whether typed as flags or passed."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from kvbudget import rules
from kvbudget._errors import InputError, UnsupportedError
from kvbudget._units import checked_bytes, parse_size

Reader = Callable[[Any], Any]


def setting(read: Reader, summary: str, default: Any = None) -> Any:
    """A field of an attrs class of settings. ``read`` checks a value, which may be text."""
    return attrs.field(default=default, metadata={"read": read, "summary": summary})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_args(changes: Mapping[str, object]) -> tuple[str, ...]:
    """Write settings as flags."""
    args: list[str] = []
    for name, value in changes.items():
        if isinstance(value, bool):
            args.append(flag(name if value else f"no_{name}"))
        else:
            args += [flag(name), json.dumps(value) if isinstance(value, dict) else str(value)]
    return tuple(args)


def read_count(most: int, *, least: int = 1) -> Reader:
    """A whole number up to ``most``. ``32k`` is 32,000 and ``32K`` is 32,768."""

    def read(value: Any) -> int:
        if isinstance(value, str) and re.fullmatch(r"[\d_]{1,12}(\.\d+)?[kKmM]?", value.strip()):
            value = parse_size(value)
        if type(value) is not int or not least <= value <= most:
            raise InputError(f"must be a whole number from {least} to {most:,}, not {value!r:.60}")
        return value

    return read


def read_size(value: Any) -> int:
    return checked_bytes(parse_size(value) if isinstance(value, str) else value, "it", least=1)


def read_fraction(value: Any) -> float:
    try:
        share = float(value) if isinstance(value, str) else value
    except ValueError:
        raise InputError(f"must be a fraction such as 0.9, not {value!r:.60}") from None
    rules.requested(0, share)
    return float(share)


def read_switch(value: Any) -> bool:
    """A setting with this reader is a flag without a value, and has a ``--no-`` form."""
    if not isinstance(value, bool):
        raise InputError(f"must be True or False, not {value!r:.60}")
    return value


def read_choice(*choices: str, **synonyms: str) -> Reader:
    def read(value: Any) -> str:
        name = str(value).strip().lower()
        if name not in (*choices, *synonyms):
            raise UnsupportedError(
                f"{value!r:.60} is not modelled; choose from {', '.join(choices)}"
            )
        return synonyms.get(name, name)

    return read


def read_object(value: Any) -> dict[str, Any]:
    """A setting with this reader takes JSON, or one field at a time as ``--flag.key VALUE``."""
    try:
        fields = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, Mapping):
        raise InputError(f"must be a JSON object, in single quotes in a shell, not {value!r:.60}")
    return dict(fields)
