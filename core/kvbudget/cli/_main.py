"""Dispatch to a subcommand, and turn errors into one line and an exit status."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from kvbudget import __version__
from kvbudget._errors import InputError, InsufficientMemoryError, KVBudgetError
from kvbudget.cli._output import printable

_COMMANDS = {
    "plan": "work out a model's KV cache on a card, without the card",
    "profile": "measure a model's KV budget on a device",
    "fit": "find the least device memory that a command needs",
    "devices": "list the backends, with their devices or the reason they cannot run",
    "check": "test a device against the backend contract",
}
_INTERRUPTED = 130
_BROKEN_PIPE = 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")


def _run(arguments: Sequence[str]) -> int:
    parser = _Parser(
        prog="kvbudget",
        description="How much memory is left for an LLM's KV cache, and what fits in it?",
        epilog="Exit status: 0 for yes, 1 for a sound no, 2 for bad or unsupported input.",
    )
    parser.add_argument("--version", action="version", version=f"kvbudget {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False)
    parser.parse_args(arguments[:1])

    # Only the chosen subcommand is imported, which keeps start-up short.
    name, *rest = arguments
    command = importlib.import_module(f"kvbudget.cli._{name}")
    parser = _Parser(prog=f"kvbudget {name}", description=_COMMANDS[name], allow_abbrev=False)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    command.add_arguments(parser)
    args = getattr(command, "parse", _Parser.parse_args)(parser, rest)
    return int(command.run(args))


def main(argv: Sequence[str] | None = None) -> int:
    try:
        status = _run(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
    except KVBudgetError as error:
        print(f"kvbudget: {printable(str(error))}", file=sys.stderr)
        return 1 if isinstance(error, InsufficientMemoryError) else 2
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    return status
