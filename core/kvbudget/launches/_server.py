"""A launch on one card under one engine."""

import argparse
import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import attrs

from kvbudget._errors import InputError, KVBudgetError, UnsupportedError
from kvbudget._profile import Profile
from kvbudget._registry.catalogue import list_cards
from kvbudget._units import GiB, format_size
from kvbudget.launches._arguments import engine_words, shareable, shareable_variables
from kvbudget.launches._grants import within_grant
from kvbudget.launches._launch import Launch, unresolved_error, unresolved_in
from kvbudget.planning._cards import read_card
from kvbudget.planning._contract import Engine, Request
from kvbudget.planning._engines import choose_engine, engine_and_card, engines_by_plugin
from kvbudget.planning._estimates import estimate_context
from kvbudget.planning._logged import LoggedStart, calibrated, log_alone, plan_logged
from kvbudget.planning._records import Verdict

# A card's total moves by a few tenths of a GiB with the driver.
_TOTAL_TOLERANCE_BYTES = 0.6 * GiB


class _Parser(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__(add_help=False, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise InputError(message)


class _Arguments(NamedTuple):
    model: str | None
    settings: dict[str, Any]
    ignored: list[str]


class Server:
    """``device``, ``engine``, and the model and flags in ``changes`` override the launch's.

    ``new_parser`` makes a parser of the caller's own flags, which may stand among the words.
    They may also be in the flags of the launch's own engine, or of those ``beside`` this one, for
    the settings that the engines share. ``ignored`` collects the flags that were read and leave
    memory alone.
    """

    def __init__(
        self,
        launch: Launch,
        device: str | None = None,
        engine: str | None = None,
        *,
        changes: Launch | None = None,
        new_parser: Callable[[], argparse.ArgumentParser] | None = None,
        beside: Sequence[str] = (),
    ) -> None:
        self.launch = launch
        self.device = device or _device_of(launch)
        self.ignored: list[str] = []
        self.engine_name, self._beside = engine, beside
        self._changes = changes or Launch(words=())
        self._new_parser = new_parser or _Parser
        self._neighbour = 0, ""

    def start_after(self, other: "Server", verdict: Verdict) -> None:
        """Plan with what another of the file's servers leaves, if the two name the same card."""
        shared = set(other.launch.card_ids[: verdict.cards]) & set(self.launch.card_ids)
        alike = (other.device, other.engine_name) == (self.device, self.engine_name)
        if shared and alike and verdict.fits and (memory := verdict.memory):
            taken = memory.total.bytes - memory.headroom.bytes
            self._neighbour = max(self._neighbour, (taken, other.launch.name))

    @cached_property
    def engine(self) -> Engine:
        """The launch's own release. One that is not modelled is refused, unless it left a log."""
        series, image = _series(self.launch.release or ""), self.launch.image
        if image and not (self.engine_name or series):
            if names := unresolved_in(image):
                raise unresolved_error(names)
            if not self.launch.engines:
                raise InputError(f"cannot tell which engine {image:.80} starts; give --engine")
        if self.engine_name or not (self._plugin and series):
            return self._newest
        releases = engines_by_plugin()[self._plugin]
        known = [each for each in releases if _series(each.name) <= series]
        if self.launch.logged or (known and _series(known[0].name) == series):
            return known[0] if known else releases[-1]
        raise UnsupportedError(
            f"the image has {self._plugin} {self.launch.release}, which is not modelled; --engine "
            f"takes {', '.join(each.name for each in releases)}"
        )

    @property
    def model(self) -> str:
        model = self._changed.model or self._own.model
        if model is None:
            raise InputError("name a model: a folder, a config.json or a Hub id")
        return model

    @property
    def settings(self) -> dict[str, Any]:
        return self._own.settings | self._changed.settings

    @property
    def environment(self) -> Mapping[str, str]:
        return attrs.evolve(self.launch, variables=self._variables).environment(os.environ)

    def plan(
        self, *, offline: bool = False, cold: bool = True, profile: Profile | None = None
    ) -> Verdict:
        """Give a ``Plan``; or, from a log of a start that cannot be planned, what the log shows."""
        logged = self._logged
        if logged and logged.error:
            raise InputError(
                f"the start failed with {logged.error}, and shows no sign of too little memory on "
                "the card; mend that first, or plan its command"
            )
        try:
            if logged and self.device is None:
                raise InputError("the log does not show the card; name it with --device")
            engine, card, measured = engine_and_card(self.engine, self.device)
            request = Request(
                model=self.model,
                card=card,
                measured=measured,
                environment=self.environment,
                offline=offline,
                cold=cold,
                profile=profile,
            )
            if taken := self._neighbour[0]:
                context = min(card.total_bytes, taken + estimate_context(request, 1).bytes)
                request = attrs.evolve(request, card=attrs.evolve(card, context_bytes=context))
            if logged and (corrected := self._calibrated(request)):
                settings = self._own.settings, self._changed.settings
                result: Verdict = plan_logged(engine, corrected, logged, *settings)
            else:
                result = engine.plan(request, engine.flags.read(self.settings))
                foreign = ("The log is of another model or card, so only its flags are used.",)
                result = attrs.evolve(result, warnings=foreign * bool(logged) + result.warnings)
        except (InputError, UnsupportedError) as error:
            message = self.launch.without_secrets(self._changes.without_secrets(str(error)))
            if logged and not self._changed.settings:
                name = "-".join(filter(None, [self._plugin, self.launch.release]))
                return log_alone(name, logged, type(error)(message))
            if isinstance(error, UnsupportedError) and "?" not in message:
                message += self._dry_run_hint(message)
            raise type(error)(message) from None
        return attrs.evolve(self._granted(result), warnings=(*self._warnings(), *result.warnings))

    def _granted(self, verdict: Verdict) -> Verdict:
        words = (*self.launch.words, *self._changes.words)
        whole = attrs.evolve(self.launch, words=words, variables=self._variables)
        return within_grant(verdict, whole, self.engine)

    def calibrate(self, request: Request) -> Request:
        """Correct a request by the launch's log, if that is of the same model and card."""
        return self._calibrated(request) or request

    def _calibrated(self, request: Request) -> Request | None:
        logged = self._logged
        if not logged or logged.error:
            return None
        names = {Path(each).name.lower() for each in (self._own.model, self.model) if each}
        if len(names) > 1 and "weights" not in logged.figures:
            return None
        return calibrated(self.engine, request, logged, self._own.settings)

    @property
    def _logged(self) -> LoggedStart | None:
        """Another engine's log gives only its flags."""
        return None if self.engine_name and self._of_another_engine else self.launch.logged

    @property
    def _of_another_engine(self) -> bool:
        own = [choose_engine(name).flags.settings for name in self.launch.engines]
        return bool(own) and self.engine.flags.settings not in own

    @cached_property
    def _others(self) -> list[Engine]:
        """The engines with other flags, in which the words may also be."""
        if not self.engine_name:
            return []
        named = map(choose_engine, dict.fromkeys([*self._beside, *self.launch.engines]))
        return [each for each in named if each.flags.settings is not self.engine.flags.settings]

    @property
    def _variables(self) -> dict[str, str]:
        return {**self.launch.variables, **self._changes.variables}

    @cached_property
    def _plugin(self) -> str | None:
        """Of the engines that the command could mean, the one that suits the card."""
        names = self.launch.engines
        if len(names) < 2:
            return next(iter(names), None)
        card, _ = read_card(self.device)
        suited = [name for name in names if card.platform in choose_engine(name).platforms]
        return card.engine if card.engine in suited else next(iter(suited), None)

    @cached_property
    def _newest(self) -> Engine:
        return choose_engine(self.engine_name or self._plugin, self.device)

    @cached_property
    def _own(self) -> _Arguments:
        return self._read(self.launch)

    @cached_property
    def _changed(self) -> _Arguments:
        return self._read(self._changes) if self._changes.words else _Arguments(None, {}, [])

    def _read(self, launch: Launch) -> _Arguments:
        parser, flags = self._new_parser(), self.engine.flags
        for other in self._others:
            flags = flags.beside(other.flags, other.title)
        parser.add_argument("--model", help=argparse.SUPPRESS)
        command = flags.parse(parser, engine_words(launch, flags))
        if len(command.words) > 1:
            raise InputError(
                f"{len(command.words)} words belong to no flag; give one model, join devices with "
                "commas, and write sizes without a space"
            )
        self.ignored += command.ignored
        model = next(iter(command.words), command.own.model)
        settings = {
            name: _on_host(launch, value) if name in flags.paths else value
            for name, value in command.settings.items()
        }
        return _Arguments(model and _on_host(launch, model), settings, command.ignored)

    def _warnings(self) -> Iterator[str]:
        yield from self.launch.notes
        taken, holder = self._neighbour
        if taken:
            yield f"It starts after {holder}, with {format_size(taken)} of the card in use."
        release, image = self.launch.release, self.launch.image
        pinned = ":" in image.rpartition("/")[2] and not image.endswith(":latest")
        if pinned and not (release or self.engine_name):
            yield f"The image does not show its release, so {self.engine.name} is planned."
        differs = release and _series(release) != _series(self.engine.name)
        if differs and not self._of_another_engine:
            yield f"The release is {release}, but blocks and advice follow {self.engine.name}."

    def _dry_run_hint(self, refusal: str) -> str:
        """The command that starts the engine itself on fake cards, without any secret."""
        try:
            engine, card, _ = engine_and_card(self._newest, self.device)
            both = [
                each
                for one in (self.launch, self._changes)
                for each in engine_words(one, engine.flags)
            ]
            _, words = self._new_parser().parse_known_args(shareable(both, engine.flags))
        except KVBudgetError:
            return ""
        if re.search("has no flag|no longer has", refusal):
            return ""  # The engine would only reject the flag.
        if self._others or card.platform not in getattr(engine, "dry_run_platforms", ()):
            return ""
        exact = self.launch.release and not self.engine_name
        words += ["--engine", f"{self._plugin}-{self.launch.release}" if exact else engine.name]
        words += ["--device", self.device] if self.device else []
        variables = shareable_variables(self._variables, getattr(engine, "variables", ""))
        command = " ".join([*variables, "kvbudget dry-run", shlex.join(words)])
        return f". The engine itself can answer: {command}"


def _on_host(launch: Launch, model: str) -> str:
    """A relative path is tried from the present folder, and then from the file's."""
    model = launch.on_host(model)
    beside = str(Path(launch.folder, model))
    return beside if not os.path.lexists(model) and os.path.lexists(beside) else model


def _device_of(launch: Launch) -> str | None:
    """The card that the launch names, or else the one of the size that its log shows."""
    total = launch.logged and launch.logged.total_bytes
    if launch.device or not total:
        return launch.device
    platforms = [each for name in launch.engines for each in choose_engine(name).platforms]
    gaps = {
        card.key: abs(card.total_bytes - total)
        for card in list_cards()
        if card.platform in platforms
    }
    nearest = min(gaps, key=gaps.__getitem__, default="")
    return nearest if nearest and gaps[nearest] < _TOTAL_TOLERANCE_BYTES else str(total)


def _series(version: str) -> tuple[int, ...]:
    found = re.search(r"(\d{1,6})\.(\d{1,6})", version)
    return tuple(map(int, found.groups())) if found else ()
