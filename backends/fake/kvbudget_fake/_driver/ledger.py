"""The driver's books: one card's memory, and each process's part of it."""

import math
import os

from kvbudget import MiB
from kvbudget_fake._driver.lock import CardLock

# Far from both ends, since addresses are never used again. Each card has a range of its own.
_FIRST_ADDRESS = 1 << 62
_CARD_SPAN = 1 << 55
_ADDRESS_STEP = 2 * MiB
LOWEST_CARD_ADDRESS = _FIRST_ADDRESS >> 4  # No host has an address this high.


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


class Ledger:
    """A card that only this process knows.

    Every request so far would have had the same answer on any card of at least
    ``most_granted_bytes`` and below ``least_refused_bytes``.
    """

    def __init__(self, total_bytes: int, index: int = 0) -> None:
        self.total_bytes, self.index = total_bytes, index
        self.most_granted_bytes = 0
        self.least_refused_bytes: int | None = None
        self.lock = CardLock()
        self._used_bytes = 0
        self._held: dict[int, int] = {}

    def used_bytes(self) -> int:
        return self._used_bytes

    def by_process(self) -> dict[int, int]:
        """Return what each process with a context holds. Made-up neighbours are process 0."""
        return dict(self._held)

    def charge(self, pid: int, nbytes: int) -> bool:
        """Give a process memory if there is room, or with a negative size take it back."""
        if nbytes > 0 and not self.has_room_for(self._used_bytes + nbytes):
            return False
        self._used_bytes += nbytes
        self._held[pid] = self._held.get(pid, 0) + nbytes
        return True

    def has_room_for(self, nbytes: int) -> bool:
        if nbytes > self.total_bytes:
            self.least_refused_bytes = min(self.least_refused_bytes or nbytes, nbytes)
            return False
        self.most_granted_bytes = max(self.most_granted_bytes, nbytes)
        return True


class Account:
    """One process's dealings with the driver."""

    def __init__(self, ledger: Ledger, *, descending_addresses: bool, pid: int | None = None):
        self.ledger = ledger
        self.held_bytes = 0
        self.pid = os.getpid() if pid is None else pid
        self._descending = descending_addresses
        self._edge = _FIRST_ADDRESS + ledger.index * _CARD_SPAN

    def take(self, nbytes: int) -> bool:
        if not self.ledger.charge(self.pid, nbytes):
            return False
        self.held_bytes += nbytes
        return True

    def give_back(self, nbytes: int) -> None:
        self.ledger.charge(self.pid, -nbytes)
        self.held_bytes -= nbytes

    def is_within(self, nbytes: int, fraction: float) -> bool:
        """Say whether that share of the card, rounded down as torch does, holds ``nbytes``."""
        if not fraction:
            return not nbytes
        least_card = math.ceil(nbytes / fraction) - 2
        while int(fraction * least_card) < nbytes:
            least_card += 1 + (least_card >> 52)
        return self.ledger.has_room_for(least_card)

    def addresses(self, nbytes: int) -> int:
        """Set aside a range of addresses, and return its start."""
        span = round_up(nbytes, _ADDRESS_STEP)
        self._edge += -span if self._descending else span
        return self._edge if self._descending else self._edge - span
