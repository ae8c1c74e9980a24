"""Reading a command line on which an engine's flags stand beside ours."""

import argparse
import re
from collections.abc import Callable, Sequence

from kvbudget.cards import list_cards
from kvbudget.cli._output import warn
from kvbudget.planning import Engine, choose_engine
from kvbudget.planning.toolkit import ServeCommand, pasted_words

NewParser = Callable[[], argparse.ArgumentParser]


def own_flags(new_parser: NewParser, words: Sequence[str]) -> argparse.Namespace:
    """Read the flags that choose the engine, which then reads the rest."""
    words = [word for word in pasted_words(words) if word != "--"]
    for index in reversed(range(1, len(words))):
        if re.match(r"-[\d.]", words[index]):  # argparse would take a negative size for a flag.
            words[index - 1 : index + 1] = ["=".join(words[index - 1 : index + 1])]
    if {"-h", "--help"} & set(words):
        own, _ = new_parser().parse_known_args([w for w in words if w not in ("-h", "--help")])
        usual_engine((getattr(own, "engine", None) or "").partition(",")[0]).flags.parse(
            new_parser(), ["--help"]
        )
    return new_parser().parse_known_args(words)[0]


def usual_engine(name: str | None = None) -> Engine:
    """Where no card chooses an engine, take the flags of the one that most cards do."""
    import statistics

    return choose_engine(name or statistics.mode(filter(None, (c.engine for c in list_cards()))))


def warn_of_ignored(command: ServeCommand) -> None:
    if command.ignored:
        warn(f"ignored, as they do not affect memory: {' '.join(command.ignored)}")
