"""Dispatch to a subcommand, and turn errors into one line and an exit status."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn, TextIO

from kvbudget import InputError, KVBudgetError, __version__
from kvbudget.cli._output import warn

_COMMANDS = {
    "plan": "work out a model's KV cache on a card, without the card",
    "dry-run": "start the engine itself on fake cards, and report its KV cache",
    "profile": "measure a model's KV budget on a device",
    "fit": "find the least device memory that a command needs",
    "run": "run a command on fake cards, and show the peak of each",
    "devices": "list the backends, with their devices or the reason they cannot run",
    "check": "test a device against the backend contract",
}
_TRACEBACK_VARIABLE = "KVBUDGET_TRACEBACK"
_INTERRUPTED = 130
_BROKEN_PIPE = 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")


def _run(arguments: Sequence[str]) -> int:
    parser = _Parser(
        prog="kvbudget",
        description="How much memory is left for an LLM's KV cache, and what fits in it?",
        epilog="Exit status: 0 for yes, 1 for a definite no, 2 for everything else.",
    )
    parser.add_argument("--version", action="version", version=f"kvbudget {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False)
    parser.parse_args(arguments[:1])

    # Only the chosen subcommand is imported, which keeps start-up short.
    name, *rest = arguments
    command = importlib.import_module(f"kvbudget.cli._{name.replace('-', '_')}")

    def new_parser() -> argparse.ArgumentParser:
        parser = _Parser(prog=f"kvbudget {name}", description=_COMMANDS[name], allow_abbrev=False)
        parser.add_argument("--json", action="store_true", help="print the result as JSON")
        command.add_arguments(parser)
        return parser

    if hasattr(command, "main"):  # It takes an engine's flags too, and so parses for itself.
        return int(command.main(new_parser, rest))
    return int(command.run(new_parser().parse_args(rest)))


def main(argv: Sequence[str] | None = None) -> int:
    """Only a command's own answer gives status 1. Whatever goes wrong gives 2."""
    try:
        if sys.stdout is None:
            raise InputError("standard output is closed; redirect it to a file instead")
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        status = _run(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        _drop_unwritten(sys.stdout)
        return _BROKEN_PIPE
    except KVBudgetError as error:
        return _refuse(str(error))
    except OSError as error:
        return _refuse(f"cannot use {error.filename or 'the output'}: {error.strerror or error}")
    except Exception as error:
        if os.environ.get(_TRACEBACK_VARIABLE):
            sys.excepthook(type(error), error, error.__traceback__)
        return _refuse(
            f"failed with {type(error).__name__}: {error!s:.300}; this is a fault, and "
            f"{_TRACEBACK_VARIABLE}=1 shows where"
        )
    return status


def _refuse(message: str) -> int:
    with suppress(OSError):
        warn(message)
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            _drop_unwritten(stream)
    return 2


def _drop_unwritten(stream: TextIO) -> None:
    """Python would try to write it again as it exits, and change the exit status."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
