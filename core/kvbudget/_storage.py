"""The JSON envelope of saved records: a kind, a format version and the fields."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from kvbudget._errors import InputError
from kvbudget._units import MiB

FORMAT_VERSION = 1
LARGEST_FILE_BYTES = 16 * MiB

Record = TypeVar("Record")
StrPath = str | os.PathLike[str]


def to_json(kind: str, fields: Mapping[str, Any]) -> str:
    document = {"kind": f"kvbudget.{kind}", "format_version": FORMAT_VERSION, **fields}
    return json.dumps(document, indent=2) + "\n"


def from_json(kind: str, text: str | bytes, build: Callable[..., Record]) -> Record:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid JSON ({error}); save the {kind} again") from None
    if not isinstance(fields, dict) or fields.pop("kind", None) != f"kvbudget.{kind}":
        raise InputError(f'not a saved {kind}, whose "kind" is "kvbudget.{kind}"')
    version = fields.pop("format_version", None)
    if version != FORMAT_VERSION:
        raise InputError(
            f"format version {version!r} is unknown to this release, which reads version "
            f"{FORMAT_VERSION}; upgrade kvbudget"
        )
    try:
        return build(**fields)
    except (TypeError, ValueError) as error:
        raise InputError(f"damaged {kind} ({error}); save it again") from None


def save(path: StrPath, text: str) -> None:
    """Replace the file in one step, so that a failed write leaves the old one whole."""
    target = Path(os.path.realpath(path))
    draft = target.parent / f".{target.name}.{os.getpid()}.tmp"
    try:
        if target.exists() and not target.is_file():
            target.write_text(text, encoding="utf-8")  # A pipe or device must not be replaced.
            return
        try:
            draft.write_text(text, encoding="utf-8")
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def load(path: StrPath, parse: Callable[[bytes], Record]) -> Record:
    try:
        with Path(path).open("rb") as file:
            content = file.read(LARGEST_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > LARGEST_FILE_BYTES:
        raise InputError(f"{path} is above the limit of 16 MiB; kvbudget did not save it")
    try:
        return parse(content)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
