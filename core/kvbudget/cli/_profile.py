"""`kvbudget profile`."""

import argparse
import ctypes
import functools
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any

import attrs

from kvbudget import InputError, UnsupportedError, open_device
from kvbudget.cli._output import console, print_json, warn
from kvbudget.cli._profile_report import show_report
from kvbudget.cli._serve_command import NewParser, own_flags, usual_engine, warn_of_ignored
from kvbudget.planning import Engine, choose_engine
from kvbudget.planning.toolkit import flag
from kvbudget.profiling import names_a_function, profile_function, profile_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "kvbudget profile MODEL [--device DEVICE] [options] [the engine's flags]"
    parser.epilog = "Exit status: 0 if a full-length request fits, 1 if not, 2 if refused."
    parser.description = (
        f"{parser.description}. MODEL is a folder, a config.json or a Hub id; or your own "
        "workload, as MODULE:FUNCTION."
    )
    parser.add_argument(
        "--device", help="cuda:0, ascend:0 or a fake such as fake:h100-80gb; detected by default"
    )
    parser.add_argument("--save", metavar="FILE", help="write a profile for `plan --profile`")
    parser.add_argument(
        "--load-format",
        choices=["auto", "safetensors", "dummy"],
        default="auto",
        help="auto reads the checkpoint if there is one and the device is real",
    )


def main(new_parser: NewParser, words: Sequence[str]) -> int:
    args = own_flags(new_parser, words)
    say_once = functools.cache(warn)
    with _printing_to_stderr(), warnings.catch_warnings():
        warnings.showwarning = lambda text, *_: say_once(str(text).removeprefix("kvbudget: "))
        device = open_device(args.device)
        try:
            engine = choose_engine(None, device)
        except UnsupportedError:
            engine = usual_engine()
        command = engine.flags.parse(new_parser(), words)
        target = _target(command.words)
        warn_of_ignored(command)
        options: dict[str, Any] = {"engine": engine, "save": args.save}
        if names_a_function(target):
            utilization = _utilization_alone(engine, command.settings)
            report = profile_function(target, device, gpu_memory_utilization=utilization, **options)
        else:
            with _progress(say_once) as show:
                options |= {"load_format": args.load_format, "on_progress": show}
                report = profile_model(target, device, **dict(command.settings) | options)
    for warning in report.warnings:
        say_once(warning)
    if args.json:
        print_json(report.to_dict())
    else:
        show_report(target, report)
    return 0 if report.fits else 1


def _target(words: list[str]) -> str:
    if len(words) != 1:
        raise InputError("name one model (a folder, a config.json or a Hub id) or MODULE:FUNCTION")
    return words[0]


def _utilization_alone(engine: Engine, given: Mapping[str, Any]) -> Any:
    chosen, defaults = attrs.asdict(engine.flags.read(given)), attrs.asdict(engine.flags.read({}))
    utilization = chosen.pop("gpu_memory_utilization", None)
    for name, value in chosen.items():
        if value != defaults[name]:
            raise InputError(f"{flag(name)} has no effect on your own function; drop it")
    return utilization


@contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """Vendor libraries and users' functions print as they go, from C and child processes too."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        if os.name == "posix":
            ctypes.CDLL(None).fflush(None)
        os.dup2(stdout, 1)
        os.close(stdout)


@contextmanager
def _progress(say: Callable[[str], None]) -> Iterator[Callable[[str, int, int | None], None]]:
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeElapsedColumn

    columns = BarColumn(), DownloadColumn(binary_units=True), TimeElapsedColumn()
    errors = console(stderr=True)
    with Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as bar:
        task = bar.add_task("", total=None, visible=False)

        def show(step: str, loaded_bytes: int, total_bytes: int | None) -> None:
            say(step)
            bar.update(task, completed=loaded_bytes, total=total_bytes, visible=True)

        yield show
