"""Writing this process's use of every fake card to a trace."""

import fcntl
import gc
import itertools
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from kvbudget_fake._allocator.config import Config
from kvbudget_fake._device.device import Device
from kvbudget_fake._device.events import Event
from kvbudget_fake._driver.machine import Machine
from kvbudget_fake._recording.handlers import catching_line, in_background
from kvbudget_fake._recording.readings import acting_line
from kvbudget_fake._recording.trace import GIVEN_MACHINE, STEP, Action, Client, Handling, Trace

_ACTIONS = {action.name.lower(): action for action in Action}
_REQUESTS = frozenset({"allocate", "malloc", "refusal"})


class _Writer:
    """One process's access to the trace.

    A process cannot be trusted to note its own exit. Each lists its clients in a file, under a lock
    that the kernel drops when it ends, and whoever next asks for memory closes them.
    """

    def __init__(self, trace: Trace) -> None:
        self.pid = os.getpid()
        self.clients: dict[int, int] = {}
        # A program that replaces itself keeps its process id, and must not reuse its numbers.
        self._numbers = itertools.count((self.pid << 40) + (time.time_ns() // 1000) % (1 << 39))
        self._configs: dict[Config, int] = {}
        self._trace = trace
        self._steps = os.open(trace.steps_file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        self._living = trace.folder / "living"
        self._living.mkdir(exist_ok=True)
        sign = trace.folder / str(self.pid)
        self._sign = os.open(sign, os.O_WRONLY | os.O_CREAT, 0o600)
        fcntl.lockf(self._sign, fcntl.LOCK_EX)
        self._note_exit(sign.name)  # Of the program that this one replaced by exec, if any.
        sign.rename(self._living / sign.name)

    def start(self, serial: int, client: Client) -> None:
        number = self.clients[serial] = next(self._numbers)
        self._trace.add_client(number, client)
        os.write(self._sign, b"%d " % number)
        self.note_exits()
        self.write(Action.START, number)

    def configure(self, serial: int, config: Config) -> None:
        if config not in self._configs:
            self._configs[config] = next(self._numbers)
            self._trace.add_config(self._configs[config], config)
        self.write(Action.CONFIGURE, self.clients[serial], self._configs[config])

    def begin_test(self, name: str) -> None:
        self._trace.add_test(number := next(self._numbers), name)
        self.write(Action.BEGIN_TEST, self.pid, number)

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
    """``follow`` is to be called with each device as it is made."""

    def __init__(self, trace: Trace, given: Machine | None) -> None:
        self._trace, self._given = trace, given
        self._serials = itertools.count()
        self._machines: weakref.WeakKeyDictionary[Machine, str] = weakref.WeakKeyDictionary()
        self._adapting: set[str] = set()
        self._stopped = False
        self._collecting_thread: int | None = None
        self._start_process()
        os.register_at_fork(after_in_child=self._start_process)

    def _start_process(self) -> None:
        self._lock = threading.RLock()
        self._writer: _Writer | None = None

    def stop(self) -> None:
        self._stopped = True
        if self._writer:
            self._writer.close()

    @contextmanager
    def test(self, name: str) -> Iterator[None]:
        """Mark the steps of a test's body."""
        writer = self._started_writer()
        writer.begin_test(name)
        gc.callbacks.append(self._note_collection)
        try:
            yield
        finally:
            gc.callbacks.remove(self._note_collection)
            writer.write(Action.END_TEST, writer.pid)

    def _note_collection(self, phase: str, _details: object) -> None:
        self._collecting_thread = threading.get_ident() if phase == "start" else None

    def follow(self, device: Device) -> None:
        serial, process = next(self._serials), device.process
        own_name = self._machines.setdefault(process.machine, f"{os.getpid()}-{serial}")
        machine = GIVEN_MACHINE if process.machine is self._given else own_name

        def observe(event: Event) -> None:
            if self._stopped:
                return
            self._look_for_adaptation(machine, device, event)
            # Merely listing the backends opens a fake, so a program's own counts once it is used.
            opens = event.kind == "open" and (process.launched or process.neighbour)
            if opens or (event.kind in _REQUESTS and event.nbytes):
                self._start_client(serial, machine, device).note_exits()
            if self._writer and serial in self._writer.clients:
                self._write(self._writer, serial, device, event)

        device.controls.observers += (observe,)

    def _write(self, writer: _Writer, serial: int, device: Device, event: Event) -> None:
        action = _ACTIONS.get(event.kind)
        if action is Action.CONFIGURE:
            writer.configure(serial, device.context.allocator.config)
        elif action is Action.REFUSAL:
            writer.write(action, writer.clients[serial], _handling())
        elif action:
            if action is Action.RELEASE and self._collecting_thread == threading.get_ident():
                action = Action.COLLECT
            pool = 0 if event.pool is None else id(event.pool)
            fields = id(event.handle), event.nbytes, hash(event.stream), pool
            writer.write(action, writer.clients[serial], *fields)

    def _started_writer(self) -> _Writer:
        with self._lock:
            self._writer = self._writer or _Writer(self._trace)
            return self._writer

    def _start_client(self, serial: int, machine: str, device: Device) -> _Writer:
        with self._lock:
            writer = self._started_writer()
            if serial not in writer.clients:
                client = Client(
                    pid=writer.pid,
                    machine=machine,
                    index=device.index,
                    is_neighbour=device.process.neighbour,
                    settings=device.settings,
                )
                writer.start(serial, client)
                writer.configure(serial, device.context.allocator.config)
            return writer

    def _look_for_adaptation(self, machine: str, device: Device, event: Event) -> None:
        if machine in self._adapting:
            return
        if event.kind == "refusal":
            reason = "it carried on after running out of memory"
        elif event.kind == "reading" and (line := acting_line(sys._getframe())):
            reason = f"it reads the card's free or total memory at {line}"
        elif event.kind not in _REQUESTS:
            return
        elif line := catching_line(sys._getframe()):
            reason = f"it could catch running out of memory at {line}"
        elif device.context.allocator.config.collects_garbage:
            reason = "its garbage_collection_threshold is a share of the card's size"
        else:
            return
        self._adapting.add(machine)
        self._trace.add_adaptation(machine, reason)


def _handling() -> Handling:
    if catching_line(sys._getframe()):
        return Handling.HANDLER
    return Handling.NOTHING_IN_BACKGROUND if in_background(sys._getframe()) else Handling.NOTHING
