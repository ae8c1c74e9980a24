"""Writing this process's use of every fake card to a trace."""

import fcntl
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress

from kvbudget_fake._events import Event
from kvbudget_fake._fitting.handlers import catching_line
from kvbudget_fake._fitting.readings import acting_line
from kvbudget_fake._fitting.trace import GIVEN_CARD, STEP, Action, Trace, User
from kvbudget_fake._ledger import Ledger
from kvbudget_fake._settings import Settings

_ACTIONS = {action.name.lower(): action for action in Action}
_REQUESTS = frozenset({"allocate", "malloc", "refusal"})
_USERS_PER_PROCESS = 1 << 32


class _Writer:
    """One process's access to the trace.

    A process cannot be trusted to note its own exit. Each lists its users in a file, under a lock
    that the kernel drops when it ends, and whoever next asks for memory closes them.
    """

    def __init__(self, trace: Trace) -> None:
        self.pid = os.getpid()
        self.numbers: dict[int, int] = {}
        self._trace = trace
        self._steps = os.open(trace.steps_file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        self._living = trace.folder / "living"
        self._living.mkdir(exist_ok=True)
        sign = trace.folder / str(self.pid)
        self._sign = os.open(sign, os.O_WRONLY | os.O_CREAT, 0o600)
        fcntl.lockf(self._sign, fcntl.LOCK_EX)
        self._note_exit(sign.name)  # Of the program that this one replaced by exec, if any.
        sign.rename(self._living / sign.name)

    def start(self, serial: int, user: User) -> None:
        number = self.numbers[serial] = self.pid * _USERS_PER_PROCESS + serial
        self._trace.add_user(number, user)
        os.write(self._sign, b"%d " % number)
        self.note_exits()
        self.write(Action.START, number)

    def write(self, action: Action, *fields: int) -> None:
        os.write(self._steps, STEP.pack(action, *fields, *[0] * (5 - len(fields))))

    def close(self) -> None:
        os.close(self._steps)
        os.close(self._sign)

    def note_exits(self) -> None:
        for name in os.listdir(self._living):  # noqa: PTH208 (this runs at every allocation)
            if int(name) != self.pid:
                self._note_exit(name)

    def _note_exit(self, name: str) -> None:
        sign = self._living / name
        with suppress(OSError), sign.open("r+b") as file:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for number in file.read().split():
                self.write(Action.CLOSE, int(number))
            sign.unlink()


class Recorder:
    """Makes an observer for each ``FakeDevice``. The first one is on the card that was given."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._serials = itertools.count()
        self._cards: weakref.WeakKeyDictionary[Ledger, str] = weakref.WeakKeyDictionary()
        self._doubted: set[str] = set()
        self._stopped = False
        self._start_process()
        os.register_at_fork(after_in_child=self._start_process)

    def _start_process(self) -> None:
        self._lock = threading.RLock()
        self._writer: _Writer | None = None

    def stop(self) -> None:
        self._stopped = True
        if self._writer:
            self._writer.close()

    def observer_for(self, settings: Settings, ledger: Ledger) -> Callable[[Event], None]:
        serial, is_neighbour = next(self._serials), ledger in self._cards
        card = self._cards.setdefault(ledger, f"{os.getpid()}-{serial}" if serial else GIVEN_CARD)
        if is_neighbour:
            self._start_user(serial, card, settings)

        def observe(event: Event) -> None:
            if self._stopped:
                return
            self._look_for_doubt(card, event)
            if event.kind in _REQUESTS and event.nbytes:
                # A process has no context until it first asks for memory.
                self._start_user(serial, card, settings).note_exits()
            writer, action = self._writer, _ACTIONS.get(event.kind)
            if writer and action and serial in writer.numbers:
                nbytes = 0 if action is Action.REFUSAL else event.nbytes
                pool = 0 if event.pool is None else id(event.pool)
                fields = id(event.handle), nbytes, hash(event.stream), pool
                writer.write(action, writer.numbers[serial], *fields)

        return observe

    def _start_user(self, serial: int, card: str, settings: Settings) -> _Writer:
        with self._lock:
            writer = self._writer = self._writer or _Writer(self._trace)
            if serial not in writer.numbers:
                writer.start(serial, User(pid=writer.pid, card=card, settings=settings))
            return writer

    def _look_for_doubt(self, card: str, event: Event) -> None:
        if card in self._doubted:
            return
        if event.kind == "refusal":
            reason = "it carried on after running out of memory"
        elif event.kind == "reading" and (line := acting_line(sys._getframe())):
            reason = f"it reads the card's free or total memory at {line}"
        elif event.kind in _REQUESTS and (line := catching_line(sys._getframe())):
            reason = f"it could catch running out of memory at {line}"
        else:
            return
        self._doubted.add(card)
        self._trace.add_doubt(card, reason)
