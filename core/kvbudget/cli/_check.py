"""`kvbudget check`."""

import argparse
import sys
from collections import Counter
from contextlib import redirect_stdout

import attrs

from kvbudget.cli._output import console, print_json, printable
from kvbudget.conformance import ConformanceSuite, RuleResult, check_device

_STYLES = {"passed": "green", "failed": "bold red", "skipped": "yellow"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("device", metavar="DEVICE", help="such as cuda:0, ascend:1 or fake:24GiB")
    parser.add_argument(
        "--sequences",
        type=int,
        default=ConformanceSuite.sequences,
        metavar="N",
        help="how many generated sequences of calls to play (default: %(default)s)",
    )
    parser.epilog = "The rules briefly hold up to 512 MiB. The exit status is 1 if any fails."


def run(args: argparse.Namespace) -> int:
    with redirect_stdout(sys.stderr):  # Vendor libraries print as they load.
        results = check_device(args.device, sequences=args.sequences)
    conforms = all(result.outcome != "failed" for result in results)
    if args.json:
        rules = [attrs.asdict(result) for result in results]
        print_json({"device": args.device, "conforms": conforms, "rules": rules})
    else:
        _show(args.device, results, conforms=conforms)
    return 0 if conforms else 1


def _show(device: str, results: list[RuleResult], *, conforms: bool) -> None:
    from rich.text import Text

    out = console()
    for result in results:
        label = (f"{result.outcome:<8}", _STYLES[result.outcome])
        reason = ("" if result.reason is None else f" ({printable(result.reason)})", "dim")
        out.print(Text.assemble(label, result.rule.replace("_", " "), reason), soft_wrap=True)
    *rules, sequences = results
    counts = Counter[str](result.outcome for result in rules)
    tally = ", ".join(f"{counts[outcome]} {outcome}" for outcome in _STYLES)
    tally += f"; generated sequences {sequences.outcome}"
    verdict = "conforms" if conforms else "does not conform"
    out.print(f"{printable(device)} {verdict}: {tally}", style="bold", soft_wrap=True)
