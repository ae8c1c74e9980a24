"""Summing a trace up as the ``Recording`` that `kvbudget fit` searches with."""

from array import array
from collections import Counter, deque
from collections.abc import Callable, Iterator
from functools import partial

from kvbudget.fitting import Recording
from kvbudget_fake._driver.settings import LARGEST_CARD
from kvbudget_fake._recording.guarding import measure_tests
from kvbudget_fake._recording.replay import Player, Replay
from kvbudget_fake._recording.trace import GIVEN_MACHINE, Action, Handling, Trace

_REQUESTS = Action.ALLOCATE, Action.MALLOC


class _Totals:
    """``levels`` are those of the fullest card."""

    def __init__(self, trace: Trace, replay: Replay) -> None:
        self.levels = array("q", [0])
        self.floor_bytes = self.guarded_bytes = self.digest = 0
        self.asked = self.refused = self.ended_refused = self.background_refusal = False
        self.stopped: set[Player] = set()
        self.peaks: Counter[tuple[str, int]] = Counter()
        needed: Counter[tuple[str, int]] = Counter()
        used: dict[tuple[str, int], int] = {}
        for player, action, handle, nbytes, change in replay.play(trace.steps()):
            client, context = player.client, player.context
            card = client.card
            needed[card] += change
            used[card] = context.ledger.used_bytes()
            self.levels.append(max(used.values()))
            self.peaks[card] = max(self.peaks[card], used[card])
            self.floor_bytes = max(self.floor_bytes, needed[card])
            if not client.is_neighbour:
                own = context.account.held_bytes - client.settings.context_bytes
                self.guarded_bytes = max(self.guarded_bytes, own)
            self.digest = hash((self.digest, action, nbytes))
            if action == Action.REFUSAL:
                self._count_refusal(player, handle)
            elif nbytes and action in _REQUESTS:
                self.asked, self.ended_refused = True, False
                self.stopped.discard(player)

    def _count_refusal(self, player: Player, handling: int) -> None:
        self.asked = self.refused = self.ended_refused = True
        self.background_refusal |= handling == Handling.NOTHING_IN_BACKGROUND
        if handling == Handling.NOTHING:
            self.stopped.add(player)


def _try_capacity(trace: Trace, start: Callable[[int], Replay], total: int) -> tuple[bool, range]:
    replay = start(total)
    deque(replay.play(trace.steps()), maxlen=0)
    return replay.fits, replay.capacities_alike()


def read_recording(trace: Trace, total_bytes: int) -> Recording | None:
    """Read the use of the given cards or, if they had none, of those that the program built."""
    everyone = trace.clients()
    given = {number: each for number, each in everyone.items() if each.machine == GIVEN_MACHINE}
    own = {number: each for number, each in everyone.items() if number not in given}
    for clients in filter(None, (given, own)):
        start = partial(Replay, clients, trace.configs())
        fits = clients is given and _try_capacity(trace, start, total_bytes)[0]
        replay = start(total_bytes if fits else LARGEST_CARD)
        totals = _Totals(trace, replay)
        if totals.asked:
            break
    else:
        return None
    tests = None
    if trace.tests():
        tests = measure_tests(trace, guarded := start(total_bytes if fits else LARGEST_CARD))
        tests = tests if guarded.fits else measure_tests(trace, start(LARGEST_CARD))
    left: Counter[tuple[str, int]] = Counter()
    for each in replay.running.values():
        left[each.client.card] += each.needed_bytes - each.client.settings.context_bytes
    processes = len({each.pid for each in clients.values()})
    machines = {each.machine for each in clients.values()}
    count = max(each.settings.count for each in clients.values())
    return Recording(
        levels=totals.levels,
        context_bytes=min(each.settings.context_bytes for each in clients.values()),
        left_bytes=max(left.values(), default=0),
        floor_bytes=totals.floor_bytes,
        refused=totals.refused,
        ended_refused=totals.ended_refused,
        unhandled_refusal=totals.background_refusal or bool(totals.stopped),
        skipped_tests=len(trace.skipped_tests()),
        overflowed=clients is given and processes > 1 and not fits,
        own_card=clients is own,
        digest=totals.digest,
        doubt=next((why for machine, why in trace.adaptations() if machine in machines), None),
        notes=list(_notes(trace, processes, on_given=clients is given, has_own=bool(own))),
        replay=partial(_try_capacity, trace, start),
        card_peak_bytes=[
            max((peak for (_, at), peak in totals.peaks.items() if at == index), default=0)
            for index in range(count)
        ],
        guarded_bytes=totals.guarded_bytes,
        tests=tests,
        process_ids=trace.processes(),
        unmeasured=stray_note(trace),
    )


def stray_note(trace: Trace) -> str | None:
    if strays := trace.strays():
        return f"process {strays[0]} had lost its environment, and so found no device"
    return None


def _notes(trace: Trace, processes: int, *, on_given: bool, has_own: bool) -> Iterator[str]:
    for warning in trace.warnings():
        yield f"The emulation warned: {warning}."
    if skipped := trace.skipped_tests():
        yield f"Tests that were skipped or expected to fail may need more, such as {skipped[0]}."
    if processes > 1:
        yield (
            "Several processes used the card. Their memory is added up in the order that this run "
            "happened to have. The marker measures one process: for a worker, mark a section."
        )
    if not on_given:
        yield (
            "The command builds its own fake cards, so the figures are for those, not --device. "
            "A guard sees such a card only if it is given as device=."
        )
    elif has_own:
        yield "The command also builds fake cards of its own, which are left out."
