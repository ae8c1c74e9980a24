"""What a vendor's runtime keeps for a process: the cards that it sees, and the current one.

An *ordinal* is a card's number among the visible ones, as in ``cuda:1``. Nothing here needs torch.
"""

import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Self

from kvbudget import InputError, use_device
from kvbudget_fake._device.device import Device
from kvbudget_fake._device.process import Process

shown_runtimes: list["Runtime"] = []
"""Those of the open blocks, the innermost last."""


class _Thread(threading.local):
    ordinal = 0


class Runtime:
    def __init__(self, process: Process) -> None:
        self.process, self.machine = process, process.machine
        self.settings = process.machine.settings
        self.device_type = self.settings.device_type
        self.thread = _Thread()
        self._user_pid: int | None = None
        self._visible: list[int] | None = None
        self._names: list[tuple[str, ...]] = []
        self._choice = ExitStack()
        process.on_open.append(lambda _: self._note_use())

    @classmethod
    def of(cls, process: Process) -> Self:
        if cls not in process.extensions:
            process.extensions[cls] = cls(process)
        runtime: Self = process.extensions[cls]
        return runtime

    def visible(self, environment: Mapping[str, str] = os.environ) -> list[int]:
        """List the cards by ordinal. A lone fake that was chosen in Python cannot be hidden."""
        if self._visible is not None:
            return self._visible
        if self.settings.count == 1 and not self.process.launched:
            return [0]
        return self.machine.visible(environment)

    def start(self) -> list[int]:
        """Fix the visible cards, as a driver does when it is first called."""
        if self._visible is None:
            self._visible = self.visible()
        return self._visible

    @property
    def was_forked(self) -> bool:
        """A driver that a parent has used is of no use to its forked child."""
        return self._user_pid not in (None, os.getpid())

    def device(self, ordinal: int) -> Device:
        visible = self._note_use()
        if not 0 <= ordinal < len(visible):
            raise RuntimeError(self._no_such_card(ordinal))
        device: Device = self.process.device(visible[ordinal])
        return device

    def _note_use(self) -> list[int]:
        self._user_pid = self._user_pid or os.getpid()
        return self.start()

    def ordinal_of(self, device: Device) -> int:
        if device.index not in self.visible():
            raise InputError(f"{self.settings.visibility_variable} hides card {device.index}")
        return self.visible().index(device.index)

    def select(self, ordinal: int) -> int:
        """Make a card this thread's current one, unless it is negative. Return the last."""
        previous = self.thread.ordinal
        if ordinal >= 0:
            self.device(ordinal)
            self.thread.ordinal = ordinal
            if ordinal != previous:
                self._name_devices()
        return previous

    @contextmanager
    def selecting(self, device: Device) -> Iterator[None]:
        previous = self.thread.ordinal
        self.thread.ordinal = self.ordinal_of(device) if device.index else 0
        self._name_devices()
        try:
            yield
        finally:
            self.thread.ordinal = previous

    @contextmanager
    def presented(self, names: Iterable[str]) -> Iterator[None]:
        """Give the cards to ``kvbudget.open_device``."""
        putenv = os.putenv

        def follow_visibility(name: Any, value: Any) -> None:
            putenv(name, value)
            if os.fsdecode(name) == self.settings.visibility_variable:
                self._name_devices({os.fsdecode(name): os.fsdecode(value)})

        shown_runtimes.append(self)
        self._names.append(tuple(names))
        self._name_devices()
        os.putenv = follow_visibility  # A script may choose its cards before it first uses one.
        try:
            yield
        finally:
            os.putenv = putenv
            self._names.pop()
            del shown_runtimes[max(i for i, each in enumerate(shown_runtimes) if each is self)]
            self._choice.close()
            if shown_runtimes:
                shown_runtimes[-1]._name_devices()

    def _name_devices(self, environment: Mapping[str, str] = os.environ) -> None:
        if shown_runtimes[-1:] != [self]:
            return
        kinds = {self.device_type, self.settings.platform}
        visible = self.visible(environment)
        aliases = [name for names in self._names for name in names]
        chosen = ExitStack()
        for ordinal, index in enumerate(visible):
            names = [f"{kind}:{ordinal}" for kind in (*kinds, "fake")]
            chosen.enter_context(use_device(self.process.device(index), names=names))
        current = visible[min(self.thread.ordinal, len(visible) - 1)] if visible else 0
        chosen.enter_context(use_device(self.process.device(current), names=[*kinds, *aliases]))
        previous, self._choice = self._choice, chosen
        previous.close()

    def _no_such_card(self, ordinal: int) -> str:
        count = len(self.start())
        if count < self.settings.count:
            cause = f"{self.settings.visibility_variable} shows {count} of the fake's cards"
        else:
            cause = f"the fake has {count}; ask for more, as in fake:l4,count={ordinal + 1}"
        return f"{self.device_type.upper()} error: invalid device ordinal {ordinal}: {cause}"
