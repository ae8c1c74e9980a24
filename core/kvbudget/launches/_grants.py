"""The cards that a server is granted, which may be too few or also another server's."""

import re
from collections.abc import Iterator, Sequence

import attrs

from kvbudget._units import format_size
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
    return _refused(verdict, " ".join(filter(None, [problem, verdict.problem])))


def side_by_side(results: Sequence[tuple[Launch, Verdict]]) -> Iterator[Verdict]:
    """Give each verdict again, refused if the servers before it leave too little of its cards."""
    taken: dict[tuple[str, str], tuple[int, str]] = {}
    for launch, verdict in results:
        if not (verdict.fits and verdict.memory):
            yield verdict
            continue
        total = verdict.memory.total.bytes
        needed = total - verdict.memory.headroom.bytes
        cards = [(verdict.device, each) for each in launch.card_ids[: verdict.cards]]
        used, holder = max((taken.get(each, (0, "")) for each in cards), default=(0, ""))
        if used and holder != launch.name and used + needed > total:
            yield _refused(
                verdict,
                f"It takes {format_size(needed)} of a card of which {holder} leaves "
                f"{format_size(total - used)}. Give each its own card, or a smaller share.",
            )
        else:
            taken |= {each: (taken.get(each, (0, ""))[0] + needed, launch.name) for each in cards}
            yield verdict


def _refused(verdict: Verdict, problem: str) -> Verdict:
    return attrs.evolve(verdict, fits=False, marginal=False, problem=problem, pin_args=())
