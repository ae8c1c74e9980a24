"""Working out, from a trace, what the memory guard would measure of each test.

The guard collects garbage and empties the cache around a test. Doing that in the recorded run
would make the command seem to need less, so it is done in a replay of its own.
"""

from collections.abc import Iterator

import attrs

from kvbudget.fitting import TestMemory
from kvbudget_fake._recording.replay import Player, Replay
from kvbudget_fake._recording.trace import Action, Trace

Step = tuple[int, ...]


@attrs.define
class _Test:
    name: str
    peak_bytes: int
    used_bytes: int = 0
    starts: dict[Player, tuple[int, int]] = attrs.field(factory=dict)
    born: set[tuple[int, int]] = attrs.field(factory=set)
    put_off: list[Step] = attrs.field(factory=list)


def measure_tests(trace: Trace, replay: Replay) -> list[TestMemory]:
    names, finished = trace.tests(), []
    running: dict[int, _Test] = {}

    def settle(pid: int) -> list[Player]:
        own = [each for each in replay.running.values() if _guard_of(each) == pid]
        for player in own:
            player.empty_cache()
        return own

    def steps() -> Iterator[Step]:
        for step in trace.steps():
            action, number, handle = step[:3]
            if action == Action.BEGIN_TEST:
                starts = {player: _levels(player) for player in settle(number)}
                fullest = max(ledger.used_bytes() for ledger in replay.ledgers.values())
                running[number] = _Test(names[handle], fullest, starts=starts)
            elif action == Action.END_TEST and number in running:
                finished.append(running.pop(number))
                yield from finished[-1].put_off
                settle(number)
            elif (player := replay.running.get(number)) and (
                test := running.get(_guard_of(player))
            ):
                yield from _as_guarded(test, player, step)
            else:
                yield step

    for player, action, *_ in replay.play(steps()):
        for test in running.values():
            test.peak_bytes = max(test.peak_bytes, player.context.ledger.used_bytes())
        if own := running.get(_guard_of(player)):
            now = _levels(player)
            start = own.starts.setdefault(player, now) if action != Action.CLOSE else now
            own.used_bytes = max(own.used_bytes, now[0] - start[0], now[1] - start[1])
    return [
        TestMemory(name=test.name, used_bytes=test.used_bytes, peak_bytes=test.peak_bytes)
        for test in finished
    ]


def _as_guarded(test: _Test, player: Player, step: Step) -> Iterator[Step]:
    """The guard would have collected earlier tests' garbage first, so it makes no room in this."""
    action, number, handle, *rest = step
    if action == Action.ALLOCATE:
        test.born.add((number, handle))
    if action == Action.COLLECT and (number, handle) not in test.born and handle in player.blocks:
        spare = -len(test.put_off) - 1  # The process may use the handle's number again.
        player.blocks[spare] = player.blocks.pop(handle)
        test.put_off.append((action, number, spare, *rest))
    else:
        yield step


def _guard_of(player: Player) -> int:
    return 0 if player.client.is_neighbour else player.client.pid


def _levels(player: Player) -> tuple[int, int]:
    return player.context.account.held_bytes, player.context.allocator.allocated
