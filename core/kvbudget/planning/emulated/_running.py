"""One dry run: choose the engine and its environment, run it, and keep what was asked for."""

import os
import pkgutil
import re
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import attrs

from kvbudget._cards import Card
from kvbudget._errors import InputError, UnsupportedError
from kvbudget._measuring.snapshot_files import check_snapshot_destination
from kvbudget._profile import Profile
from kvbudget._registry.plugins import ENGINES
from kvbudget._storage import StrPath, check_destination
from kvbudget.planning._contract import Engine
from kvbudget.planning._engines import engine_and_card, engines_by_plugin
from kvbudget.planning._records import Verdict
from kvbudget.planning.emulated._confinement import check_support
from kvbudget.planning.emulated._contract import Job, Runner
from kvbudget.planning.emulated._environments import using_environment
from kvbudget.planning.emulated._models import ModelStore
from kvbudget.planning.emulated._session import (
    EngineProcess,
    Session,
    find_python,
    waiting_guards,
    without_secrets,
)
from kvbudget.planning.emulated._wire import verdict_from
from kvbudget.protocols import Device

_RELEASE = re.compile(r"(.+?)(?:-|==)v?(\d+\.\d+(?:\.\d+(?:\.\d+)?(?:rc\d+)?(?:\.post\d+)?)?)")
# The engine fetches nothing, and the fake shows it a card for each rank.
_VARIABLES = {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1", "OMP_NUM_THREADS": "1"}


@attrs.frozen(kw_only=True, eq=False)
class Order:
    """``dry_run``'s arguments. ``locate`` follows a path in the engine's flags to this machine."""

    model: str
    device: str | Device | None
    engine: str | Engine | None
    args: Sequence[str]
    environment: Mapping[str, str]
    python: StrPath | None = None
    offline: bool = False
    cold: bool = True
    advice: bool = True
    run_model_code: bool = False
    all_graphs: bool = False
    rules: Sequence[StrPath] = ()
    save: StrPath | None = None
    snapshot: StrPath | None = None
    progress: Callable[[str], object] = lambda _: None
    log: Callable[[str], object] = lambda _: None
    locate: Callable[[str], str] = lambda path: path


def split_release(name: str) -> tuple[str, str | None]:
    """Give a plugin's name, and the release or series that follows it."""
    found = _RELEASE.fullmatch(name := name.strip().lower())
    return (found[1], found[2]) if found else (name, None)


def run(order: Order, session: Session | None = None) -> Verdict:
    check_support()
    engine, release, card, measured = choose(order.engine, order.device)
    runner_name = getattr(engine, "dry_runner", None)
    if runner_name is None:
        raise UnsupportedError(f"{engine.title} has no dry run; use `kvbudget plan`")
    runner: Runner = pkgutil.resolve_name(runner_name)
    runner.check_card(card)
    plugin, series = split_release(engine.name)
    if order.save is not None:
        check_destination(order.save, "profile")
    if order.snapshot is not None:
        order = attrs.evolve(order, snapshot=check_snapshot_destination(order.snapshot))
    for path in order.rules:
        if not Path(path).is_file():
            raise InputError(f"{os.fspath(path)!r} is not a file of rules; check --rules")
    variables = without_secrets(order.environment)
    variables = {name: value for name, value in variables.items() if "VISIBLE_DEV" not in name}
    with ExitStack() as stack:
        python = find_python(order.python or sys.executable)
        models = ModelStore(
            Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvbudget-"))),
            with_code=order.run_model_code,
            progress=order.progress,
        )
        # A wrong name is found out before gigabytes are installed.
        models.fetch(order.model, _revision_in(order.args))
        if order.engine is not None and order.python is None:
            wanted = using_environment(plugin, release or series, runner, order.progress)
            python = str(stack.enter_context(wanted).python)
        setup = {
            "runner": runner_name,
            "plugin": plugin,
            "release": f"{release}.".replace("rc", ".rc") if release else "",
            "suggestion": engine.name,
            "card": card,
            "measured": measured,
            "guards": waiting_guards(),
            "for_many": session is not None,
            "rules": [str(Path(each).absolute()) for each in order.rules],
            "variables": {**variables, **_VARIABLES, **runner.variables(variables)},
        }
        own = session or stack.enter_context(Session())
        try:
            return _converse(order, own._process_for(python, setup), models, last=session is None)
        finally:
            if not (own._process and own._process.is_idle):
                own.close()


def _revision_in(args: Sequence[str]) -> str | None:
    found = re.findall(r"\0--revision[\0=]([^\0]*)", "\0".join(["", *args]))
    return found[-1] if found else None


def choose(
    engine: str | Engine | None, device: str | Device | None
) -> tuple[Engine, str | None, Card, bool]:
    """Give the engine, the release that was named, the card, and whether that was measured."""
    release = None
    if isinstance(engine, str):
        plugin, release = split_release(engine)
        if plugin not in ENGINES.names():
            names = " or ".join(newest.name for newest, *_ in engines_by_plugin().values())
            raise InputError(f"unknown engine {engine!r:.60}; name a release, such as {names}")
        engine = plugin
    engine, card, measured = engine_and_card(engine, device)
    return engine, release, card, measured


def _converse(order: Order, process: EngineProcess, models: ModelStore, *, last: bool) -> Verdict:
    job = Job(
        model=order.model,
        args=order.args,
        working_folder=str(Path.cwd()),
        offline=order.offline,
        cold=order.cold,
        advice=order.advice,
        run_model_code=order.run_model_code,
        all_graphs=order.all_graphs,
        snapshot=order.snapshot is not None,
    )
    order.progress(phase := "import")
    process.is_idle = False
    process.send(job=job, last=last)
    told: dict[str, Any] = {}
    for reply in process.replies(order.log):
        told |= reply
        if "phase" in reply:
            order.progress(phase := reply["phase"])
        elif "fetch" in reply:
            name, revision = reply["fetch"]
            try:
                process.send(folder=models.fetch(order.locate(name), revision))
            except InputError as error:
                process.send(error=str(error))
    process.is_idle = True
    if "verdict" in told:
        return _with_outputs(order, verdict_from(told["verdict"]), told, process.folder)
    if told.get("is_input"):
        raise InputError(told["error"])
    status = told["ended"]
    how = f"of {signal.Signals(-status).name}" if status < 0 else f"with status {status}"
    reason = told.get("error") or f"the engine's process ended {how}: {process.last_words()}"
    raise UnsupportedError(f"no verdict, as the dry run stopped in its {phase} phase: {reason}")


def _with_outputs(order: Order, verdict: Verdict, told: Mapping[str, Any], folder: Path) -> Verdict:
    unwritten = []
    if order.save is not None and "profile" in told:
        Profile.from_json(told["profile"]).save(order.save)
    elif order.save is not None:
        unwritten.append("No profile was saved, since the engine stopped before it had one.")
    if order.snapshot is not None and (made := folder / "snapshot").exists():
        shutil.copyfile(made, order.snapshot)
        made.unlink()
    elif order.snapshot is not None:
        unwritten.append("No snapshot was written, since the engine stopped before it used a card.")
    return attrs.evolve(verdict, warnings=(*verdict.warnings, *unwritten))
