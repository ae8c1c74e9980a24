"""The words of a pasted serve command, in which each flag is modelled, harmless, or refused."""

import argparse
import json
import re
import shlex
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import attrs

from kvbudget._errors import InputError, UnsupportedError
from kvbudget.planning._settings import flag, read_object, read_switch

_SHORTEST_PREFIX = 8
_DEEPEST_KEY = 16


class Harmless(NamedTuple):
    """A flag that leaves device memory alone, with any value that matches ``values``.

    ``nargs`` counts its values as argparse does. One that takes none also has a ``--no-`` form.
    """

    nargs: int | str | None = None
    values: str | None = None


class ServeCommand(NamedTuple):
    """``words`` belong to no flag, and ``own`` has the flags that the parser already knew."""

    settings: dict[str, Any]
    words: list[str]
    ignored: list[str]
    own: argparse.Namespace


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Flags:
    """An engine's command line.

    ``settings`` is an attrs class whose fields come from ``setting``. ``launchers`` are the words
    that start its server. ``spellings`` maps a flag to its usual name, which may be a field of a
    JSON setting, as in ``--compilation-config.mode``; ``lists`` names those that take several
    numbers. A refusal is explained by the first key of ``reasons`` found in the flag, with ``{}``
    standing for the flag, and otherwise by ``unknown``.

    ``paths`` are the settings that may name a file, which in a container is then found on the host.
    ``shared`` is for comparing engines. It maps the usual name of a setting that means the same
    in others, such as ``max_model_len``, to this engine's. Without it, all have their usual names.
    """

    settings: type[Any]
    launchers: Sequence[str] = ()
    spellings: Mapping[str, str] = attrs.field(factory=dict)
    lists: Sequence[str] = ()
    harmless: Mapping[str, Harmless] = attrs.field(factory=dict)
    reasons: Mapping[str, str] = attrs.field(factory=dict)
    unknown: str = "the effect of {} on memory is not modelled"
    paths: Sequence[str] = ()
    shared: Mapping[str, str] | None = None

    def read(self, given: Mapping[str, Any]) -> Any:
        """Check each setting, naming its flag in any error. None leaves it to the engine."""
        fields = attrs.fields_dict(self.settings)
        values = {}
        for name, value in given.items():
            if name not in fields:
                raise self._refusal(flag(name))
            try:
                if value is not None:
                    values[name] = fields[name].metadata["read"](value)
            except (InputError, UnsupportedError) as error:
                raise type(error)(f"{flag(name)}: {error}") from None
        return self.settings(**values)

    def names(self) -> set[str]:
        """Every flag that is accepted."""
        names = {*self.spellings, *self.harmless}
        names.update(f"--no-{name[2:]}" for name in self.harmless if self._is_switch(name))
        for field in attrs.fields(self.settings):
            names.add(name := flag(field.name))
            names.update(opposite_flags(name) if field.metadata["read"] is read_switch else ())
        return names

    def beside(self, other: "Flags", title: str) -> "Flags":
        """Also take another engine's command line, in the settings that the two share."""
        own, theirs = self._by_usual_name(), other._by_usual_name()
        targets = {theirs[name]: own[name] for name in own.keys() & theirs.keys()}
        shared = ", ".join(sorted(targets.values()))
        aliases = {name: name for name in targets} | dict(other.spellings)
        targets["--model"] = "--model"
        spellings = {name: targets[usual] for name, usual in aliases.items() if usual in targets}
        reason = f"{{}} is {title}'s own; engines are compared in the settings they share: {shared}"
        alone = other.names() - spellings.keys() - other.harmless.keys()
        return attrs.evolve(
            self,
            launchers=(*self.launchers, *other.launchers),
            spellings={**spellings, **self.spellings},
            harmless={**other.harmless, **self.harmless},
            reasons={**dict.fromkeys((f"{name} " for name in alone), reason), **self.reasons},
        )

    def _by_usual_name(self) -> dict[str, str]:
        names = self.shared or {name: name for name in attrs.fields_dict(self.settings)}
        return {usual: flag(own) for usual, own in names.items()}

    def parse(self, parser: argparse.ArgumentParser, words: Sequence[str]) -> ServeCommand:
        """Add the engine's flags to a parser, whose own flags win, and read the words with it."""
        words = list(self._standard_spelling(pasted_words(words), parser))
        added = self._add_settings(parser)
        ignored = self._add_harmless(parser, words)
        own, leftovers = parser.parse_known_args(words)
        leftovers = self._without_launcher(leftovers)
        for word in leftovers:
            name, equals, _ = word.partition("=")
            if word.startswith("-"):
                raise self._refusal(name, re.findall(r"--[\w-]+", parser.format_help()))
            if equals and re.fullmatch(r"[A-Z][A-Z\d_]+", name):
                raise InputError(f"{name} is an environment variable; set it before `kvbudget`")
        for name in ignored:
            self._check_harmless(name, vars(own).pop(name))
        given = {name: vars(own).pop(f"setting {name}") for name in added}
        settings = {name: self._value(name, value) for name, value in given.items()}
        chosen = {name: value for name, value in settings.items() if value is not None}
        return ServeCommand(chosen, leftovers, ignored, own)

    def _add_settings(self, parser: argparse.ArgumentParser) -> list[str]:
        group = parser.add_argument_group(
            "engine settings", "with hyphens or underscores; a switch also has a --no- form"
        )
        added = []
        for field in attrs.fields(self.settings):
            name, read = flag(field.name), field.metadata["read"]
            options = {"dest": f"setting {field.name}", "help": field.metadata["summary"]}
            with suppress(argparse.ArgumentError):
                if read is read_switch:
                    group.add_argument(name, action="store_true", default=None, **options)
                    options |= {"help": argparse.SUPPRESS, "default": None}
                    group.add_argument(*opposite_flags(name), action="store_false", **options)
                elif read is read_object:
                    group.add_argument(name, action="append", metavar="JSON", **options)
                else:
                    group.add_argument(name, metavar="VALUE", **options)
                added.append(field.name)
        return added

    def _add_harmless(self, parser: argparse.ArgumentParser, words: list[str]) -> list[str]:
        """Add those that are used. Their values may be secrets, and go no further."""
        added = []
        for name in dict.fromkeys(word.partition("=")[0] for word in words):
            negated = name.startswith("--no-") and self._is_switch(f"--{name[5:]}")
            if negated or name in self.harmless:
                nargs: Any = 0 if negated else self.harmless[name].nargs
                kind = (
                    {"action": "store_true"} if nargs == 0 else {"nargs": nargs, "action": "append"}
                )
                with suppress(argparse.ArgumentError):
                    parser.add_argument(name, dest=name, help=argparse.SUPPRESS, **kind)
                    added.append(name)
        return added

    def _is_switch(self, name: str) -> bool:
        return name in self.harmless and self.harmless[name].nargs == 0 and name[:5] != "--no-"

    def _check_harmless(self, name: str, values: Any) -> None:
        pattern = self.harmless[name].values if name in self.harmless else None
        for value in values if pattern else ():
            if pattern and not re.fullmatch(pattern, value, re.DOTALL):
                raise self._refusal(name, value=value)

    def _value(self, name: str, value: Any) -> Any:
        """A JSON setting may be given several times, and its fields add up."""
        if not isinstance(value, list):
            return value
        fields: dict[str, Any] = {}
        for text in value:
            fields = _merged(fields, getattr(self.read({name: text}), name))
        return fields

    def _without_launcher(self, words: list[str]) -> list[str]:
        """An interpreter or a path may come first, as in ``python3 -m`` or ``/opt/bin/``."""
        for launcher in map(str.split, self.launchers):
            start = int(launcher[0] == "-m")
            found = words[start : start + len(launcher)]
            if found and [found[0].rpartition("/")[2], *found[1:]] == launcher:
                return words[start + len(launcher) :]
        return words

    def _standard_spelling(
        self, words: Sequence[str], parser: argparse.ArgumentParser
    ) -> Iterator[str]:
        """Rewrite what engines' parsers take and argparse does not, such as ``-cc.mode=0``."""
        rest = deque(word for word in words if word != "--")
        while rest:
            word = rest.popleft()
            if not word.startswith("-"):
                yield word
                continue
            path, equals, value = re.sub(r"^(-[A-Za-z])(?=\d)", r"\1=", word).partition("=")
            name, *keys = self._usual_path(path.replace("_", "-"), path, parser).split(".")
            if len(keys) > _DEEPEST_KEY:
                raise InputError(f"{name} is nested over {_DEEPEST_KEY} levels deep; check it")
            if path.replace("_", "-") in self.lists:
                numbers = [value] if equals else []
                while rest and rest[0].isdecimal():
                    numbers.append(rest.popleft())
                equals, value = "=", f"[{','.join(numbers)}]"
            # argparse would take a negative size for a flag.
            elif rest and not equals and (keys or re.match(r"-[\d.]", rest[0])):
                equals, value = "=", rest.popleft()
            yield name + equals + (_nested(keys, value) if keys else value)

    def _usual_path(self, path: str, typed: str, parser: argparse.ArgumentParser) -> str:
        """Take the start of a flag for that flag, as in ``--gpu-memory-util``."""
        name = path.partition(".")[0]
        keys = typed[len(name) :]
        if not (name in self.spellings or name in self.harmless or f"{name} " in self.reasons):
            names = (flag(field.name) for field in attrs.fields(self.settings))
            longer = [each for each in names if each.startswith(name)]
            if not longer and name[:5] != "--no-":
                others = {*self.spellings, *self.harmless}
                longer = [each for each in others if each.startswith(name) and "." not in each]
            is_prefix = len(longer) == 1 and longer[0] != name and len(name) >= _SHORTEST_PREFIX
            if is_prefix and name not in re.findall(r"--[\w-]+", parser.format_help()):
                name = longer[0]
        path = self.spellings.get(name, name) + keys
        return self.spellings.get(path, path)

    def _refusal(self, name: str, others: Sequence[str] = (), value: str = "") -> Exception:
        if len(name.split()) > 1:  # What follows the flag may be a secret.
            return InputError(
                f"{name.split()[0][:80]} and what follows it are one word; give them as two"
            )
        shown = f"{name[:80]} {shlex.quote(value[:60])}" if value else name[:80]
        for fragment, reason in self.reasons.items():
            if fragment in f"{name} ":
                return UnsupportedError(reason.format(shown))
        from difflib import get_close_matches

        known = [*(flag(field.name) for field in attrs.fields(self.settings)), *others]
        close = [] if value else get_close_matches(name[:80], known, n=1, cutoff=0.8)
        if own := (self.shared or {}).get(name[2:].replace("-", "_")):
            close = [] if value else [flag(own)]
        fix = f"did you mean {close[0]}?" if close else "leave it out"
        return UnsupportedError(f"{self.unknown.format(shown)}; {fix}")


def pasted_words(words: Sequence[str]) -> list[str]:
    """Drop what a pasted line's end leaves in its words: a backslash, a return or a blank."""
    joined = (re.sub(r"\\\r?\n", "", word) for word in words)
    stripped = [word.strip().removesuffix("\\").strip() for word in joined]
    return [new for new, old in zip(stripped, words, strict=True) if new or not old]


def opposite_flags(name: str) -> list[str]:
    """The flags that turn a switch off."""
    verb, _, rest = name[2:].partition("-")
    reverse = {"enable": "disable", "disable": "enable"}.get(verb)
    return [f"--no-{name[2:]}", *([f"--{reverse}-{rest}"] if reverse else [])]


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _merged(old.get(key), value) for key, value in new.items()}


def _nested(keys: list[str], text: str) -> str:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = text
    for key in reversed(keys):
        value = {key.replace("-", "_"): value}
    return json.dumps(value)
