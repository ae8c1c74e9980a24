"""Putting a whole process, and the Python processes that it starts, on a fake card."""

import atexit
import functools
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import attrs

from kvbudget import use_device
from kvbudget_fake._backend import backend
from kvbudget_fake._device import FakeDevice
from kvbudget_fake._emulation import device_names, emulate
from kvbudget_fake._events import observer_makers, warning_listeners
from kvbudget_fake._fitting import CARD_VARIABLE
from kvbudget_fake._fitting.torch_import import on_torch_import
from kvbudget_fake._fitting.trace import Trace, settings_from
from kvbudget_fake._settings import Settings

_STARTUP_FOLDER = str(Path(__file__).with_name("startup"))

_cards: list[FakeDevice] = []


def current_card() -> FakeDevice | None:
    return _cards[-1] if _cards else None


def open_card(card: object) -> FakeDevice:
    """Open a fresh card, named as on the command line, with or without ``fake:``."""
    name = str(card).strip()
    return backend.open(name[len("fake:") :] if name.lower().startswith("fake:") else name)


def inheritance(settings: Settings, folder: Path | None = None) -> dict[str, str]:
    """Give the variables that start a Python process on such a card, recording into ``folder``."""
    card = {"settings": attrs.asdict(settings), "folder": folder and str(folder)}
    path = filter(None, [_STARTUP_FOLDER, os.environ.get("PYTHONPATH")])
    return {CARD_VARIABLE: json.dumps(card, default=sorted), "PYTHONPATH": os.pathsep.join(path)}


@contextmanager
def stand_on(card: FakeDevice) -> Iterator[FakeDevice]:
    """Give the card to torch and ``open_device``, and a like one to each process that starts."""
    with _exported(inheritance(card.settings)), _occupied(card):
        yield card


@functools.cache
def adopt_inherited_card() -> Trace | None:
    """Stand for good on the card that the parent chose, and return its trace if it has one."""
    if CARD_VARIABLE not in os.environ:
        return None
    inherited = json.loads(os.environ[CARD_VARIABLE])
    until_exit = ExitStack()
    atexit.register(until_exit.close)
    names = []
    trace = Trace(Path(inherited["folder"])) if inherited["folder"] else None
    if trace:
        from kvbudget_fake._fitting.recorder import Recorder

        recorder = Recorder(trace)
        warning_listeners.append(functools.cache(trace.add_warning))
        observer_makers.append(recorder.observer_for)
        atexit.register(recorder.stop)  # What the interpreter frees as it ends was left behind.
        names.append(os.environ.get("KVBUDGET_DEVICE", "fake"))
    card = FakeDevice(**attrs.asdict(settings_from(inherited["settings"]), recurse=False))
    until_exit.enter_context(_occupied(card, *names))
    return trace


@contextmanager
def _occupied(card: FakeDevice, *names: str) -> Iterator[None]:
    platform = card.settings.description().platform
    with ExitStack() as stack:
        stack.enter_context(use_device(card, names=(*names, *device_names(platform))))
        _cards.append(card)
        stack.callback(_cards.remove, card)
        stack.enter_context(
            on_torch_import(
                lambda: stack.enter_context(emulate(card)),
                provides="torch_npu" if platform == "ascend" else None,
            )
        )
        yield


@contextmanager
def _exported(variables: Mapping[str, str]) -> Iterator[None]:
    previous = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(previous)
