"""One process's view of a card, with every call checked and taken one at a time."""

import math
import os
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, Self

import attrs

from kvbudget import (
    AllocatorStats,
    Capability,
    DeviceError,
    DeviceInfo,
    DeviceOutOfMemoryError,
    MemoryLimits,
    MiB,
    format_size,
)
from kvbudget_fake._allocator.caching import PoolSet
from kvbudget_fake._device.context import Context
from kvbudget_fake._device.controls import Allocation, Controls
from kvbudget_fake._device.events import Event
from kvbudget_fake._device.faults import Faults
from kvbudget_fake._device.process import Process, device_listeners
from kvbudget_fake._driver.machine import Machine
from kvbudget_fake._driver.settings import whole_bytes

_OUT_OF_MEMORY_CODES = {"cuda": 2, "ascend": 207001}


@attrs.frozen(eq=False)
class Graph:
    pool: PoolSet
    driver_memory: Allocation
    outputs: object


class Device:
    """Higher layers of this package also use ``process``, ``index``, ``context`` and ``controls``.

    The context is paid for by the first call that would make a real runtime create one.
    """

    def _attach(self, process: Process, index: int) -> None:
        self.process, self.index, self.settings = process, index, process.machine.settings
        self.faults = Faults(self.settings.missing_capabilities())
        self._before_reset: tuple[Callable[[], object], ...] = ()
        self._start()
        for listener in device_listeners:
            listener(self)

    def _start(self) -> None:
        process = self.process
        self._ledger = process.machine.ledger(self.index)
        self._lock = self._ledger.lock
        self.context = Context(self.settings, self._ledger, process.config, process.pid)
        self.controls = Controls(self.context)
        self._allocator = self.context.allocator
        self._graphs: dict[Graph, None] = {}
        self._captures: dict[int, PoolSet] = {}
        self._released_bytes = 0

    def __repr__(self) -> str:
        return f"<FakeDevice {self._name()}>"

    def missing_capabilities(self) -> dict[Capability, str]:
        return self.settings.missing_capabilities()

    def declared_capabilities(self) -> frozenset[Capability]:
        return frozenset({Capability.SIMULATED, Capability.OBSERVATION})

    def cards(self) -> list[Self]:
        """Give this process's device for each card of the machine, in order."""
        return [self.process.device(index) for index in range(self.settings.count)]

    def describe(self) -> DeviceInfo:
        with self._lock:
            self.faults.check("describe")
            self.controls.tell("reading")
            return self.settings.description()

    def identity(self) -> str:
        """Fakes of the same card count as one device, in whichever process."""
        self.faults.check("identity")
        return f"fake {self._name()}"

    def mem_get_info(self) -> tuple[int, int]:
        self._open()
        with self._lock:
            self.faults.check("mem_get_info")
            self.controls.tell("reading")
            return self._ledger.total_bytes - self._ledger.used_bytes(), self._ledger.total_bytes

    def process_bytes(self, pids: Collection[int] | None = None) -> int | None:
        with self._lock:
            self.faults.check("process_bytes")
            if pids is None:
                return self.context.account.held_bytes
            held = self._ledger.by_process() | {os.getpid(): self.context.account.held_bytes}
            found = [held[pid] for pid in set(pids) if pid and pid in held]
            return sum(found) if found else None

    def memory_limits(self) -> MemoryLimits:
        self._open()
        with self._lock:
            self.faults.check("memory_limits")
            config = self._allocator.config
            # A request is rounded to a division of its power of two, which the card's size bounds.
            steps = [self._ledger.total_bytes // each for each in config.divisions if each > 1]
            return MemoryLimits(
                most_reserved_bytes=self._allocator.most_reserved,
                page_bytes=math.lcm(config.granule, self.settings.page_bytes),
                padding_bytes=(2 * MiB if config.padding else 0) + max(steps, default=0),
            )

    def synchronize(self) -> None:
        self.faults.check("synchronize")

    def malloc(self, nbytes: int) -> Allocation:
        self._open()
        with self._lock:
            self.faults.check("malloc")
            return self._malloc(whole_bytes(nbytes))

    def free(self, handle: Allocation) -> None:
        with self._lock as interrupting:
            if interrupting:
                return self._lock.postpone(lambda: self.free(handle))
            self.faults.check("free")
            return self._free(handle)

    def allocate(self, nbytes: int, *, stream: int = 0, pool: PoolSet | None = None) -> Allocation:
        """Allocate through the cache. Streams and private pools never share blocks."""
        if type(nbytes) is not int or nbytes < 0:
            nbytes = whole_bytes(nbytes)
        if not self.context.is_open:
            self._open()
        with self._lock:
            self.faults.check("allocate")
            if pool is not None:
                self._require_open(pool)
            elif self._captures:
                pool = self._captures.get(threading.get_ident())
            controls = self.controls
            block = self._allocator.allocate(nbytes, stream, pool) if nbytes else None
            if block is None and nbytes:
                raise self._refusal(nbytes, stream)
            handle = Allocation(block.address if block else 0, nbytes)
            controls.cached[handle] = block
            if controls.statistics and block:
                controls.statistics.count(block, nbytes, 1)
            if controls.history and block:
                controls.history.allocated(block.address, nbytes, stream)
            if controls.observers:
                controls.tell("allocate", nbytes=nbytes, handle=handle, stream=stream, pool=pool)
            return handle

    def release(self, handle: Allocation) -> None:
        with self._lock as interrupting:
            if interrupting:
                self._lock.postpone(lambda: self.release(handle))
                return
            self.faults.check("release")
            controls = self.controls
            if block := _redeem(controls.cached, handle, "allocate"):
                if controls.statistics:
                    controls.statistics.count(block, handle.nbytes, -1)
                if controls.history:
                    controls.history.released(block.address, handle.nbytes, block.pool.stream)
                self._released_bytes += block.size
                self._allocator.release(block)
            if controls.observers:
                controls.tell("release", nbytes=handle.nbytes, handle=handle)

    def empty_cache(self) -> None:
        with self._lock as interrupting:
            if interrupting:
                return self._lock.postpone(self.empty_cache)
            self.faults.check("empty_cache")
            return self._empty_cache()

    def allocated(self) -> int:
        """Return what live blocks take, rounding included."""
        with self._lock:
            self.faults.check("allocated")
            return self._allocator.allocated

    def reserved(self) -> int:
        with self._lock:
            self.faults.check("reserved")
            return self._allocator.reserved

    def allocator_stats(self) -> AllocatorStats:
        with self._lock:
            self.faults.check("allocator_stats")
            return AllocatorStats(
                allocated_bytes=self._allocator.allocated,
                reserved_bytes=self._allocator.reserved,
                peak_allocated_bytes=self._allocator.peak_allocated,
                peak_reserved_bytes=self._allocator.peak_reserved,
                released_bytes=self._released_bytes,
            )

    def statistics(self) -> dict[str, Any]:
        """Return torch's ``memory_stats_as_nested_dict``.

        Totals, and peaks other than those of ``allocator_stats``, count from the first call.
        """
        with self._lock:
            self.faults.check("allocator_stats")
            return self.controls.start_statistics().nested()

    def reset_peaks(self) -> None:
        with self._lock:
            self.faults.check("reset_peaks")
            for callback in self._before_reset:
                callback()
            self._allocator.reset_peaks()
            if self.controls.statistics:
                self.controls.statistics.reset_peaks()

    @contextmanager
    def before_reset(self, callback: Callable[[], object]) -> Iterator[None]:
        with self._lock:
            self._before_reset += (callback,)
        try:
            yield
        finally:
            with self._lock:
                self._before_reset = _without(self._before_reset, callback)

    def create_pool(self) -> PoolSet:
        """Make a private pool, whose memory ``empty_cache`` leaves until ``release_pool``."""
        with self._lock:
            pool = self._allocator.open_private()
            self.controls.tell("create_pool", pool=pool)
            return pool

    def release_pool(self, pool: PoolSet) -> None:
        with self._lock as interrupting:
            if interrupting:
                return self._lock.postpone(lambda: self.release_pool(pool))
            self._require_open(pool)
            self._allocator.abandon(pool)
            return self.controls.tell("release_pool", pool=pool)

    def capture_graph(self, workload: Callable[[], object]) -> Graph:
        """Empty the cache, as torch does, and run ``workload`` with a private pool."""
        thread = threading.get_ident()
        self._open()
        with self._lock:
            self.faults.check("capture_graph")
            if thread in self._captures:
                raise DeviceError("a graph cannot be captured while another is being captured")
            self._empty_cache()
            pool = self._captures[thread] = self.create_pool()
        try:
            outputs = workload()
            with self._lock:
                graph = Graph(pool, self._malloc(self.settings.graph_bytes), outputs)
                self._graphs[graph] = None
                return graph
        except BaseException:
            self.release_pool(pool)
            raise
        finally:
            del self._captures[thread]

    def release_graph(self, handle: Graph) -> None:
        with self._lock:
            self.faults.check("release_graph")
            _redeem(self._graphs, handle, "capture_graph")
            self._free(handle.driver_memory)
            self.release_pool(handle.pool)

    def neighbour(self) -> Self:
        """Start another process on the same card, with a context and an allocator of its own."""
        other: Self = join(type(self), self.process.machine, neighbour=True).device(self.index)
        other._open()
        return other

    def close(self) -> None:
        """End this process: the driver takes back all that it holds, and later calls fail."""
        for device in list(self.process.devices.values()):
            with device.controls.lock:
                device.faults.closed = True
                if device.context.is_open:
                    device.context.close()
                device.controls.tell("close")

    def inject_fault(
        self, method: str, error: BaseException | None = None, *, after: int = 0
    ) -> None:
        """Make one call of ``method`` raise, a ``DeviceError`` by default, once ``after`` pass."""
        with self._lock:
            self.faults.inject(method, error, after)

    @contextmanager
    def observe(self, callback: Callable[[Event], object]) -> Iterator[None]:
        """Tell ``callback`` of each of this process's calls. It may read the device."""
        with self._lock:
            self.controls.observers += (callback,)
        try:
            yield
        finally:
            with self._lock:
                self.controls.observers = _without(self.controls.observers, callback)

    @contextmanager
    def observe_cards(self, callback: Callable[[Self], object]) -> Iterator[None]:
        """Give ``callback`` each card on which this process has a context, or gets one."""
        self.process.on_open.append(callback)
        try:
            for device in list(self.process.devices.values()):
                if device.context.is_open:
                    callback(device)
            yield
        finally:
            self.process.on_open.remove(callback)

    def _name(self) -> str:
        name = self.settings.description().name
        return f"{name} #{self.index}" if self.index else name

    def _open(self) -> None:
        if self.context.is_open or self.faults.closed:
            return
        if self.process.launched:
            self.process.read_environment()
        with self._lock:
            if self.context.is_open:
                return
            if not self.context.open():
                raise self._refusal(self.settings.context_bytes)
            self.controls.tell("open")
        for listener in list(self.process.on_open):
            listener(self)

    def _malloc(self, nbytes: int) -> Allocation:
        charge = self.context.malloc(nbytes)
        if charge is None:
            raise self._refusal(nbytes)
        handle = Allocation(self.context.account.addresses(charge) if charge else 0, nbytes)
        self.controls.raw[handle] = charge
        self.controls.tell("malloc", nbytes=nbytes, handle=handle)
        return handle

    def _free(self, handle: Allocation) -> None:
        self.context.free(_redeem(self.controls.raw, handle, "malloc"))
        self.controls.tell("free", nbytes=handle.nbytes, handle=handle)

    def _empty_cache(self) -> None:
        self._allocator.empty_cache()
        self.controls.tell("empty_cache")

    def _require_open(self, pool: PoolSet) -> None:
        if not self._allocator.is_open(pool):
            raise DeviceError("the pool was released, or belongs to another process or card")

    def _refusal(self, nbytes: int, stream: int = 0) -> DeviceOutOfMemoryError:
        allocator, held = self._allocator, self.context.account.held_bytes
        total, used = self._ledger.total_bytes, self._ledger.used_bytes()
        if self.controls.history:
            self.controls.history.refused(nbytes, total - used, stream)
        self.controls.tell("refusal", nbytes=nbytes)
        limit = allocator.most_reserved
        allowed = "" if limit is None else f"; the allocator is allowed {format_size(limit)}"
        return DeviceOutOfMemoryError(
            f"out of memory: tried to allocate {format_size(nbytes)}, with "
            f"{format_size(total - used)} of {format_size(total)} free; this "
            f"process holds {format_size(held)} ({format_size(allocator.allocated)} allocated, "
            f"{format_size(allocator.reserved - allocator.allocated)} cached), and others "
            f"{format_size(used - held)}{allowed}",
            code=_OUT_OF_MEMORY_CODES[self.settings.allocator],
            requested_bytes=nbytes,
            free_bytes=total - used,
        )


def join(kind: type[Device], machine: Machine, **options: bool) -> Process:
    """Start a process on a machine, with devices of this kind."""

    def make_device(process: Process, index: int) -> Device:
        device = object.__new__(kind)
        device._attach(process, index)
        return device

    return Process(machine, make_device, **options)


def start_afresh(device: Device) -> None:
    """In a forked child, leave the parent's memory to the parent. Old handles cost nothing."""
    inherited = device.controls
    device._start()
    device.controls.observers = inherited.observers
    device.controls.raw = dict.fromkeys(inherited.raw, 0)
    device.controls.cached = dict.fromkeys(inherited.cached)


def _without(callbacks: tuple[Any, ...], callback: object) -> tuple[Any, ...]:
    return tuple(each for each in callbacks if each is not callback)


def _redeem(live: dict[Any, Any], handle: object, maker: str) -> Any:
    try:
        return live.pop(handle)
    except (KeyError, TypeError):
        raise DeviceError(
            f"{handle!r} was already given back, or did not come from this device's {maker}"
        ) from None
