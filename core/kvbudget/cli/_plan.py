"""`kvbudget plan`."""

import argparse
import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

import attrs

from kvbudget import InputError, Profile
from kvbudget.cli._output import print_json, warn
from kvbudget.cli._plan_view import comparison_lines, plan_lines
from kvbudget.cli._serve_command import NewParser, own_flags, warn_of_ignored
from kvbudget.planning import choose_engine, plan

# A comma also separates a fake's options, as in fake:24GiB,context=512MiB.
_NEXT_DEVICE = re.compile(r",(?![^,]*=)(?!\d{3}\b)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "kvbudget plan MODEL --device DEVICE [options] [the engine's flags]"
    parser.epilog = "Exit status: 0 if it fits (on any of the devices), 1 if not, 2 if refused."
    parser.description = f"{parser.description}. MODEL is a folder, a config.json or a Hub id."
    parser.add_argument("--model", help=argparse.SUPPRESS)
    parser.add_argument(
        "--device",
        action="append",
        help="a card (h100-80gb), a size (24GiB) or a real device (cuda:0); "
        "several, with commas, are compared",
    )
    parser.add_argument(
        "--engine", help="an engine's name, with or without a release; the default suits the card"
    )
    parser.add_argument(
        "--compile-cache",
        choices=["cold", "warm"],
        default="cold",
        help="cold, the default, plans the first start",
    )
    parser.add_argument(
        "--offline", action="store_true", help="use the defaults of the engine's Python class"
    )
    parser.add_argument("--profile", metavar="FILE", help="a saved profile to use for estimates")


def main(new_parser: NewParser, words: Sequence[str]) -> int:
    args = own_flags(new_parser, words)
    devices = [name for listed in args.device or () for name in _NEXT_DEVICE.split(listed)]
    saved = Profile.load(args.profile) if args.profile is not None else None
    plans = []
    with redirect_stdout(sys.stderr):  # Vendor libraries print as they load.
        for device in devices or [None]:
            engine = choose_engine(args.engine, device)
            command = engine.flags.parse(new_parser(), words)
            model = _model([*command.words, *filter(None, [args.model])])
            plans.append(
                plan(
                    model,
                    device,
                    engine=engine,
                    offline=args.offline,
                    compile_cache=args.compile_cache,
                    profile=saved,
                    **command.settings,
                )
            )
    warn_of_ignored(command)
    if args.json:
        results = [attrs.asdict(each) for each in plans]
        print_json(results[0] if len(plans) == 1 else {"plans": results})
    elif len(plans) == 1:
        print(*plan_lines(model, plans[0], engine.title), sep="\n")
    else:
        print(*comparison_lines(model, plans), sep="\n")
    for each in plans:
        for warning in each.warnings:
            warn(warning if len(plans) == 1 else f"{each.device}: {warning}")
    return 0 if any(each.fits for each in plans) else 1


def _model(words: list[str]) -> str:
    if not words:
        raise InputError("name a model: a folder, a config.json or a Hub id")
    if len(words) > 1:
        raise InputError(
            f"{len(words)} words belong to no flag; give one model, join devices with commas, and "
            "write sizes without a space"
        )
    return words[0]
