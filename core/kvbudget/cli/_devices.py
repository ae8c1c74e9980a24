"""`kvbudget devices`."""

import argparse
import sys
from contextlib import redirect_stdout

import attrs

from kvbudget import BackendStatus, format_size, list_backends
from kvbudget.cli._output import console, print_json, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A backend that cannot run is listed with the reason; the exit status is 0."


def run(args: argparse.Namespace) -> int:
    with redirect_stdout(sys.stderr):  # Vendor libraries print as they load.
        statuses = list_backends()
    if args.json:
        print_json({"backends": [_as_json(status) for status in statuses]})
    else:
        _show(statuses)
    return 0


def _as_json(status: BackendStatus) -> dict[str, object]:
    return {
        "name": status.name,
        "distribution": status.distribution,
        "available": status.reason is None,
        "reason": status.reason,
        "devices": [{"device": key, **attrs.asdict(info)} for key, info in status.devices.items()],
    }


def _show(statuses: list[BackendStatus]) -> None:
    from rich.text import Text

    out = console()
    for status in statuses:
        heading = Text(printable(status.name), style="bold")
        if status.reason is not None:
            reason = (f" cannot run: {printable(status.reason)}", "yellow")
            out.print(Text.assemble(heading, reason), soft_wrap=True)
            continue
        out.print(heading)
        width = max(map(len, status.devices))
        for key, info in status.devices.items():
            size = "unknown" if info.total_bytes is None else format_size(info.total_bytes)
            line = f"  {printable(key):<{width}}  {size:>10}  {printable(info.name)}"
            out.print(line, soft_wrap=True)
