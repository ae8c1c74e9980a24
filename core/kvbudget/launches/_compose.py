"""The servers of a compose file."""

import shlex
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from kvbudget._errors import InputError
from kvbudget.launches._commands import in_container, read_mount
from kvbudget.launches._grants import as_count, count_cards
from kvbudget.launches._launch import Launch, left_out
from kvbudget.launches._text import as_text, read_text
from kvbudget.launches._variables import expand, read_variables


def in_compose(
    services: Mapping[str, Any], outer: Launch, host: Mapping[str, str]
) -> Iterator[Launch]:
    defaults = Path(outer.folder, ".env")
    values = {**(read_variables(read_text(defaults)) if defaults.is_file() else {}), **host}

    def filled(value: object) -> str:
        return expand(as_text(value), values, escape=r"\$\$")

    for name, service in services.items():
        if "extends" in service:
            raise InputError(f"the service {name} extends another; give `docker compose config`")
        words = [
            word
            for key in ("entrypoint", "command")
            for word in _words(service.get(key), filled, name)
        ]
        variables, notes = _environment(service, outer.folder, values)
        mounts: dict[str, str] = {}
        for volume in service.get("volumes") or ():
            if isinstance(volume, dict):
                volume = f"{volume.get('source', '')}:{volume['target']}"
            mounts |= read_mount(filled(volume), outer.folder)
        cards, card_ids = _granted(service, filled)
        container = attrs.evolve(
            outer,
            name=str(name),
            variables={key: filled(value) for key, value in variables.items()},
            cards=cards,
            card_ids=() if service.get("profiles") else card_ids,  # Profiles are alternatives.
            mounts=mounts,
            notes=notes,
        )
        yield from in_container(filled(service.get("image")), words, container, host)


def _granted(
    service: Mapping[str, Any], filled: Callable[[object], str]
) -> tuple[int | None, tuple[str, ...]]:
    reserved = ((service.get("deploy") or {}).get("resources") or {}).get("reservations") or {}
    requests = reserved.get("devices") or service.get("gpus")
    if not isinstance(requests, list) or len(requests) != 1:
        return None, ()
    ids = ",".join(map(filled, requests[0].get("device_ids") or ()))
    if count := count_cards(ids):
        return count, tuple(ids.split(","))
    return as_count(filled(requests[0].get("count"))), ()


def _words(command: Any, filled: Callable[[object], str], service: str) -> list[str]:
    if not isinstance(command, str):
        return [filled(word) for word in command or ()]
    try:
        return shlex.split(filled(command).replace("\\\n", " "))
    except ValueError:
        raise InputError(f"a quote in the command of {service} never ends; mend it") from None


def _environment(
    service: Mapping[str, Any], folder: str, values: Mapping[str, str]
) -> tuple[dict[str, object], tuple[str, ...]]:
    variables: dict[str, object] = {}
    notes = []
    files = service.get("env_file") or []
    for file in [files] if isinstance(files, str) else files:
        path = Path(folder, file["path"] if isinstance(file, dict) else file)
        if path.is_file():
            variables |= read_variables(read_text(path))
        else:
            notes.append(left_out(path.name))
    listed = service.get("environment") or {}
    if not isinstance(listed, dict):
        parts = (as_text(entry).partition("=") for entry in listed)
        listed = {name: value if equals else None for name, equals, value in parts}
    for name, value in listed.items():
        if value is not None or name in values:
            variables[str(name)] = values[name] if value is None else value
    return variables, tuple(notes)
