"""`kvbudget fit`."""

import argparse
import re
import shutil
import sys
from contextlib import redirect_stdout
from decimal import Decimal

from kvbudget._errors import BackendUnavailableError, InputError
from kvbudget._registry.devices import DEVICE_VARIABLE, open_device
from kvbudget._units import parse_size
from kvbudget.cli._fit_report import as_json, show
from kvbudget.cli._output import print_json
from kvbudget.fitting._bisection import DEFAULT_STEP
from kvbudget.fitting._fit import fit
from kvbudget.fitting._runs import Command
from kvbudget.fitting._trials import Status
from kvbudget.fitting._variable import Variable
from kvbudget.protocols import Device

_EXIT_STATUS = {Status.FOUND: 0, Status.TOO_LITTLE: 1, Status.INTERRUPTED: 130}
_PLAIN_NUMBER = re.compile(r"\s*(\d{1,18}\.?\d{0,9}|\.\d{1,9})\s*")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND [ARGUMENT ...]"
    parser.add_argument("--device", help="such as cuda:0, ascend:1, fake:l4 or fake:24GiB")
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
    command = _command(args)
    with redirect_stdout(sys.stderr):  # Vendor libraries print as they load.
        device = _device(args)
        variable = _variable(args, device)
        findings = fit(command, device, variable, _progress)
    if args.json:
        print_json(as_json(findings, args.env))
    else:
        show(findings, args.env)
    return _EXIT_STATUS.get(findings.status, 2)


def _progress(text: str) -> None:
    print(text, end="", file=sys.stderr, flush=True)


def _command(args: argparse.Namespace) -> Command:
    arguments = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not arguments:
        raise InputError("no command to run; give one after --, such as `-- pytest test_model.py`")
    if shutil.which(arguments[0]) is None:
        example = "env NAME=VALUE python script.py" if "=" in arguments[0] else "python script.py"
        raise InputError(
            f"cannot find a program {arguments[0]!r} to run; after -- give a program and its "
            f"arguments as separate words, such as `-- {example}`"
        )
    if not args.timeout > 0:
        raise InputError(f"--timeout must be a number of seconds above zero, not {args.timeout:g}")
    if not all(message.strip() for message in args.oom_message):
        raise InputError("--oom-message is empty, and would match any failure; give its text")
    return Command(
        arguments=arguments,
        timeout_seconds=args.timeout,
        oom_messages=args.oom_message,
        variables={DEVICE_VARIABLE: args.device.strip()} if args.device else {},
    )


def _device(args: argparse.Namespace) -> Device | None:
    try:
        device: Device = open_device(args.device)
    except BackendUnavailableError:
        if args.device is None and args.env is not None and args.high is not None:
            return None  # A search between given bounds needs no device.
        raise
    return device


def _variable(args: argparse.Namespace, device: Device | None) -> Variable | None:
    given = (args.low, args.high, args.step)
    if args.env is None:
        if given != (None, None, None):
            raise InputError("--low, --high and --step belong to a search; add --env NAME")
        return None
    plain = [text is not None and _PLAIN_NUMBER.fullmatch(text) is not None for text in given]
    if all(plain):
        low, high, step = map(Decimal, given)
        return Variable(name=args.env, low=low, high=high, step=step)
    if any(bare and "." in text for bare, text in zip(plain, given, strict=True)):
        raise InputError("for units other than bytes, give all of --low, --high and --step")
    step_bytes = DEFAULT_STEP if args.step is None else parse_size(args.step)
    guessed = args.high is None and device is not None
    return Variable(
        name=args.env,
        low=step_bytes if args.low is None else parse_size(args.low),
        high=device.mem_get_info()[0] if device and guessed else parse_size(args.high),
        step=step_bytes,
        high_is_guess=guessed,
    )
