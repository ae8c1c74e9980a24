"""The engine's process: confine it, put it on a fake card, import the engine, and run jobs."""

import gc
import importlib.metadata
import json
import os
import pkgutil
import runpy
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NoReturn

from kvbudget._errors import InputError
from kvbudget.planning.emulated._confinement import confine, end_with_parent
from kvbudget.planning.emulated._contract import Job, Runner
from kvbudget.planning.emulated._failures import explain_failure
from kvbudget.planning.emulated._host import Host
from kvbudget.planning.emulated._wire import card_from, send


def serve(setup: dict[str, Any], orders: IO[str], replies: IO[str]) -> NoReturn:
    """A job that is not the ``last`` runs in a fork, and so leaves this process as it was."""

    def attempt(work: Callable[[], object]) -> None:
        try:
            work()
        except BaseException as error:
            traceback.print_exc()
            failure = explain_failure(error, (), packages=())
            send(replies, error=failure.message, is_input=failure.kind == "input")

    def run_jobs() -> None:
        runner: Runner = pkgutil.resolve_name(setup["runner"])
        host = _prepare(setup, runner, (orders, replies))
        while line := orders.readline():
            order = json.loads(line)
            with host.simulation.forking():
                pid = 0 if order["last"] else os.fork()
            if pid:
                send(replies, ended=os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
                continue
            end_with_parent()
            job = Job(**order["job"])
            attempt(lambda: send(replies, verdict=runner.start(host, job)))  # noqa: B023
            return

    end_with_parent()
    attempt(run_jobs)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # Taking a model apart tensor by tensor is slow.


def _prepare(setup: dict[str, Any], runner: Runner, pipes: tuple[IO[str], IO[str]]) -> Host:
    os.chdir(setup["folder"])
    # They are set only now, so that a pasted LD_PRELOAD or PYTHONPATH runs nothing.
    os.environ.clear()
    os.environ.update(setup["variables"])
    confine(setup["writable"], lambda what: print(f"kvbudget: the engine may not {what}"))
    try:
        release = importlib.metadata.version(runner.distribution)
    except importlib.metadata.PackageNotFoundError:
        raise InputError(
            f"{runner.distribution} is not installed for {sys.executable}; give its Python with "
            f"--python, or have it installed with --engine {setup['suggestion']}"
        ) from None
    if not f"{release}.".replace("+", ".").replace("rc", ".rc").startswith(setup["release"]):
        raise InputError(f"{sys.executable} has {runner.distribution} {release}; drop --engine")
    gc.disable()
    card = card_from(setup["card"])
    simulate = importlib.metadata.entry_points(group="kvbudget.simulations")["fake"].load()
    host = Host(
        engine=f"{setup['plugin']}-{release}",
        card=card,
        measured=setup["measured"],
        simulation=simulate(card),
        folder=Path(setup["folder"]),
        pipes=pipes,
    )
    runner.load(host, for_many=setup["for_many"])
    for path in setup["rules"]:
        try:
            runpy.run_path(path)
        except Exception as error:
            raise InputError(f"{path} failed with {type(error).__name__}: {error}") from None
    gc.freeze()  # Engines collect garbage often, and what is imported stays.
    gc.enable()
    return host
