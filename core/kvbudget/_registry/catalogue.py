"""Every backend's cards, found by the names that people, drivers and Kubernetes give them."""

import functools
import math
import re
from typing import NamedTuple

from kvbudget._cards import Card
from kvbudget._errors import InputError, KVBudgetError
from kvbudget._registry import plugins
from kvbudget._units import GiB

_LONGEST_NAME = 200
# The runtime reports this much or more of the size under which a card is sold.
_LEAST_USABLE_SHARE = 0.89


class _Catalogue(NamedTuple):
    cards: list[Card]
    owners: dict[str, list[str]]
    failures: list[str]


@functools.cache
def _catalogue() -> _Catalogue:
    found = _Catalogue([], {}, [])
    for name in plugins.BACKENDS.names():
        try:
            backend = plugins.load_backend(name)
            with plugins.plugin_call():
                cards = list(getattr(backend, "cards", tuple)())
                if not all(isinstance(card, Card) for card in cards):
                    raise TypeError("cards() must give Card records")
        except KVBudgetError as error:
            found.failures.append(f"the backend {name} gave no cards, as {error}")
            continue
        found.cards.extend(cards)
        for card in cards:
            found.owners.setdefault(card.key, []).append(name)
    return found


def list_cards() -> list[Card]:
    """Give the cards of every backend that loads. No vendor's runtime is imported."""
    return list(_catalogue().cards)


def find_card(name: str) -> Card:
    """Find a card by its key or another of its names, in any case and with any separators.

    Raises ``InputError`` if no card has that name, or several do.
    """
    catalogue = _catalogue()
    match cards_named(name):
        case (card,):
            return card
        case ():
            keys = ", ".join(card.key for card in catalogue.cards)
            failures = "".join(f"; {failure}" for failure in catalogue.failures)
            raise InputError(
                f"unknown card {name!r:.80}; give a size such as 24GiB, or one of {keys}{failures}"
            )
        case several if len(owners := catalogue.owners[several[0].key]) > 1:
            raise InputError(
                f"the backends {' and '.join(owners)} both have a card {several[0].key}; "
                "uninstall one"
            )
        case several:
            raise InputError(
                f"{name!r} could be {' or '.join(card.key for card in several)}; name one"
            )


@functools.lru_cache
def cards_named(name: str) -> tuple[Card, ...]:
    """Give every card that the name could mean."""
    cards = _catalogue().cards
    if keyed := tuple(card for card in cards if card.key == name):
        return keyed
    # A Kubernetes label may come with its key, as in nvidia.com/gpu.product=NVIDIA-L4.
    wanted = _squeezed(re.sub(r"^\s*[\w.-]+/[\w.-]+\s*[=:]", "", name[:_LONGEST_NAME]))
    exact = tuple(card for card in cards if wanted in map(_squeezed, _names(card)))
    # One vendor's alias must not hide another's card.
    others = [card for card in cards if all(card.platform != each.platform for each in exact)]
    return (*exact, *(card for card in others if _describes(wanted, card)))


def _names(card: Card) -> list[str]:
    return [card.key, card.name, *filter(None, [card.driver_name]), *card.aliases]


def _squeezed(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.lower())


def _describes(wanted: str, card: Card) -> bool:
    """Whether the text has the words of the key in order, among optional ones and a size."""
    optional = [_squeezed(word) for word in card.optional_words]
    needed = [word for word in card.key.split("-") if word not in optional]
    needed = [word for word in needed if not re.fullmatch(r"\d+gb", word)]
    if not all(word in wanted for word in needed):
        return False
    gib = card.total_bytes / GiB
    sizes = range(math.ceil(gib), math.floor(gib / _LEAST_USABLE_SHARE) + 1)
    filler = f"(?:{'|'.join([*optional, *(f'{size}g(?:i?b)?' for size in sizes)])})*"
    return re.fullmatch(filler.join(["", *map(re.escape, needed), ""]), wanted) is not None
