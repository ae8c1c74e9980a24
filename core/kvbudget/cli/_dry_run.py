"""`kvbudget dry-run`."""

import argparse
import shutil
import signal
import sys
import time
from collections.abc import Sequence

from kvbudget import InputError, format_size
from kvbudget.cli._output import print_json, printable
from kvbudget.cli._serve_command import NewParser
from kvbudget.cli._servers import ServeLine, add_server_arguments
from kvbudget.launches import DryRunServer, Server
from kvbudget.planning import Verdict
from kvbudget.planning.emulated import Environment, list_environments, remove_environment

_QUIET_SECONDS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "kvbudget dry-run MODEL --device DEVICE [options] [any of the engine's flags]"
    parser.epilog = (
        "Exit status: 0 if the engine starts (on any of the devices), 1 if it refuses or runs out "
        "of memory, 2 if there is no verdict."
    )
    add_server_arguments(parser)
    add = parser.add_argument
    add("--engine", help="a release or a series, whose environment is built once and kept")
    add("--python", metavar="PATH", help="use the engine that is installed for this Python")
    add("--engine-log", action="store_true", help="show the engine's own log")
    add("--run-model-code", action="store_true", help="run the Python in the model's repository")
    add("--rules", action="append", metavar="FILE", help="Python with rules for a fork's operators")
    add("--all-graphs", action="store_true", help="capture every size, which takes minutes")
    add("--save", metavar="FILE", help="write a profile for `plan --profile`")
    add("--snapshot", metavar="FILE", help="write the history for PyTorch's memory viewer")
    add("--list-engines", action="store_true", help="list the environments that are kept")
    add("--remove-engine", metavar="NAME", help="delete one of them")
    for name in "--profile", "--requests":
        add(name, help=argparse.SUPPRESS)


def main(new_parser: NewParser, words: Sequence[str]) -> int:
    if {"-h", "--help"} & set(words):
        new_parser().parse_args(["--help"])
    line = ServeLine(new_parser, words, DryRunServer)
    args = line.args
    if args.list_engines or args.remove_engine is not None:
        return _manage(args)
    if args.profile is not None or args.requests is not None:
        raise InputError("a dry run starts one server as it is; use `kvbudget plan` for this")
    if (args.save or args.snapshot) and len(list(line.servers())) > 1:
        raise InputError("--save and --snapshot are for one server on one device")

    def ask(server: Server) -> Verdict:
        assert isinstance(server, DryRunServer)
        progress = _Progress(in_place=sys.stderr.isatty() and not args.engine_log)
        try:
            return server.dry_run(
                python=args.python,
                offline=args.offline,
                cold=args.compile_cache == "cold",
                run_model_code=args.run_model_code,
                all_graphs=args.all_graphs,
                rules=args.rules or (),
                save=args.save,
                snapshot=args.snapshot,
                progress=progress.show,
                log=_show_log if args.engine_log else None,
            )
        finally:
            progress.clear()

    # A job that is cancelled cleans up as it does after Ctrl-C.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return line.answer(ask)
    finally:
        signal.signal(signal.SIGTERM, previous)


def _show_log(line: str) -> None:
    shown = line.rpartition("\r")[2]  # A progress bar draws itself again after each return.
    print(" " * (len(shown) - len(shown.lstrip())) + printable(shown), file=sys.stderr)


class _Progress:
    """On a terminal, each step replaces the last, apart from the notice of a build."""

    def __init__(self, *, in_place: bool) -> None:
        self._in_place = in_place
        self._began = self._shown = time.monotonic()

    def show(self, step: str) -> None:
        now = time.monotonic()
        text = f"kvbudget: {now - self._began:3.0f} s  {printable(step)}"
        self.clear()
        if self._in_place and not step.startswith("build"):
            print(
                text[: shutil.get_terminal_size().columns - 1], end="", file=sys.stderr, flush=True
            )
        elif not step.startswith("download") or now - self._shown > _QUIET_SECONDS:
            print(text, file=sys.stderr, flush=True)
            self._shown = now

    def clear(self) -> None:
        if self._in_place:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def _manage(args: argparse.Namespace) -> int:
    removing = args.remove_engine is not None
    environments = [remove_environment(args.remove_engine)] if removing else list_environments()
    if args.json:
        print_json({"removed" if removing else "engines": list(map(_as_json, environments))})
    elif not environments:
        print("No environment is kept. --engine builds one.")
    for each in () if args.json else environments:
        size = format_size(each.disk_bytes) if each.finished else "unfinished"
        print(
            f"Removed {each.name} ({size})."
            if removing
            else f"{each.name:<24}{size:>11}  {each.python}"
        )
    return 0


def _as_json(environment: Environment) -> dict[str, object]:
    fields = "name", "disk_bytes", "finished"
    return {name: getattr(environment, name) for name in fields} | {
        "python": str(environment.python)
    }
