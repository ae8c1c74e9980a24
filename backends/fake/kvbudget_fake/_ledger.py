"""The driver's books: one card's memory, and each process's part of it."""

from kvbudget import MiB
from kvbudget_fake._allocator.pools import round_up
from kvbudget_fake._turns import Turns

# Far from both ends, since addresses are never used again.
_FIRST_ADDRESS = 1 << 62
_ADDRESS_STEP = 2 * MiB


class Ledger:
    """``least_refused_bytes`` is the smallest card that would have granted some refusal."""

    def __init__(self, total_bytes: int) -> None:
        self.total_bytes = total_bytes
        self.used_bytes = 0
        self.least_refused_bytes: int | None = None
        self.turns = Turns()

    @property
    def free_bytes(self) -> int:
        return self.total_bytes - self.used_bytes


class Account:
    """One process's dealings with the driver."""

    def __init__(self, ledger: Ledger, *, descending_addresses: bool) -> None:
        self.held_bytes = 0
        self._ledger = ledger
        self._descending = descending_addresses
        self._edge = _FIRST_ADDRESS

    def take(self, nbytes: int) -> bool:
        ledger = self._ledger
        needed = ledger.used_bytes + nbytes
        if needed > ledger.total_bytes:
            ledger.least_refused_bytes = min(ledger.least_refused_bytes or needed, needed)
            return False
        ledger.used_bytes = needed
        self.held_bytes += nbytes
        return True

    def give_back(self, nbytes: int) -> None:
        self._ledger.used_bytes -= nbytes
        self.held_bytes -= nbytes

    def addresses(self, nbytes: int) -> int:
        """Set aside a range of addresses, and return its start."""
        span = round_up(nbytes, _ADDRESS_STEP)
        self._edge += -span if self._descending else span
        return self._edge if self._descending else self._edge - span
