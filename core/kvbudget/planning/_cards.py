"""The card to plan for: one of the catalogue, a bare size, or a real device as it is now."""

import re
import shlex
from typing import Any

import attrs

from kvbudget._capabilities import supports
from kvbudget._cards import Card
from kvbudget._errors import BackendUnavailableError, InputError
from kvbudget._records import DeviceInfo
from kvbudget._registry.catalogue import cards_named, find_card, list_cards
from kvbudget._registry.devices import names_a_backend, open_device
from kvbudget._registry.plugins import BACKENDS
from kvbudget.protocols import Capability, Device


def read_card(device: str | Device | None, platform: str | None = None) -> tuple[Card, bool]:
    """Give the card, and whether it was measured. ``platform`` is for one that names none."""
    if device is None:
        try:
            return _of_device(open_device(), platform)
        except BackendUnavailableError:
            raise InputError(
                "no accelerator was found; name a card or a size, as in --device h100-80gb"
            ) from None
    if not isinstance(device, str):
        return _of_device(device, platform)
    name = device.strip()
    if cards_named(name):
        return find_card(name), False
    if ":" in name or names_a_backend(name):
        return _of_device(open_device(name), platform)
    if re.fullmatch(r"\d{1,2}", name):
        raise InputError(
            f"device {name!r} is ambiguous; write BACKEND:{name}, with one of "
            f"{', '.join(BACKENDS.names())}, or a size: {name}GiB"
        )
    if several := re.fullmatch(r"(\d+) ?[x*\N{MULTIPLICATION SIGN}] ?(.+)", name):
        raise InputError(
            f"name one card: --device {shlex.quote(several[2])} --tensor-parallel-size {several[1]}"
        )
    fake = open_device(f"fake:{name or '?'}")
    free, total = fake.mem_get_info()
    info = fake.describe()
    if platform and "," not in name:
        info = attrs.evolve(info, platform=platform)
    return _like_a_known_card(info, total, total - free or None), False


def _of_device(device: Any, platform: str | None) -> tuple[Card, bool]:
    if not hasattr(device, "mem_get_info"):
        raise InputError(f"{device!r:.60} is not a device; name a card, such as 'h100-80gb'")
    free, total = device.mem_get_info()
    described = supports(device, Capability.DESCRIPTION)
    info = device.describe() if described else DeviceInfo(name=type(device).__name__)
    info = attrs.evolve(info, platform=info.platform or platform)
    return _like_a_known_card(info, total, total - free), not supports(device, Capability.SIMULATED)


def _like_a_known_card(info: DeviceInfo, total_bytes: int, used_bytes: int | None) -> Card:
    """Take overheads and kernel facts from the catalogue's card, or the nearest of its platform."""
    own: dict[str, Any] = {
        "name": info.name,
        "total_bytes": total_bytes,
        "context_bytes": used_bytes,
        "unified_memory": info.unified_memory,
    }
    named = [card for card in cards_named(info.name) if card.platform == info.platform]
    if len(named) == 1:
        return attrs.evolve(named[0], **own)
    own |= {"key": info.name, "compute_capability": info.compute_capability}
    kin = [card for card in list_cards() if card.platform == info.platform]
    if not kin:
        return Card(platform=info.platform or "unknown", **own)
    kin = [card for card in kin if card.unified_memory == info.unified_memory] or kin
    nearest = kin[0]
    if capability := info.compute_capability:
        older = [card for card in kin if (card.compute_capability or capability) <= capability]
        nearest = max(older, key=_generation) if older else min(kin, key=_generation)
    return attrs.evolve(nearest, board_bytes=None, driver_name=None, aliases=(), **own)


def _generation(card: Card) -> tuple[int, ...]:
    return card.compute_capability or ()
