"""Recognising the commands that start a server, bare or in a container."""

import functools
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import attrs

from kvbudget._errors import InputError
from kvbudget.launches._grants import as_count, count_cards
from kvbudget.launches._launch import Launch, left_out, unresolved, unresolved_error, unresolved_in
from kvbudget.launches._text import read_text
from kvbudget.planning._engines import engines_by_plugin

ASSIGNMENT = re.compile(r"([A-Z_][A-Z\d_]*)=(.*)", re.DOTALL)
_RUNTIMES = ("docker", "podman", "nerdctl")
_SHELLS = ("sh", "bash", "zsh", "dash", "ash")
_ONLY_MENTION = ("echo", "printf", "pkill", "pgrep", "grep", "cat", ":")
_RUNTIME_SWITCH = re.compile(
    r"-[ditPq]+|--(detach|interactive|tty|rm|privileged|init|read-only|publish-all|quiet|replace"
    r"|no-healthcheck|oom-kill-disable|sig-proxy|disable-content-trust|use-api-socket)"
)
_DEEPEST = 8


def find_launcher(words: Sequence[str]) -> tuple[int, int, tuple[str, ...]] | None:
    """Give where the words that start a server lie, and the plugins that they could mean."""
    names = [word.rpartition("/")[2] for word in words]
    for launcher, plugins in _launchers().items():
        for start in (index for index, name in enumerate(names) if name == launcher[0]):
            if tuple(names[start : start + len(launcher)]) == launcher:
                return start, start + len(launcher), plugins
    return None


@functools.cache
def _launchers() -> dict[tuple[str, ...], tuple[str, ...]]:
    found: dict[tuple[str, ...], tuple[str, ...]] = {}
    for plugin, (newest, *_) in engines_by_plugin().items():
        for launcher in getattr(newest, "launchers", None) or newest.flags.launchers:
            found[tuple(launcher.split())] = (*found.get(tuple(launcher.split()), ()), plugin)
    return found


def find_runtime(words: Sequence[str]) -> tuple[int, int] | None:
    """Give where ``docker run`` lies."""
    for start, word in enumerate(words):
        if word.rpartition("/")[2] in _RUNTIMES:
            for verb in (["run"], ["container", "run"]):
                if list(words[start + 1 : start + 1 + len(verb)]) == verb:
                    return start, start + 1 + len(verb)
    return None


def in_script(
    text: str, outer: Launch, host: Mapping[str, str], depth: int = 0
) -> Iterator[Launch]:
    """``outer`` has what is known of the place in which the script runs."""
    from kvbudget.launches._shell import commands

    if depth > _DEEPEST:
        raise InputError(f"commands are nested over {_DEEPEST} levels deep; simplify them")
    names = {*_RUNTIMES, *_SHELLS, *(launcher[-1] for launcher in _launchers())}
    wanted = re.compile(rf"(^|/)({'|'.join(map(re.escape, names))})$")
    given = outer.variables if outer.container else {**host, **outer.variables}
    for command in commands(text, given, wanted, functools.partial(_sourced, outer)):
        here = attrs.evolve(
            outer,
            name=outer.name or f"line {command.line}",
            variables={**outer.variables, **command.variables},
            files={**outer.files, **command.files},
            notes=(*outer.notes, *map(left_out, command.unread)),
        )
        yield from in_command(command.words, here, host, depth + 1)


def _sourced(outer: Launch, name: str) -> str | None:
    """A folder that the script computes, as with ``dirname``, is taken to be its own."""
    if outer.container:
        return outer.files.get(name)
    path = Path(outer.folder, name.rpartition("\0/")[2])
    return read_text(path) if "\0" not in str(path) and path.is_file() else None


def in_command(
    words: Sequence[str], outer: Launch, host: Mapping[str, str], depth: int = 0
) -> Iterator[Launch]:
    if not words or words[0] in _ONLY_MENTION:
        return
    if runtime := find_runtime(words):
        container, image, arguments = read_run(words[runtime[1] :], outer, host)
        yield from in_container(image, arguments, container, host, depth + 1)
    elif launcher := find_launcher(words):
        start, end, plugins = launcher
        own = {
            found[1]: found[2] for word in words[:start] if (found := ASSIGNMENT.fullmatch(word))
        }
        yield attrs.evolve(
            outer,
            words=_without_device(words[end:], plugins[0]),
            variables={**outer.variables, **own},
            engines=tuple(each for each in plugins if each in outer.engines) or plugins,
            release=outer.release if set(plugins) & set(outer.engines) else None,
        )
    elif script := _inline_script(words):
        yield from in_script(script, outer, host, depth + 1)


def _without_device(words: Sequence[str], plugin: str) -> tuple[str, ...]:
    """An engine may have a ``--device`` too, whose values are then not ours."""
    kept = list(words)
    for index in reversed(range(len(words))):
        name, equals, value = words[index].partition("=")
        if name == "--device":
            own = engines_by_plugin()[plugin][0].flags.harmless.get(name)
            value = value if equals else "".join(words[index + 1 : index + 2])
            if own and own.values and re.fullmatch(own.values, value):
                del kept[index : index + (1 if equals else 2)]
    return tuple(kept)


def _inline_script(words: Sequence[str]) -> str | None:
    in_shell = False
    for word, following in itertools.pairwise(words):
        in_shell |= word.rpartition("/")[2] in _SHELLS
        if in_shell and re.fullmatch(r"-[a-z]*c[a-z]*", word):
            return following
    return None


def in_container(
    image: str, words: Sequence[str], outer: Launch, host: Mapping[str, str], depth: int = 0
) -> Iterator[Launch]:
    """``words`` go to the image's own entry point, unless they name a program themselves."""
    if depth > _DEEPEST:
        raise InputError(f"commands are nested over {_DEEPEST} levels deep; simplify them")
    outer = attrs.evolve(outer, container=True, image=image, engines=(), release=None)
    if found := _engine_of(image):
        outer = attrs.evolve(outer, engines=found[:1], release=found[1])
    elif unresolved_in(image) and any(map(_engine_of, words)):  # It stands for more options.
        raise unresolved_error(unresolved_in(image))
    found_any = False
    for launch in in_command(words, outer, host, depth):
        found_any = True
        yield attrs.evolve(launch, release=launch.release or _release_in(image, launch.engines))
    program = words[0].rpartition("/")[2] if words else ""
    is_program = program in (*_SHELLS, "sleep", "tail") or program.startswith("python")
    names_a_model = program.startswith("-") and any(re.match("--model(=|$)", w) for w in words)
    is_server = (outer.engines and words) or names_a_model
    if is_server and not (found_any or is_program or program.endswith(".sh")):
        yield attrs.evolve(outer, words=tuple(words[words[0] == "serve" :]))


def _engine_of(image: str) -> tuple[str, str | None] | None:
    """The plugin whose server is the image's entry point, and the release in its tag."""
    for plugin, (newest, *_) in engines_by_plugin().items():
        if (pattern := getattr(newest, "images", None)) and (found := re.search(pattern, image)):
            return plugin, found["release"]
    return None


def _release_in(image: str, plugins: Sequence[str]) -> str | None:
    """Others' images give it after the engine's name, as in ``rocm7.0.0_NAME_0.11.2``."""
    for plugin in plugins:
        if found := re.search(rf"{re.escape(plugin)}[a-z-]*[:_-]v?(\d\.\d+\.\d+)", image):
            return found[1]
    return None


def read_run(
    words: Sequence[str], outer: Launch, host: Mapping[str, str]
) -> tuple[Launch, str, list[str]]:
    """Read what follows ``docker run``: the container, its image, and its command."""
    from kvbudget.launches._variables import read_variables

    outside = {**host, **outer.variables}
    variables: dict[str, str] = {}
    mounts: dict[str, str] = {}
    cards = None
    name, entry_point, rest = outer.name, [], list(reversed(words))
    while rest[1:] and rest[-1].startswith("-"):
        word = rest.pop()
        option, equals, value = word.partition("=")
        if re.fullmatch(r"-[evp].+", option):
            option, equals, value = word[:2], "=", word[2:]
        if not (equals or _RUNTIME_SWITCH.fullmatch(option)):
            value = rest.pop()
        if option in ("-e", "--env"):
            key, equals, given = value.partition("=")
            if equals or key in outside:
                variables[key] = given if equals else outside[key]
        elif option == "--env-file":
            variables |= read_variables(read_text(Path(outer.folder, value)))
        elif option in ("-v", "--volume", "--mount"):
            mounts |= read_mount(value, outer.folder)
        elif option == "--gpus":
            listed = re.search(r"device=([^=]*?)\"?(,\w+=|$)", value)
            cards = count_cards(listed[1]) if listed else as_count(value.removeprefix("count="))
        elif option == "--entrypoint":
            entry_point = value.split()
        elif option == "--name" and "\0" not in value:
            name = value
    image = rest.pop() if rest else unresolved("the image")
    container = attrs.evolve(outer, name=name, variables=variables, mounts=mounts, cards=cards)
    return container, image, [*entry_point, *reversed(rest)]


def read_mount(text: str, folder: str) -> dict[str, str]:
    """Read ``SOURCE:TARGET`` or ``source=...,target=...``."""
    fields = dict(re.findall(r"(\w+)=([^,]*)", text))
    source, target = [*text.split(":"), ""][:2]
    source = fields.get("source") or fields.get("src") or source
    target = fields.get("target") or fields.get("dst") or fields.get("destination") or target
    return {target: str(Path(folder, os.path.expanduser(source)))} if target else {}  # noqa: PTH111
