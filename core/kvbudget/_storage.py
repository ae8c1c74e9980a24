"""The JSON envelope of saved records: a kind, a format version and the fields."""

import json
import os
import re
import stat
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from kvbudget._errors import InputError
from kvbudget._units import MiB

# Format 2 only added fields, each with a default that leaves a format 1 record as it was.
FORMAT_VERSION = 2
LARGEST_FILE_BYTES = 16 * MiB

Record = TypeVar("Record")
StrPath = str | os.PathLike[str]


def to_json(kind: str, fields: Mapping[str, Any]) -> str:
    document = {"kind": f"kvbudget.{kind}", "format_version": FORMAT_VERSION, **fields}
    return json.dumps(document, indent=2) + "\n"


def from_json(kind: str, text: str | bytes, build: Callable[..., Record]) -> Record:
    try:
        fields = json.loads(text, parse_float=_whole_if_possible)
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid JSON ({error}); save the {kind} again") from None
    if not isinstance(fields, dict) or fields.pop("kind", None) != f"kvbudget.{kind}":
        raise InputError(f'not a saved {kind}, whose "kind" is "kvbudget.{kind}"')
    version = fields.pop("format_version", None)
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"format version {version!r} is unknown to this release, which reads versions 1 to "
            f"{FORMAT_VERSION}; upgrade kvbudget"
        )
    try:
        return build(**fields)
    except (TypeError, ValueError) as error:
        raise InputError(f"damaged {kind} ({error}); save it again") from None


def _whole_if_possible(text: str) -> int | float:
    """Some tools that rewrite JSON give a size as 1024.0 or 1e3."""
    number = float(text)
    return int(number) if number.is_integer() else number


def check_destination(path: StrPath, kind: str) -> Path:
    """Return the absolute path that ``save`` would write, or raise ``InputError`` with the reason.

    Call it before a long run, which may also change the working directory.
    """
    try:
        given = Path(path).expanduser().absolute()
        if given.is_dir():
            raise InputError(f"cannot write {path}: it is a folder; name a file in it")
        if given.exists() and not given.is_file():
            return given  # A pipe or a device is written in place.
        target = given.resolve()
        if not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
            reason = "Permission denied" if target.parent.is_dir() else "No such file or directory"
            raise InputError(
                f"cannot write {path}: {reason}; choose a folder that exists and is writable"
            )
        if target.exists():
            _check_replaceable(target, path, kind)
    except (OSError, RuntimeError) as error:  # An unknown user's ~, or a loop of links.
        raise InputError(f"cannot write {path}: {getattr(error, 'strerror', error)}") from None
    return target


def _check_replaceable(target: Path, path: StrPath, kind: str) -> None:
    content = _read(target)
    try:
        fields = json.loads(content)
        ours = isinstance(fields, dict) and fields.get("kind") == f"kvbudget.{kind}"
    except (ValueError, RecursionError):  # A record that was cut short is there to be replaced.
        opening = rb'\s*\{\s*"kind": "kvbudget\.%b"' % kind.encode()
        ours = not content or re.match(opening, content) is not None
    if not ours:
        raise InputError(
            f"{path} exists and is not a saved {kind}, so it is left alone; choose another name"
        )
    if not os.access(target, os.W_OK):
        raise InputError(f"cannot write {path}: it is read-only; choose another name")


def save(path: StrPath, kind: str, text: str) -> None:
    """Replace the file in one step, so that a failed write leaves the old one whole."""
    target = check_destination(path, kind)
    try:
        if target.exists() and not target.is_file():
            target.write_text(text, encoding="utf-8")
        else:
            _replace(target, text)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def _replace(target: Path, text: str) -> None:
    old = target.stat() if target.exists() else None
    draft = target.with_name(f".kvbudget-{os.urandom(8).hex()}.tmp")
    # The draft of a file that exists stays private until it has that file's mode.
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if old else 0o666)
    try:
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(descriptor)
        if old:
            with suppress(PermissionError, AttributeError):  # Windows has no chown.
                os.chown(draft, -1, old.st_gid)
                os.chown(draft, old.st_uid, -1)
            draft.chmod(stat.S_IMODE(old.st_mode))
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(LARGEST_FILE_BYTES + 1)


def load(path: StrPath, parse: Callable[[bytes], Record]) -> Record:
    try:
        content = _read(Path(path).expanduser())
    except (OSError, RuntimeError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if len(content) > LARGEST_FILE_BYTES:
        raise InputError(f"{path} is above the limit of 16 MiB; kvbudget did not save it")
    try:
        return parse(content)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
