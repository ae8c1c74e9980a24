"""Results go to stdout, progress and warnings to stderr."""

import json
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console


def print_json(result: object) -> None:
    print(json.dumps(result, indent=2))


def console(*, stderr: bool = False) -> "Console":
    """A console that reads no markup, so that users' text stays text. Style with ``rich.text``."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def printable(text: str) -> str:
    """Put text on one line, with terminal control characters spelled out."""
    line = " ".join(text.split())
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)


def warn(message: str) -> None:
    print(f"kvbudget: {printable(message)}", file=sys.stderr)
