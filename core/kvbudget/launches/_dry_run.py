"""A launch that is given to the engine itself, with whatever flags it has."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import attrs

from kvbudget._errors import InputError, UnsupportedError
from kvbudget.launches._arguments import engine_words
from kvbudget.launches._launch import Launch, unresolved_in
from kvbudget.launches._secrets import SECRET_NAME
from kvbudget.launches._server import Server, _on_host
from kvbudget.planning._contract import Engine
from kvbudget.planning._flags import Flags
from kvbudget.planning._records import Verdict
from kvbudget.planning._settings import flag, read_switch

_UNKNOWN = "\ue001"  # Unlike the mark of an unknown value, this outlasts ``engine_words``.
_SWITCH = re.compile(r"--(enable|disable|no)-.*|-O\d")


class DryRunServer(Server):
    """``engine`` may name any release, and is otherwise the one of the launch's image or log."""

    @cached_property
    def engine(self) -> Engine:
        """The plugin's newest release, which serves only to read the words."""
        from kvbudget.planning.emulated._running import choose

        return choose(self.engine_name or self._plugin, self.device)[0]

    @property
    def model(self) -> str:
        model = self._split(self._changes)[0] or self._split(self.launch)[0]
        if model is None:
            raise InputError("name a model: a folder, a config.json or a Hub id")
        return model

    def dry_run(self, **options: Any) -> Verdict:
        """``options`` are those of ``planning.dry_run``, with ``cold`` for ``compile_cache``."""
        from kvbudget.planning.emulated._running import Order, run

        def hidden(text: str) -> str:
            return self.launch.without_secrets(self._changes.without_secrets(text))

        launch, engine, log = self.launch, self.engine_name, options.pop("log", None)
        if not getattr(self.engine, "dry_runner", None):
            raise UnsupportedError(f"{self.engine.title} has no dry run; use `kvbudget plan`")
        if holder := self._neighbour[1]:
            raise UnsupportedError(f"it shares a card with {holder}; `kvbudget plan` can size that")
        if engine is None and launch.release and not options.get("python"):
            engine = f"{self._plugin}-{launch.release}"
        try:
            if launch.logged and self.device is None:
                raise InputError("the log does not show the card; name it with --device")
            given = {**launch.variables, **self._changes.variables}
            unknown = [name for name, value in given.items() if unresolved_in(value)]
            variables = given if launch.container else {**os.environ, **given}
            session = options.pop("session", None)
            order = Order(
                model=self.model,
                device=self.device,
                engine=engine,
                args=[*self._split(launch)[1], *self._split(self._changes)[1]],
                environment={name: each for name, each in variables.items() if name not in unknown},
                locate=lambda path: path if path == self.model else _on_host(launch, path),
                log=lambda line: log and log(hidden(line)),
                **options,
            )
            result = self._granted(run(order, session))
        except (InputError, UnsupportedError) as error:
            raise type(error)(hidden(str(error))) from None
        warnings = [*launch.notes, *result.warnings]
        if unset := [name for name in unknown if not re.search(SECRET_NAME, name, re.IGNORECASE)]:
            warnings.append(f"These have no value here, and were left unset: {', '.join(unset)}.")
        if launch.release and not result.engine.endswith(launch.release):
            warnings.append(f"The release is {launch.release}, but {result.engine} was started.")
        problem = result.problem and hidden(result.problem)
        return attrs.evolve(result, problem=problem, warnings=tuple(map(hidden, warnings)))

    def _split(self, launch: Launch) -> tuple[str | None, list[str]]:
        """Give the model, and the flags less secrets and harmless ones of unknown value."""
        flags = self.engine.flags
        engine_words(launch, flags)  # Refuses an unknown value that could move memory.
        words = self._new_parser().parse_known_args([_marked(each) for each in launch.words])[1]
        models: list[list[str]] = []
        groups: list[list[str]] = []
        for group in _grouped([each for each in words if each != "--"], flags):
            (groups if group[0].startswith("-") else models).append(group)
        if len(models) > 1:
            raise InputError(
                f"{len(models)} words belong to no flag; give one model, join devices with commas, "
                "and write sizes without a space"
            )
        files = {_marked(name): _marked(text) for name, text in launch.files.items()}
        flat = tuple(word for group in groups for word in group)
        expanded = engine_words(attrs.evolve(launch, words=flat, files=files), flags)
        kept, named = [], []
        for group in _grouped(expanded, flags):
            name, _, value = group[0].partition("=")
            if name == "--model":
                named = [value, *group[1:]][-1:]
            elif not (_UNKNOWN in "".join(group) or _is_secret(name, flags)):
                kept += group
        model = next(iter(models[0] if models else named), None)
        return model and _on_host(launch, model), kept


def _marked(text: str) -> str:
    return re.sub("\0[^\0]*\0", _UNKNOWN, text)


def _is_secret(name: str, flags: Flags) -> bool:
    return name.replace("_", "-") in flags.harmless and bool(re.search(f"({SECRET_NAME})$", name))


def _grouped(words: Sequence[str], flags: Flags) -> Iterator[list[str]]:
    """Yield each flag with its values, and each word that belongs to no flag."""
    group: list[str] = []
    for word in words:
        is_value = not word.startswith("-") or re.match(r"-[\d.]", word)
        if group and is_value and _takes_more(group, word, flags):
            group.append(word)
            continue
        if group:
            yield group
        group = [word]
    if group:
        yield group


def _takes_more(group: list[str], word: str, flags: Flags) -> bool:
    """A flag that is not known here takes all the values that follow, as the engine will judge."""
    name = flags.spellings.get(typed := group[0].replace("_", "-"), typed)
    if not name.startswith("-") or "=" in name:
        return False
    if entry := flags.harmless.get(name):
        return entry.nargs in ("+", "*") or (entry.nargs != 0 and len(group) == 1)
    for field in attrs.fields(flags.settings):
        if flag(field.name) == name:
            return field.metadata["read"] is not read_switch and len(group) == 1
    return not _SWITCH.fullmatch(name)
