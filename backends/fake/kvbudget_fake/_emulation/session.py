"""torch's state in one process: for the machine as a whole, and a session for each card."""

import os
import threading
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from typing import Any, Self
from weakref import WeakValueDictionary

import attrs
import torch

from kvbudget import CapabilityError, DeviceOutOfMemoryError, UnsupportedError
from kvbudget_fake._device.device import Device
from kvbudget_fake._emulation.contents import POLICIES
from kvbudget_fake._emulation.exhaustion import out_of_memory
from kvbudget_fake._emulation.generators import DeviceGenerator
from kvbudget_fake._emulation.hardware import Properties
from kvbudget_fake._emulation.naming import CARRIER_TYPE, device_named, parse_device
from kvbudget_fake._emulation.runtime import Runtime


@attrs.frozen(kw_only=True, eq=False)
class Capture:
    """A graph being captured on one card: its kernels are noted, not run."""

    ordinal: int
    pool: Any
    steps: list[Callable[[], object]] = attrs.field(factory=list)


class _CardThread(threading.local):
    stream_id = 0
    pool: Any = None


class _Thread(threading.local):
    capture: Capture | None = None  # Other threads' streams are not captured.


class Session:
    """One card. It lasts from block to block, as torch's state on a GPU does."""

    def __init__(self, emulation: "Emulation", ordinal: int) -> None:
        self.emulation, self.ordinal = emulation, ordinal
        self.device: Device = emulation.runtime.device(ordinal)
        self.card = Properties(self.device)
        self.device_type = emulation.device_type
        with torch._C.DisableTorchFunction():
            self.torch_device = device_named(self.device_type, ordinal)
            self.carrier = torch.device(CARRIER_TYPE, ordinal)
        self.generator = DeviceGenerator(self.torch_device)
        self.thread = _CardThread()
        self.workspaces: dict[Hashable, Any] = {}
        self.raw_blocks: dict[int, Any] = {}
        self.pools: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
        self._caches = self.device.process.config.caches
        with suppress(CapabilityError):
            self.device.statistics()  # Its totals count from the first call.

    def allocate(self, nbytes: int, stream_id: int | None = None) -> Any:
        if not nbytes:
            return None
        thread, capture = self.thread, self.emulation.thread.capture
        stream = thread.stream_id if stream_id is None else stream_id
        pool = capture.pool if capture and capture.ordinal == self.ordinal else thread.pool
        try:
            if self._caches:
                return self.device.allocate(nbytes, stream=stream, pool=pool)
            return self.device.malloc(nbytes)
        except DeviceOutOfMemoryError:
            raise self.exhaustion(nbytes) from None

    def release(self, handle: Any) -> None:
        if handle is None or self.device.faults.closed:
            return
        if self._caches:
            self.device.release(handle)
        else:
            self.device.free(handle)

    def hold(self, sizes: Iterable[int]) -> None:
        """Allocate the sizes together, and release them."""
        handles = []
        try:
            for nbytes in sizes:
                handles.append(self.allocate(nbytes))
        finally:
            for handle in reversed(handles):
                self.release(handle)

    def release_workspaces(self) -> None:
        while self.workspaces:
            self.release(self.workspaces.popitem()[1])

    def exhaustion(self, nbytes: int) -> Any:
        for observer in self.emulation.out_of_memory_observers:
            observer(self.ordinal, nbytes, self.device.reserved(), self.device.mem_get_info()[0])
        return out_of_memory(self.device, self.ordinal, self.card.name, nbytes)


class Emulation:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.device_type = runtime, runtime.device_type
        self.assumes_values = runtime.settings.values == "assumed"
        self.policy = POLICIES[runtime.settings.values]
        self.thread = _Thread()
        self.sessions: dict[int, Session] = {}
        self.out_of_memory_observers: list[Callable[..., object]] = []
        # A fake that was made in Python has its context from the start.
        self.is_initialized = not runtime.process.launched

    @classmethod
    def of(cls, runtime: Runtime) -> Self:
        extensions = runtime.process.extensions
        if cls not in extensions:
            extensions[cls] = cls(runtime)
        emulation: Self = extensions[cls]
        return emulation

    def initialize(self) -> None:
        """What torch calls once, before the first use of any card."""
        if not self.runtime.start():
            raise RuntimeError(f"No {self.device_type.upper()} GPUs are available")
        self.runtime.process.read_environment()
        self.is_initialized = True

    def session(self, ordinal: int | None = None) -> Session:
        """Give a card's session, by default the current card's."""
        if ordinal is None or ordinal < 0:
            ordinal = self.runtime.thread.ordinal
        if ordinal not in self.sessions:
            torch.cuda._lazy_init()
            self.initialize()
            self.sessions.setdefault(ordinal, Session(self, ordinal))
        return self.sessions[ordinal]

    def session_for(self, device: Any) -> Session | None:
        """Give the session of a device argument, or None for the CPU, meta and the like."""
        if type(device) is int:
            if device < 0:
                raise RuntimeError("Device index must not be negative")
            return self.session(device)
        if not isinstance(device, (str, torch.device)):
            return None
        kind, ordinal = parse_device(device)
        if kind in (self.device_type, CARRIER_TYPE):
            return self.session(ordinal)
        if kind in ("cuda", "npu"):
            raise RuntimeError(
                f"there is no {kind} device: the emulated one is {self.device_type}:0; emulate a "
                f"fake with allocator={'ascend' if kind == 'npu' else 'cuda'!r} instead"
            )
        return None

    def queue(self, step: Callable[[], object]) -> None:
        """Do a kernel's work on values now or, during a graph's capture, at each replay."""
        if (capture := self.thread.capture) is None:
            step()
        else:
            capture.steps.append(step)

    def refuse_while_capturing(self, action: str) -> None:
        if self.thread.capture is not None:
            raise RuntimeError(f"operation not permitted when stream is capturing: {action}")


open_emulations: list[Emulation] = []


def current_emulation() -> Emulation:
    if not open_emulations:
        raise UnsupportedError("an emulated tensor was used after its `emulate` block had ended")
    return open_emulations[-1]


def session_of(tensor: torch.Tensor) -> Session:
    return current_emulation().session(tensor.get_device())


def carrier_for(device: Any) -> Any:
    """Translate a device argument, leaving the CPU, meta and the like as they are."""
    session = current_emulation().session_for(device)
    return device if session is None else session.carrier


def shown_for(device: Any) -> Any:
    """Translate a device of C++'s back."""
    if device is None or device.type != CARRIER_TYPE:
        return device
    return current_emulation().session(device.index).torch_device


def _after_fork() -> None:
    """The next use of a card then meets torch's own refusal to start again in a forked child."""
    for emulation in open_emulations:
        emulation.sessions = {}


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
