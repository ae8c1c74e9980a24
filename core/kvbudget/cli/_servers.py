"""From a command line, or the file that it names, to a server for each launch, card and engine."""

import argparse
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout, suppress

import attrs

from kvbudget import InputError, UnsupportedError
from kvbudget.cards import list_cards
from kvbudget.cli._output import print_json, warn
from kvbudget.cli._plan_view import comparison_lines, plan_lines, subject_of
from kvbudget.cli._serve_command import NewParser, own_flags
from kvbudget.launches import Launch, Server, read_command, read_launches
from kvbudget.planning import Plan, Verdict, choose_engine

# A comma also separates a fake's options, as in fake:24GiB,context=512MiB.
_NEXT_DEVICE = re.compile(r",(?![^,/]*=)(?!\d{3}\b)")


def add_server_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        f"{parser.description}. MODEL is a folder, a config.json or a Hub id. A whole serve "
        "command or `docker run` line may be pasted."
    )
    parser.add_argument(
        "--device",
        action="append",
        help="a card (h100-80gb), a size (24GiB) or a real device; several, with commas, are "
        "compared",
    )
    parser.add_argument(
        "--from",
        dest="source",
        metavar="FILE",
        help="take the command from a script, a compose file, a Kubernetes manifest or a log",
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


class ServeLine:
    """With ``--from``, the command line's own model and flags change the file's."""

    def __init__(
        self, new_parser: NewParser, words: Sequence[str], kind: type[Server] = Server
    ) -> None:
        typed = read_command(words)
        self.args = args = own_flags(new_parser, typed.words)
        self.launches = [typed] if args.source is None else read_launches(args.source)
        self._changes = None if args.source is None else typed
        self._new_parser, self._kind = new_parser, kind

    def servers(self, *, every_card: bool = False) -> Iterator[Server]:
        """``every_card`` takes all that the engine serves where no device is named."""
        for launch in self.launches:
            engines = self.args.engine.split(",") if self.args.engine else [None]
            listed = self.args.device or list(filter(None, [launch.device]))
            devices = [name for each in listed for name in _NEXT_DEVICE.split(each)]
            if every_card and not devices:
                devices = _cards_served(list(filter(None, engines)) or launch.engines)
            for device in devices or [None]:
                for engine in engines:
                    yield self._kind(
                        launch,
                        device,
                        engine,
                        changes=self._changes,
                        new_parser=self._new_parser,
                        beside=list(filter(None, engines)),
                    )

    def answer(self, ask: Callable[[Server], Verdict]) -> int:
        """Print each server's result, and give the exit status.

        A launch fits if it does on any of the devices that the user lists, or on all that a
        scheduler may choose from. A file fits if all of its launches do.
        """
        several = len(self.launches) > 1
        flat: list[tuple[Server, Verdict]] = []
        refusals: list[tuple[Server, InputError | UnsupportedError]] = []
        with redirect_stdout(sys.stderr):  # Vendor libraries print as they load.
            for server in self.servers():
                for earlier in flat:
                    server.start_after(*earlier)
                try:
                    flat.append((server, ask(server)))
                except (InputError, UnsupportedError) as error:
                    if flat and server.device and not several:
                        choose_engine(None, server.device)  # A mistyped card stops the command.
                    refusals.append((server, error))
        if refusals and not (flat or several):
            raise refusals[0][1]
        for server, refusal in refusals:
            names = [server.launch.name] if several else [server.device, server.engine_name]
            warn(f"{', '.join(filter(None, names))}: {refusal}")
        results: dict[Launch, list[tuple[Server, Verdict]]] = {}
        for server, verdict in flat:
            results.setdefault(server.launch, []).append((server, verdict))
        warn_of_ignored_flags([server for server, _ in flat])
        if self.args.json and (several or refusals or len(flat) > 1):
            print_json({"plans": [_as_json(*each, named=several) for each in flat]})
        elif self.args.json:
            print_json(_as_json(*flat[0], named=False))
        elif flat:
            print("\n\n".join(_text(group, named=several) for group in results.values()))
        for server, verdict in flat:
            subject = [server.launch.name] * several
            subject += [subject_of(verdict, [each for _, each in flat])] * (
                len(flat) > len(results)
            )
            for warning in verdict.warnings:
                warn(": ".join([*subject, warning]))
        enough = any if self.args.device or "," in (self.args.engine or "") else all
        fits = all(enough(verdict.fits for _, verdict in group) for group in results.values())
        return 2 if refusals else 0 if fits else 1


def _as_json(server: Server, verdict: Verdict, *, named: bool) -> dict[str, object]:
    return {**({"server": server.launch.name} if named else {}), **attrs.asdict(verdict)}


def _text(group: list[tuple[Server, Verdict]], *, named: bool) -> str:
    (server, _), plans = group[0], [each for _, each in group if isinstance(each, Plan)]
    model = "The model"
    with suppress(InputError, UnsupportedError):  # A log may name none that can be read.
        model = server.model
    subject = f"{server.launch.name}: {model}" if named else model
    parts = [comparison_lines(subject, plans)] if len(plans) > 1 else []
    parts += [
        plan_lines(subject, verdict, server.engine)
        for server, verdict in group
        if len(plans) < 2 or not isinstance(verdict, Plan)
    ]
    return "\n\n".join(map("\n".join, parts))


def _cards_served(engines: Sequence[str]) -> list[str]:
    platforms = {platform for name in engines for platform in choose_engine(name).platforms}
    return [card.key for card in list_cards() if card.platform in platforms or not engines]


def warn_of_ignored_flags(servers: Sequence[Server]) -> None:
    if ignored := dict.fromkeys(name for server in servers for name in server.ignored):
        warn(f"ignored, as they do not affect memory: {' '.join(ignored)}")
