"""The model of one process's memory on one card, which a device and a replay both drive."""

from kvbudget_fake._allocator.caching import CachingAllocator
from kvbudget_fake._allocator.config import Config
from kvbudget_fake._driver.ledger import Account, Ledger, round_up
from kvbudget_fake._driver.settings import Settings


class Context:
    """It has no lock, and checks no argument."""

    def __init__(self, settings: Settings, ledger: Ledger, config: Config, pid: int) -> None:
        self.settings, self.ledger = settings, ledger
        self.account = Account(ledger, descending_addresses=settings.descending_addresses, pid=pid)
        self.allocator = CachingAllocator(self.account, config, ledger.total_bytes)
        self.is_open = False

    def open(self) -> bool:
        """Pay for the context, if there is room."""
        self.is_open = self.is_open or self.account.take(self.settings.context_bytes)
        return self.is_open

    def malloc(self, nbytes: int) -> int | None:
        """Take memory past the allocator. Return the charge, or None if there is no room."""
        charge = round_up(nbytes, self.settings.page_bytes)
        return charge if self.account.take(charge) else None

    def free(self, charge: int) -> None:
        self.account.give_back(charge)

    def close(self) -> None:
        self.account.give_back(self.account.held_bytes)
