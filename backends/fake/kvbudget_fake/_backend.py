"""The fake's entry point, which turns a selector into a fresh card."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from kvbudget import DeviceInfo, GiB, InputError, MiB, open_device, parse_size
from kvbudget.cards import find_card, list_cards
from kvbudget_fake._fake import FakeDevice
from kvbudget_fake._startup import join_late

_INDEXES = tuple("01234567")
_INDEXED_CARD_BYTES = 80 * GiB
# Some cards go by a number, such as 4090 or 910B, and no card is that few bytes.
_SIZE = re.compile(r"(?!\d{4}$|\d{3}[a-z])[-+.\d].*|[\d.]+ ?[kmgt]i?b?", re.IGNORECASE)


def _switch(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise InputError(f"write true or false, not {text!r}")
    return text.lower() == "true"


def _count(text: str) -> object:
    return int(text) if re.fullmatch(r"-?[0-9]{1,18}", text) else text


_OPTIONS: dict[str, tuple[str, Callable[[str], object]]] = {
    "allocator": ("allocator", str.lower),
    "count": ("count", _count),
    "values": ("values", str.lower),
    "context": ("context_bytes", parse_size),
    "expandable_segments": ("expandable_segments", _switch),
    "max_split_size": ("max_split_size_bytes", parse_size),
    "tie_break": ("tie_break", str.lower),
    "process_accounting": ("process_accounting", _switch),
}


class FakeBackend:
    detectable = False

    def devices(self) -> Mapping[str, DeviceInfo]:
        join_late(searching=True)
        return {"0": self.open("0").describe()} | {card.key: card.info for card in list_cards()}

    def open(self, selector: str) -> FakeDevice:
        """Open ``CARD[,OPTION=VALUE...]``, where the card is an index, a name or a size."""
        if join_late():  # The name may now be that of the run's own card.
            joined: FakeDevice = open_device(f"fake:{selector}")
            return joined
        card, *options = re.split(r",(?=\s*[^\d\s])", selector)
        return FakeDevice(**_card(card.strip() or "0") | dict(map(_option, options)))


def _card(text: str) -> dict[str, Any]:
    if text in _INDEXES:
        return {"total_bytes": _INDEXED_CARD_BYTES, "info": DeviceInfo(name=f"card {text}")}
    if not _SIZE.fullmatch(text):
        card = find_card(text)
        return {
            "total_bytes": card.total_bytes,
            "context_bytes": card.context_bytes or 0,
            "allocator": card.allocator or "cuda",
            "card": card,
        }
    total = parse_size(text)
    if total < MiB:
        raise InputError(f"a card of {text!r} is under 1 MiB; add a unit, as in 24GiB")
    return {"total_bytes": total}


def _option(text: str) -> tuple[str, Any]:
    name, _, value = (part.strip() for part in text.partition("="))
    if name not in _OPTIONS or not value:
        raise InputError(f"{text!r} is not NAME=VALUE with one of: {', '.join(_OPTIONS)}")
    argument, parse = _OPTIONS[name]
    return argument, parse(value)


backend = FakeBackend()


def open_card(card: object) -> FakeDevice:
    """Open a fresh card, named as on the command line, with or without ``fake:``."""
    name = str(card).strip()
    return backend.open(name[len("fake:") :] if name.lower().startswith("fake:") else name)
