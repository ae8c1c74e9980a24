"""`kvbudget fit`."""

import argparse
import sys
from contextlib import redirect_stdout

from kvbudget.cli._fit_report import show
from kvbudget.cli._output import print_json
from kvbudget.fitting import fit

_EXIT_STATUS = {"found": 0, "too_little": 1, "interrupted": 130}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND [ARGUMENT ...]"
    parser.add_argument("--device", help="such as cuda:0, ascend:1, fake:24GiB or fake:l4,count=2")
    parser.add_argument(
        "--timeout",
        type=float,
        default=600,
        metavar="SECONDS",
        help="the longest that one run may take (default: %(default)s)",
    )
    parser.add_argument(
        "--oom-message",
        action="append",
        default=[],
        metavar="TEXT",
        help="plain text that, in a failed run's output, means too little memory; may be repeated",
    )
    parser.add_argument(
        "--per-test", action="store_true", help="list each pytest test, with its own marker"
    )
    search = parser.add_argument_group(
        "searching a variable",
        "Bounds and step are sizes, and the command gets bytes. For other units, such as tokens "
        "or a fraction, give all three as plain numbers.",
    )
    search.add_argument(
        "--env", type=str.strip, metavar="NAME", help="find the least value of this variable"
    )
    search.add_argument("--low", help="a value that fails (default: one step)")
    search.add_argument("--high", help="a value that passes (default: half of free memory, or all)")
    search.add_argument("--step", help="how close the answer must be (default: 16MiB)")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    with redirect_stdout(sys.stderr):  # Vendor libraries print as they load.
        result = fit(
            args.command[1:] if args.command[:1] == ["--"] else args.command,
            args.device,
            env=args.env,
            low=args.low,
            high=args.high,
            step=args.step,
            timeout=args.timeout,
            oom_messages=args.oom_message,
            progress=lambda text: print(text, end="", file=sys.stderr, flush=True),
        )
    if args.json:
        print_json(result.to_dict())
    else:
        show(result, per_test=args.per_test)
    return _EXIT_STATUS.get(result.status, 2)
