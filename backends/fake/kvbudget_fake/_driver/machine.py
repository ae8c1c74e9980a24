"""A machine of like cards, and which of them a process is shown."""

import re
import uuid
from collections.abc import Callable, Mapping

from kvbudget_fake._driver.ledger import Ledger
from kvbudget_fake._driver.settings import Settings


class Machine:
    """``make_ledger`` takes a card's size and index, and is called when the card is first used."""

    def __init__(
        self, settings: Settings, make_ledger: Callable[[int, int], Ledger] = Ledger
    ) -> None:
        self.settings = settings
        self._make_ledger = make_ledger
        self._ledgers: dict[int, Ledger] = {}

    def ledger(self, index: int) -> Ledger:
        if index not in self._ledgers:
            self._ledgers.setdefault(index, self._make_ledger(self.settings.total_bytes, index))
        return self._ledgers[index]

    def forget_ledgers(self) -> None:
        """In a forked child, drop the locks that the parent's other threads may have held."""
        self._ledgers.clear()

    def uuid(self, index: int) -> uuid.UUID:
        return uuid.uuid5(uuid.NAMESPACE_OID, f"{self.settings.description().name} {index}")

    def visible(self, environment: Mapping[str, str]) -> list[int]:
        """List the cards that the vendor's runtime would show, in its order."""
        text = environment.get(self.settings.visibility_variable)
        if text is None:
            return list(range(self.settings.count))
        shown: list[int] = []
        for entry in text.split(","):
            index = self._index_of(entry.strip())
            if index is None:
                break  # Those before an entry that names no card stay visible.
            shown.append(index)
        if self.settings.device_type == "npu":
            return shown if shown == sorted(set(shown)) else []
        return shown if len(shown) == len(set(shown)) else []

    def _index_of(self, entry: str) -> int | None:
        cards = range(self.settings.count)
        if entry.startswith("GPU-"):  # Any unique beginning of a card's id will do.
            matches = [index for index in cards if f"GPU-{self.uuid(index)}".startswith(entry)]
            return matches[0] if len(matches) == 1 else None
        number = re.match(r"\+?[0-9]{1,9}", entry)
        return int(number[0]) if number and int(number[0]) in cards else None
