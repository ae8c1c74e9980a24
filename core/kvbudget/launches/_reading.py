"""Telling which kind of command or file was given."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import attrs

from kvbudget._errors import InputError
from kvbudget.launches._commands import (
    ASSIGNMENT,
    find_launcher,
    find_runtime,
    in_command,
    in_script,
)
from kvbudget.launches._launch import Launch
from kvbudget.launches._text import LARGEST_LOG, check_size, read_text, read_yaml
from kvbudget.planning._engines import engines_by_plugin
from kvbudget.planning._flags import pasted_words

_MOST_SERVERS = 64
_WRAPPER = re.compile(r"sudo|env|exec|nohup|time|\$|uvx?|poetry|run|(.*/)?python[\d.]*|-[uB]")
_YAML_START = re.compile(r"^(services|apiVersion|kind)[ \t]*:", re.MULTILINE)


def read_command(words: Sequence[str]) -> Launch:
    """Read a pasted command, which may begin with variables or be a ``docker run`` line.

    Flags before it are kept, and so is all of a command that is only a model and flags.
    """
    words, bare = pasted_words(words), Launch(words=())
    if not any(word in ("serve", "run", "-m") or " " in word for word in words):
        return _with_leading_variables(words)
    for index, word in enumerate(words):
        quoted = word.split() if not word.startswith(("-", "{")) else []
        if len(quoted) > 1 and (find_launcher(quoted) or find_runtime(quoted)):
            before = words[:index]
            if before[-1:] and re.fullmatch(r"-[a-z]*c[a-z]*", before[-1]):
                continue
            launch = _only(list(in_script(word, bare, os.environ)))
            return attrs.evolve(
                launch, name="", words=(*before, *launch.words, *words[index + 1 :])
            )
    found = find_runtime(words) or find_launcher(words)
    if not found:
        return _with_leading_variables(words)
    start = found[0]
    while start > 0 and (
        ASSIGNMENT.fullmatch(words[start - 1]) or _WRAPPER.fullmatch(words[start - 1])
    ):
        start -= 1
    launch = _only(list(in_command(words[start:], bare, os.environ)))
    return attrs.evolve(launch, name="", words=(*words[:start], *launch.words))


def _only(launches: list[Launch]) -> Launch:
    if len(launches) != 1:
        raise InputError(
            f"the command starts {len(launches)} servers that are known here; paste one serve "
            "command, or give a file with --from"
        )
    return launches[0]


def _with_leading_variables(words: list[str]) -> Launch:
    variables, rest = {}, []
    for previous, word in zip(["", *words], words, strict=False):
        found = ASSIGNMENT.fullmatch(word)
        # After a flag, such a word may be its value, as a key in base64 is.
        if found and ("_" in found[1] or not previous.startswith("-")):
            variables[found[1]] = found[2]
        else:
            rest.append(word)
    return Launch(words=tuple(rest), variables=variables)


def read_launches(path: str | os.PathLike[str]) -> list[Launch]:
    """Find the servers of a script, a compose file, a Kubernetes manifest or a start-up log.

    Variables that the file leaves open are taken from this process's environment.
    """
    text = read_text(path, LARGEST_LOG)
    launches = []
    try:
        for launch in _launches(text, Path(path), os.environ):
            launches.append(launch)
            if len(launches) > _MOST_SERVERS:
                raise InputError(f"{path} starts over {_MOST_SERVERS} servers; split it")
    except (AttributeError, TypeError, KeyError) as error:
        kind = type(error).__name__
        raise InputError(f"{path} has a field of the wrong form ({kind}); validate it") from None
    if not launches:
        raise InputError(
            f"{path} starts no server that is known here; give a script, a compose file or a "
            "Kubernetes manifest with a serve command, or a start-up log"
        )
    return launches


def _launches(text: str, path: Path, host: Mapping[str, str]) -> Iterator[Launch]:
    for plugin, (newest, *_) in engines_by_plugin().items():
        if (read_log := getattr(newest, "read_log", None)) and (logged := read_log(text)):
            yield Launch(
                words=logged.words,
                engines=(plugin,),
                release=logged.release,
                variables=logged.variables,
                container=True,
                logged=logged,
            )
            return
    check_size(text, path)
    if re.match(r"(?:\s*+(?:#|ARG ).*)*+\s*+FROM \S", text):
        raise InputError(f"{path} is a Dockerfile; give the `docker run` line or the compose file")
    outer = Launch(words=(), folder=str(path.parent))
    is_script = path.suffix in (".sh", ".bash") or text.startswith("#!")
    if is_script or not (path.suffix in (".yaml", ".yml", ".json") or _YAML_START.search(text)):
        yield from in_script(text, outer, host)
        return
    from kvbudget.launches._compose import in_compose
    from kvbudget.launches._kubernetes import in_manifests

    documents = [each for each in read_yaml(text, path) if isinstance(each, dict)]
    for document in documents:
        if "kind" not in document:
            yield from in_compose(document.get("services") or {}, outer, host)
    yield from in_manifests([each for each in documents if "kind" in each], outer, host)
