"""`kvbudget run`."""

import argparse
import sys

import attrs

from kvbudget import fitting, format_size
from kvbudget.cli._output import print_json, warn

_STDERR = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --device fake:CARD [options] -- COMMAND [ARGUMENT ...]"
    parser.add_argument("--device", help="such as fake:h100-80gb, fake:24GiB or fake:l4,count=8")
    parser.add_argument(
        "--snapshot", metavar="FILE", help="write the run's history for PyTorch's memory viewer"
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    sys.stdout.flush()
    result = fitting.run(
        command, args.device, snapshot=args.snapshot, stdout=_STDERR if args.json else None
    )
    for note in result.notes:
        warn(note)
    if args.json:
        print_json(attrs.asdict(result))
        return result.exit_status
    total = format_size(result.total_bytes)
    for index, peak in enumerate(result.card_peak_bytes):  # The command's output stays its own.
        warn(f"card {index}: peak {format_size(peak)} of {total}")
    return result.exit_status
