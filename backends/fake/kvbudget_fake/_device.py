"""The fake device: one process's view of a card."""

import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import attrs

from kvbudget import (
    AllocatorStats,
    Capability,
    DeviceError,
    DeviceInfo,
    DeviceOutOfMemoryError,
    format_size,
)
from kvbudget_fake._allocator.blocks import Block
from kvbudget_fake._allocator.caching import CachingAllocator, PoolSet
from kvbudget_fake._allocator.pools import round_up
from kvbudget_fake._allocator.statistics import Statistics
from kvbudget_fake._events import Event, Kind, observer_makers
from kvbudget_fake._faults import Faults
from kvbudget_fake._ledger import Account, Ledger
from kvbudget_fake._settings import Settings, TieBreak, Variant, whole_bytes

_OUT_OF_MEMORY_CODES = {"cuda": 2, "ascend": 207001}


@attrs.define(eq=False)
class Allocation:
    """``nbytes`` is what was asked for."""

    address: int
    nbytes: int


@attrs.frozen(eq=False)
class Graph:
    pool: PoolSet
    driver_memory: Allocation
    outputs: object


class FakeDevice:
    """A card with a driver and PyTorch's caching allocator, as one process sees it.

    ``allocator`` chooses torch 2.14's rules or torch_npu's, and ``tie_break`` overrides how they
    choose between equal free blocks. Each process pays ``context_bytes``, and each graph
    ``graph_bytes`` of driver memory. Raw allocations are rounded up to ``page_bytes``. ``without``
    names capabilities to switch off, and ``info`` says what card this stands for.
    """

    def __init__(
        self,
        total_bytes: int,
        *,
        allocator: Variant = "cuda",
        context_bytes: int = 0,
        expandable_segments: bool = False,
        max_split_size_bytes: int | None = None,
        tie_break: TieBreak | None = None,
        page_bytes: int = 1,
        graph_bytes: int = 0,
        process_accounting: bool = True,
        without: Iterable[str] = (),
        info: DeviceInfo | None = None,
    ) -> None:
        settings = Settings(
            total_bytes=total_bytes,
            allocator=allocator,
            context_bytes=context_bytes,
            expandable_segments=expandable_segments,
            max_split_size_bytes=max_split_size_bytes,
            tie_break=tie_break,
            page_bytes=page_bytes,
            graph_bytes=graph_bytes,
            process_accounting=process_accounting,
            without=without,
            info=info,
        )
        self._start_process(settings, Ledger(settings.total_bytes))

    def _start_process(self, settings: Settings, ledger: Ledger) -> None:
        self.settings = settings
        self._ledger = ledger
        self._turns = ledger.turns
        self._account = Account(ledger, descending_addresses=settings.descending_addresses)
        self._allocator = CachingAllocator(self._account, settings.allocator_rules())
        self._faults = Faults(settings.missing_capabilities())
        self._raw: dict[Allocation, int] = {}
        self._cached: dict[Allocation, Block | None] = {}
        self._graphs: dict[Graph, None] = {}
        self._captures: dict[int, PoolSet] = {}
        self._observers = tuple(make(settings, ledger) for make in observer_makers)
        self._statistics: Statistics | None = None
        self._torch_session: Any = None  # What emulated torch keeps between blocks.
        if not self._account.take(settings.context_bytes):
            raise self._refusal(settings.context_bytes)

    def __repr__(self) -> str:
        return f"<FakeDevice {self.settings.description().name}>"

    def missing_capabilities(self) -> dict[Capability, str]:
        return self.settings.missing_capabilities()

    def declared_capabilities(self) -> frozenset[Capability]:
        return frozenset({Capability.SIMULATED, Capability.OBSERVATION})

    def describe(self) -> DeviceInfo:
        with self._turns:
            self._faults.check("describe")
            self._tell("reading")
            return self.settings.description()

    def identity(self) -> str:
        """Fakes of the same card count as one device, in whichever process."""
        self._faults.check("identity")
        return f"fake {self.settings.description().name}"

    def mem_get_info(self) -> tuple[int, int]:
        with self._turns:
            self._faults.check("mem_get_info")
            self._tell("reading")
            return self._ledger.free_bytes, self._ledger.total_bytes

    def process_bytes(self, pids: Collection[int] | None = None) -> int | None:
        with self._turns:
            self._faults.check("process_bytes")
            return self._account.held_bytes if pids is None or os.getpid() in pids else None

    def synchronize(self) -> None:
        self._faults.check("synchronize")

    def malloc(self, nbytes: int) -> Allocation:
        with self._turns:
            self._faults.check("malloc")
            return self._malloc(whole_bytes(nbytes))

    def free(self, handle: Allocation) -> None:
        with self._turns as interrupting:
            if interrupting:
                return self._turns.postpone(lambda: self.free(handle))
            self._faults.check("free")
            return self._free(handle)

    def allocate(self, nbytes: int, *, stream: int = 0, pool: PoolSet | None = None) -> Allocation:
        """Allocate through the cache. Streams and private pools never share blocks."""
        if type(nbytes) is not int or nbytes < 0:
            nbytes = whole_bytes(nbytes)
        with self._turns:
            self._faults.check("allocate")
            if pool is not None:
                self._require_open(pool)
            elif self._captures:
                pool = self._captures.get(threading.get_ident())
            block = self._allocator.allocate(nbytes, stream, pool) if nbytes else None
            if block is None and nbytes:
                raise self._refusal(nbytes)
            handle = Allocation(block.address if block else 0, nbytes)
            self._cached[handle] = block
            if self._statistics and block:
                self._statistics.count(block, nbytes, 1)
            if self._observers:
                self._tell("allocate", nbytes=nbytes, handle=handle, stream=stream, pool=pool)
            return handle

    def release(self, handle: Allocation) -> None:
        with self._turns as interrupting:
            if interrupting:
                self._turns.postpone(lambda: self.release(handle))
                return
            self._faults.check("release")
            if block := _redeem(self._cached, handle, "allocate"):
                if self._statistics:
                    self._statistics.count(block, handle.nbytes, -1)
                self._allocator.release(block)
            if self._observers:
                self._tell("release", nbytes=handle.nbytes, handle=handle)

    def empty_cache(self) -> None:
        with self._turns as interrupting:
            if interrupting:
                return self._turns.postpone(self.empty_cache)
            self._faults.check("empty_cache")
            return self._empty_cache()

    def allocated(self) -> int:
        """Return what live blocks take, rounding included."""
        with self._turns:
            self._faults.check("allocated")
            return self._allocator.allocated

    def reserved(self) -> int:
        with self._turns:
            self._faults.check("reserved")
            return self._allocator.reserved

    def allocator_stats(self) -> AllocatorStats:
        with self._turns:
            self._faults.check("allocator_stats")
            return AllocatorStats(
                allocated_bytes=self._allocator.allocated,
                reserved_bytes=self._allocator.reserved,
                peak_allocated_bytes=self._allocator.peak_allocated,
                peak_reserved_bytes=self._allocator.peak_reserved,
            )

    def statistics(self) -> dict[str, Any]:
        """Return torch's ``memory_stats_as_nested_dict``.

        Totals, and peaks other than those of ``allocator_stats``, count from the first call.
        """
        with self._turns:
            self._faults.check("allocator_stats")
            if self._statistics is None:
                live = [(block, each.nbytes) for each, block in self._cached.items() if block]
                self._statistics = Statistics(self._allocator, live)
            return self._statistics.nested()

    def reset_peaks(self) -> None:
        with self._turns:
            self._faults.check("reset_peaks")
            self._allocator.reset_peaks()
            if self._statistics:
                self._statistics.reset_peaks()

    def create_pool(self) -> PoolSet:
        """Make a private pool, whose memory ``empty_cache`` leaves until ``release_pool``."""
        with self._turns:
            pool = self._allocator.open_private()
            self._tell("create_pool", pool=pool)
            return pool

    def release_pool(self, pool: PoolSet) -> None:
        with self._turns as interrupting:
            if interrupting:
                return self._turns.postpone(lambda: self.release_pool(pool))
            self._require_open(pool)
            self._allocator.abandon(pool)
            return self._tell("release_pool", pool=pool)

    def capture_graph(self, workload: Callable[[], object]) -> Graph:
        """Empty the cache, as torch does, and run ``workload`` with a private pool."""
        thread = threading.get_ident()
        with self._turns:
            self._faults.check("capture_graph")
            if thread in self._captures:
                raise DeviceError("a graph cannot be captured while another is being captured")
            self._empty_cache()
            pool = self._captures[thread] = self.create_pool()
        try:
            outputs = workload()
            with self._turns:
                graph = Graph(pool, self._malloc(self.settings.graph_bytes), outputs)
                self._graphs[graph] = None
                return graph
        except BaseException:
            self.release_pool(pool)
            raise
        finally:
            del self._captures[thread]

    def release_graph(self, handle: Graph) -> None:
        with self._turns:
            self._faults.check("release_graph")
            _redeem(self._graphs, handle, "capture_graph")
            self._free(handle.driver_memory)
            self.release_pool(handle.pool)

    def neighbour(self) -> Self:
        """Start another process on the same card, with a context and an allocator of its own."""
        other = object.__new__(type(self))
        with self._turns:
            other._start_process(self.settings, self._ledger)
        return other

    def close(self) -> None:
        """End this process: the driver takes back all that it holds, and later calls fail."""
        with self._turns:
            self._faults.closed = True
            self._account.give_back(self._account.held_bytes)
            self._tell("close")

    def inject_fault(
        self, method: str, error: BaseException | None = None, *, after: int = 0
    ) -> None:
        """Make one call of ``method`` raise, a ``DeviceError`` by default, once ``after`` pass."""
        with self._turns:
            self._faults.inject(method, error, after)

    @contextmanager
    def observe(self, callback: Callable[[Event], object]) -> Iterator[None]:
        """Tell ``callback`` of each of this process's calls. It may read the device."""
        with self._turns:
            self._observers += (callback,)
        try:
            yield
        finally:
            with self._turns:
                self._observers = tuple(each for each in self._observers if each is not callback)

    @contextmanager
    def torch_device(self) -> Iterator[str]:
        from kvbudget_fake._emulation import emulate

        self._faults.check("torch_device")
        with emulate(self):
            yield "npu:0" if self.settings.description().platform == "ascend" else "cuda:0"

    def rehearsal(self) -> Any:
        """Give ``kvbudget fit`` the means to record and replay a command on a card like this."""
        from kvbudget_fake._fitting.rehearsal import Rehearsal

        return Rehearsal(self.settings)

    def _malloc(self, nbytes: int) -> Allocation:
        charge = round_up(nbytes, self.settings.page_bytes)
        if not self._account.take(charge):
            raise self._refusal(nbytes)
        handle = Allocation(self._account.addresses(charge) if charge else 0, nbytes)
        self._raw[handle] = charge
        self._tell("malloc", nbytes=nbytes, handle=handle)
        return handle

    def _free(self, handle: Allocation) -> None:
        self._account.give_back(_redeem(self._raw, handle, "malloc"))
        self._tell("free", nbytes=handle.nbytes, handle=handle)

    def _empty_cache(self) -> None:
        self._allocator.empty_cache()
        self._tell("empty_cache")

    def _require_open(self, pool: PoolSet) -> None:
        if not self._allocator.is_open(pool):
            raise DeviceError("the pool was released, or belongs to another process or card")

    def _tell(self, kind: Kind, **details: Any) -> None:
        for observer in self._observers:
            observer(Event(kind=kind, **details))

    def _refusal(self, nbytes: int) -> DeviceOutOfMemoryError:
        self._tell("refusal", nbytes=nbytes)
        ledger, allocator, held = self._ledger, self._allocator, self._account.held_bytes
        return DeviceOutOfMemoryError(
            f"out of memory: tried to allocate {format_size(nbytes)}, with "
            f"{format_size(ledger.free_bytes)} of {format_size(ledger.total_bytes)} free; this "
            f"process holds {format_size(held)} ({format_size(allocator.allocated)} allocated, "
            f"{format_size(allocator.reserved - allocator.allocated)} cached), and others "
            f"{format_size(ledger.used_bytes - held)}",
            code=_OUT_OF_MEMORY_CODES[self.settings.allocator],
            requested_bytes=nbytes,
            free_bytes=ledger.free_bytes,
        )


def _redeem(live: dict[Any, Any], handle: object, maker: str) -> Any:
    try:
        return live.pop(handle)
    except (KeyError, TypeError):
        raise DeviceError(
            f"{handle!r} was already given back, or did not come from this device's {maker}"
        ) from None
