"""Playing a trace again, on cards of any size."""

from array import array
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

from kvbudget.fitting import Recording
from kvbudget_fake._allocator.blocks import Block
from kvbudget_fake._allocator.caching import CachingAllocator, PoolSet
from kvbudget_fake._allocator.pools import round_up
from kvbudget_fake._fitting.trace import GIVEN_CARD, Action, Trace, User
from kvbudget_fake._ledger import Account, Ledger
from kvbudget_fake._settings import LARGEST_CARD, Settings


class _Card(Ledger):
    """``needed_bytes`` is what is in use less the allocators' caches and rounding."""

    def __init__(self, total_bytes: int) -> None:
        super().__init__(total_bytes)
        self.peak_bytes = self.needed_bytes = 0


class _Process(Account):
    """A user's allocator and books, without the checks and locks of a ``FakeDevice``.

    Each action has a method, which returns the change in needed memory, or None for lack of room.
    What a forked process inherited is not its to give back.
    """

    def __init__(self, settings: Settings, card: _Card) -> None:
        super().__init__(card, descending_addresses=settings.descending_addresses)
        self.settings, self.card = settings, card
        self.needed_bytes = 0
        self._allocator = CachingAllocator(self, settings.allocator_rules())
        self._blocks: dict[int, Block] = {}
        self._raw: dict[int, int] = {}
        self._pools: dict[int, PoolSet] = {}

    def take(self, nbytes: int) -> bool:
        granted = super().take(nbytes)
        self.card.peak_bytes = max(self.card.peak_bytes, self.card.used_bytes)
        return granted

    def start(self, *_: int) -> int | None:
        return self.settings.context_bytes if self.take(self.settings.context_bytes) else None

    def allocate(self, handle: int, nbytes: int, stream: int, pool: int) -> int | None:
        if not nbytes:
            return 0
        if pool and pool not in self._pools:
            self._pools[pool] = self._allocator.open_private()
        block = self._allocator.allocate(nbytes, stream, self._pools.get(pool))
        if block is None:
            return None
        self._blocks[handle] = block
        return nbytes

    def release(self, handle: int, nbytes: int, *_: int) -> int:
        if handle not in self._blocks:
            return 0
        self._allocator.release(self._blocks.pop(handle))
        return -nbytes

    def malloc(self, handle: int, nbytes: int, *_: int) -> int | None:
        charge = self._raw[handle] = round_up(nbytes, self.settings.page_bytes)
        return charge if self.take(charge) else None

    def free(self, handle: int, *_: int) -> int:
        charge = self._raw.pop(handle, 0)
        self.give_back(charge)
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
        self.give_back(self.held_bytes)
        return -self.needed_bytes


_METHODS = {action.value: getattr(_Process, action.name.lower()) for action in Action}


class _Replay:
    """One pass over the steps of some users, with each of their cards at the same capacity."""

    def __init__(self, trace: Trace, users: Mapping[int, User], total_bytes: int) -> None:
        self.fits = True
        self.cards = {user.card: _Card(total_bytes) for user in users.values()}
        self.running: dict[int, _Process] = {}
        self._trace, self._users = trace, users

    def play(self) -> Iterator[tuple[_Card, int, int]]:
        """Yield the card, action and size of each step, up to the first that finds no room."""
        running, start, close = self.running, Action.START, Action.CLOSE
        for action, number, handle, nbytes, stream, pool in self._trace.steps():
            if action == start and (user := self._users.get(number)):
                running[number] = _Process(user.settings, self.cards[user.card])
            process = running.pop(number, None) if action == close else running.get(number)
            if process is None:
                continue
            change = _METHODS[action](process, handle, nbytes, stream, pool)
            if change is None:
                self.fits = False
                return
            process.needed_bytes += change
            process.card.needed_bytes += change
            yield process.card, action, nbytes


def _replay(trace: Trace, users: Mapping[int, User], total_bytes: int) -> tuple[bool, range]:
    """The same happens on any card that grants all that this one did, and nothing it refused."""
    replay = _Replay(trace, users, total_bytes)
    for _ in replay.play():
        pass
    cards = replay.cards.values()
    granted = max(card.peak_bytes for card in cards)
    refused = min(card.least_refused_bytes or LARGEST_CARD + 1 for card in cards)
    return replay.fits, range(granted, refused)


def read_recording(folder: Path, total_bytes: int) -> Recording | None:
    """Read the use of the given card or, if it had none, of the cards that the program built."""
    trace = Trace(folder)
    everyone = trace.users()
    given = {number: user for number, user in everyone.items() if user.card == GIVEN_CARD}
    users = given or everyone
    if not users:
        return None
    processes = len({user.pid for user in users.values()})
    fits = bool(given) and _replay(trace, users, total_bytes)[0]
    replay = _Replay(trace, users, total_bytes if fits else LARGEST_CARD)
    levels, floor_bytes, digest = array("q", [0]), 0, 0
    refused = ended_refused = False
    for card, action, nbytes in replay.play():
        levels.append(card.used_bytes)
        floor_bytes = max(floor_bytes, card.needed_bytes)
        digest = hash((digest, action, nbytes))
        if action == Action.REFUSAL:
            refused = ended_refused = True
        elif nbytes and action in (Action.ALLOCATE, Action.MALLOC):
            ended_refused = False
    left = (each.needed_bytes - each.settings.context_bytes for each in replay.running.values())
    return Recording(
        levels=levels,
        context_bytes=min(user.settings.context_bytes for user in users.values()),
        left_bytes=sum(left),
        floor_bytes=floor_bytes,
        refused=refused,
        ended_refused=ended_refused,
        skipped_tests=len(trace.skipped_tests()),
        overflowed=bool(given) and processes > 1 and not fits,
        own_card=not given,
        digest=digest,
        doubt=next((reason for card, reason in trace.doubts() if card in replay.cards), None),
        notes=list(_notes(trace, processes, len(given), len(everyone))),
        replay=partial(_replay, trace, users),
    )


def _notes(trace: Trace, processes: int, on_given_card: int, on_any_card: int) -> Iterator[str]:
    for warning in trace.warnings():
        yield f"The emulation warned: {warning}."
    if skipped := trace.skipped_tests():
        yield f"Tests that were skipped or expected to fail may need more, such as {skipped[0]}."
    if processes > 1:
        yield (
            "Several processes used the card. Their memory is added up in the order that this run "
            "happened to have. The marker measures one process: for a worker, mark a section."
        )
    if not on_given_card:
        yield (
            "The command builds its own fake cards, so the figures are for those, not --device. "
            "A guard sees such a card only if it is given as device=."
        )
    elif on_any_card > on_given_card:
        yield "The command also builds fake cards of its own, which are left out."
