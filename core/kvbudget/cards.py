"""The cards that backends bring, which serve ``plan``, ``fit`` and the fake without hardware."""

from kvbudget._cards import Card, Overheads, read_cards
from kvbudget._registry.catalogue import find_card, list_cards

__all__ = ["Card", "Overheads", "find_card", "list_cards", "read_cards"]
