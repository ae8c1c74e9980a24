"""Reading a stranger's text and YAML within limits."""

import os
import re
from pathlib import Path
from typing import Any

from kvbudget._errors import InputError
from kvbudget._units import MiB, format_size

LARGEST_LOG = 64 * MiB
LARGEST_SOURCE = 2 * MiB
_DEEPEST = 64
_MOST_VALUES = 200_000


def read_text(path: str | os.PathLike[str], limit: int = LARGEST_SOURCE) -> str:
    try:
        with Path(path).open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    check_size(text, path, limit)
    if "\0" in text[:100]:
        raise InputError(f"{path} is not UTF-8 text; save it as that")
    # What a terminal or a web page leaves in text that was copied from it.
    return re.sub(r"\0|\x1b\[[\d;]*m", "", text).replace("\N{NO-BREAK SPACE}", " ")


def check_size(text: str, path: object, limit: int = LARGEST_SOURCE) -> None:
    if len(text) > limit:
        raise InputError(
            f"{path} is over the limit of {format_size(limit)}; keep only the part that starts the "
            "server"
        )


def read_yaml(text: str, path: object) -> list[Any]:
    """Give every document. An error names a line but never quotes it, as it may hold a secret."""
    import yaml

    try:
        _check_growth(yaml.parse(text, yaml.CSafeLoader), path)
        return list(yaml.load_all(text, yaml.CSafeLoader))
    except InputError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        fix = "render the template first" if "{{" in text else "look for tabs and stray text"
        raise InputError(f"{path} is not valid YAML{where}; {fix}") from None


def _check_growth(events: Any, path: object) -> None:
    """The loader recurses in C, and aliases of aliases can stand for billions of values."""
    import yaml

    count = 0
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in events:
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            sizes[event.anchor] = _MOST_VALUES  # Until it ends, an alias of it is endless.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = count - start
        count += sizes.get(event.anchor or "", 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > _DEEPEST or count > _MOST_VALUES:
            raise InputError(
                f"{path} is over the limits of {_DEEPEST} levels and {_MOST_VALUES:,} values; keep "
                "only the part that starts the server"
            )


def as_text(value: object) -> str:
    """A YAML scalar as a program would get it."""
    return str(value).lower() if isinstance(value, bool) else "" if value is None else str(value)
