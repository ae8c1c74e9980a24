"""From a launch to the arguments of one engine."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from kvbudget._errors import InputError
from kvbudget.launches._launch import Launch, unresolved_error, unresolved_in
from kvbudget.launches._secrets import SECRET_NAME, hide, secrets_in
from kvbudget.launches._text import read_text, read_yaml
from kvbudget.planning._flags import Flags


def engine_words(launch: Launch, flags: Flags) -> list[str]:
    """Give the launch's words with any ``--config`` file's flags first, as they yield to the rest.

    Raises ``InputError`` if a value that could move memory is not known.
    """
    words, from_files = [], []
    rest = iter(launch.words)
    for word in rest:
        if word.partition("=")[0] == "--config":
            from_files += _config_words(launch, word.partition("=")[2] or next(rest, ""), flags)
        else:
            words.append(word)
    words = [*from_files, *words]
    kept, unknown = [], []
    for word, harmless in zip(words, _harmless(words, flags), strict=True):
        names = unresolved_in(word)
        unknown += [] if harmless else names
        kept.append(word.replace("\0", ""))
    if unknown:
        raise unresolved_error(unknown)
    return kept


def _config_words(launch: Launch, name: str, flags: Flags) -> list[str]:
    if not name or (unresolved_in(name) and name not in launch.files):
        raise unresolved_error(unresolved_in(name) or ["--config"])
    text = launch.files.get(name) or launch.files.get(name.removeprefix("./"))
    if text is None:
        text = read_text(Path(launch.folder, launch.on_host(name)))
    # YAML cannot hold the mark of an unknown value, so another stands in for it meanwhile.
    documents = read_yaml(text.replace("\0", "\ue000"), name)
    if len(documents) > 1 or not isinstance(fields := next(iter(documents), None), dict):
        raise InputError(f"{name} must map flags to values, as in `max-model-len: 8192`")
    # A list of values that came last would take in a model that follows it.
    ordered = sorted(fields.items(), key=lambda item: not isinstance(item[1], list))
    words = _as_words(dict(ordered), flags)
    return [word.replace("\ue000", "\0").replace("\\ue000", "\0") for word in words]


def _as_words(fields: Mapping[Any, Any], flags: Flags) -> Iterator[str]:
    known = flags.names()
    for key, value in fields.items():
        name = "--" + str(key).replace("_", "-")
        if value is True:
            yield name
        elif value is False:
            yield from {f"--no-{name[2:]}"} & known
        elif isinstance(value, dict):
            yield f"{name}={json.dumps(value, default=str)}"
        elif isinstance(value, list) and len(value) > 1:
            yield from (name, *map(str, value))
        elif value is None:
            raise InputError(f"{name[:80]} has no value in the --config file; give one, or drop it")
        elif value != []:
            yield f"{name}={value[0] if isinstance(value, list) else value}"


def _harmless(words: Sequence[str], flags: Flags) -> Iterator[bool]:
    """Say of each word whether it is a flag that is harmless with any value, or such a value."""
    values_left = 0.0
    for word in words:
        if word.startswith("-"):
            name, equals, _ = word.partition("=")
            entry = flags.harmless.get(name.replace("_", "-"))
            harmless = entry is not None and entry.values is None
            values_left = 0
            if entry and harmless and not equals and entry.nargs != 0:
                values_left = float("inf") if entry.nargs in ("+", "*") else 1
            yield harmless
        else:
            yield values_left > 0
            values_left -= 1


def shareable(words: Sequence[str], flags: Flags) -> list[str]:
    """Leave out the flags that are harmless, and hide what looks like a secret in the others."""
    kept = [word for word, drop in zip(words, _harmless(words, flags), strict=True) if not drop]
    secrets = secrets_in(kept, {})
    return [hide(word, secrets) for word in kept]


def shareable_variables(variables: Mapping[str, str], pattern: str) -> list[str]:
    """Only names that match ``pattern``, as any other may hold a secret under any name."""
    return [
        f"{name}={shlex.quote(hide(value, secrets_in([value], {})))}"
        for name, value in variables.items()
        if re.fullmatch(pattern, name)
        and not (re.search(f"{SECRET_NAME}|key", name, re.IGNORECASE) or unresolved_in(value))
    ]
