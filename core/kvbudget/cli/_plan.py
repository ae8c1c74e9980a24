"""`kvbudget plan`."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

import attrs

from kvbudget import InputError, Profile, UnsupportedError
from kvbudget.cli._layout_view import layout_lines
from kvbudget.cli._output import print_json
from kvbudget.cli._serve_command import NewParser
from kvbudget.cli._servers import ServeLine, add_server_arguments, warn_of_ignored_flags
from kvbudget.launches import Server
from kvbudget.planning import Layout, find_layouts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "kvbudget plan MODEL --device DEVICE [options] [the engine's flags]"
    parser.epilog = "Exit status: 0 if it fits (on any of the devices), 1 if not, 2 if refused."
    add_server_arguments(parser)
    parser.add_argument(
        "--engine", help="an engine's name, with or without a release; the default suits the card"
    )
    parser.add_argument("--profile", metavar="FILE", help="a saved profile to use for estimates")
    parser.add_argument(
        "--requests",
        type=int,
        metavar="N",
        help="find the fewest cards that hold N full-length requests; by default, of every kind",
    )


def main(new_parser: NewParser, words: Sequence[str]) -> int:
    line = ServeLine(new_parser, words)
    args = line.args
    if args.requests is not None:
        return _search(line)
    saved = Profile.load(args.profile) if args.profile is not None else None
    options = {"offline": args.offline, "cold": args.compile_cache == "cold", "profile": saved}
    return line.answer(lambda server: server.plan(**options))


def _search(line: ServeLine) -> int:
    args = line.args
    if args.profile is not None:
        raise InputError("a profile is of one layout, and --requests tries many; drop one of them")
    if len(line.launches) > 1:
        raise InputError(f"--requests takes one server, and the file has {len(line.launches)}")
    by_engine: dict[str, list[Server]] = {}
    layouts: list[Layout] = []
    refusals, model = [], ""
    with redirect_stdout(sys.stderr):  # Vendor libraries print as they load.
        for server in line.servers(every_card=True):
            by_engine.setdefault(server.engine.name, []).append(server)
        for servers in by_engine.values():
            try:
                layouts += _layouts(servers, args)
                model = servers[0].model
            except (InputError, UnsupportedError):  # Each card may have a reason of its own.
                for server in servers:
                    try:
                        layouts += _layouts([server], args)
                    except (InputError, UnsupportedError) as error:
                        problem = server.launch.without_secrets(str(error))
                        refusals.append(problem)
                        device, engine = str(server.device), server.engine.name
                        layouts.append(Layout(device=device, engine=engine, problem=problem))
    if len(refusals) == len(layouts):
        raise InputError(refusals[0])
    warn_of_ignored_flags([first for first, *_ in by_engine.values()])
    if args.json:
        print_json({"layouts": [attrs.asdict(each) for each in layouts]})
    else:
        print(*layout_lines(model, args.requests, layouts), sep="\n")
    return 0 if any(each.cards for each in layouts) else 2 if refusals else 1


def _layouts(servers: Sequence[Server], args: argparse.Namespace) -> list[Layout]:
    """The servers differ only in their cards."""
    first = servers[0]
    return find_layouts(
        first.model,
        [each.device for each in servers],
        args.requests,
        engine=first.engine,
        offline=args.offline,
        cold=args.compile_cache == "cold",
        environment=first.environment,
        calibrate=first.calibrate,
        **first.settings,
    )
