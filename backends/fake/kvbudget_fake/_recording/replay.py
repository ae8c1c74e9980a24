"""Playing a trace again, on cards of any size."""

from collections.abc import Iterable, Iterator, Mapping

from kvbudget_fake._allocator.blocks import Block
from kvbudget_fake._allocator.caching import PoolSet
from kvbudget_fake._allocator.config import Config
from kvbudget_fake._device.context import Context
from kvbudget_fake._driver.ledger import Ledger
from kvbudget_fake._driver.settings import LARGEST_CARD
from kvbudget_fake._recording.trace import Action, Client


class Player:
    """Drives a client's context by the trace's numbers for its handles.

    Each action has a method, which returns the change in the memory that is needed, apart from
    caches and rounding, or None for lack of room. What a forked process inherited is not its to
    give back.
    """

    def __init__(self, client: Client, ledger: Ledger, configs: Mapping[int, Config]) -> None:
        self.client = client
        self.context = Context(client.settings, ledger, Config.of(client.settings), client.pid)
        self.needed_bytes = 0
        self.blocks: dict[int, Block] = {}
        self._allocator, self._configs = self.context.allocator, configs
        self._raw: dict[int, int] = {}
        self._pools: dict[int, PoolSet] = {}

    def start(self, *_: int) -> int | None:
        return self.client.settings.context_bytes if self.context.open() else None

    def configure(self, number: int, *_: int) -> int:
        self._allocator.configure(self._configs[number])
        return 0

    def allocate(self, handle: int, nbytes: int, stream: int, pool: int) -> int | None:
        if not nbytes:
            return 0
        if pool and pool not in self._pools:
            self._pools[pool] = self._allocator.open_private()
        block = self._allocator.allocate(nbytes, stream, self._pools.get(pool))
        if block is None:
            return None
        self.blocks[handle] = block
        return nbytes

    def release(self, handle: int, nbytes: int, *_: int) -> int:
        if handle not in self.blocks:
            return 0
        self._allocator.release(self.blocks.pop(handle))
        return -nbytes

    collect = release

    def malloc(self, handle: int, nbytes: int, *_: int) -> int | None:
        charge = self.context.malloc(nbytes)
        self._raw[handle] = charge or 0
        return charge

    def free(self, handle: int, *_: int) -> int:
        charge = self._raw.pop(handle, 0)
        self.context.free(charge)
        return -charge

    def empty_cache(self, *_: int) -> int:
        self._allocator.empty_cache()
        return 0

    refusal = empty_cache  # Which the allocator had tried before it gave up.

    def release_pool(self, _handle: int, _nbytes: int, _stream: int, pool: int) -> int:
        if pool in self._pools:
            self._allocator.abandon(self._pools.pop(pool))
        return 0

    def close(self, *_: int) -> int:
        self.context.close()
        return -self.needed_bytes


_METHODS = {each.value: getattr(Player, each.name.lower(), None) for each in Action}


class Replay:
    """One pass over the steps of some clients, with each of their cards at the same capacity."""

    def __init__(
        self, clients: Mapping[int, Client], configs: Mapping[int, Config], total_bytes: int
    ) -> None:
        self.fits = True
        self.ledgers = {each.card: Ledger(total_bytes, each.index) for each in clients.values()}
        self.running: dict[int, Player] = {}
        self._clients, self._configs = clients, configs

    def play(self, steps: Iterable[tuple[int, ...]]) -> Iterator[tuple[Player, int, int, int, int]]:
        """Yield each step's player, action, handle, size and change in need, while all fit."""
        running, start, close = self.running, Action.START, Action.CLOSE
        for action, number, handle, nbytes, stream, pool in steps:
            if action == start and (client := self._clients.get(number)):
                running[number] = Player(client, self.ledgers[client.card], self._configs)
            player = running.pop(number, None) if action == close else running.get(number)
            if player is None or (method := _METHODS[action]) is None:
                continue
            change = method(player, handle, nbytes, stream, pool)
            if change is None:
                self.fits = False
                return
            player.needed_bytes += change
            yield player, action, handle, nbytes, change

    def capacities_alike(self) -> range:
        """The same happens on any card that grants and refuses what this one did."""
        ledgers = self.ledgers.values()
        return range(
            max(ledger.most_granted_bytes for ledger in ledgers),
            min(ledger.least_refused_bytes or LARGEST_CARD + 1 for ledger in ledgers),
        )
