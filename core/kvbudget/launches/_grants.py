"""The cards that a server is granted, which may be too few."""

import re

import attrs

from kvbudget.launches._launch import Launch
from kvbudget.planning._contract import Engine
from kvbudget.planning._records import Verdict


def as_count(text: str) -> int | None:
    return int(text) or None if re.fullmatch(r"\d{1,6}", text) else None


def count_cards(listed: str) -> int | None:
    """Count a list of indices or UUIDs. Anything else, such as ``all``, gives None."""
    names = listed.split(",")
    return len(names) if all(re.fullmatch(r"\d+|[A-Z]+-[\w-]+", each) for each in names) else None


def within_grant(verdict: Verdict, launch: Launch, engine: Engine) -> Verdict:
    """A server that spans nodes has only a part of its cards in each launch."""
    spanning = getattr(engine, "across_nodes", None)
    parts = [each for word in launch.words for each in word.replace("_", "-").split("=", 1)]
    if spanning is None or any(re.fullmatch(spanning, each) for each in parts):
        return verdict
    visible = (v for name, v in launch.variables.items() if name.endswith("_VISIBLE_DEVICES"))
    granted = min(filter(None, [launch.cards, *map(count_cards, visible)]), default=verdict.cards)
    if granted >= verdict.cards:
        return verdict
    problem = f"It takes {verdict.cards} cards, and is granted {granted}. Grant it more."
    problem = " ".join(filter(None, [problem, verdict.problem]))
    return attrs.evolve(verdict, fits=False, marginal=False, problem=problem, pin_args=())
