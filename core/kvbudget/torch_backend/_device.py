"""One device, reached through its torch module."""

import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from typing import Any, ClassVar

import attrs

from kvbudget._capabilities import require
from kvbudget._errors import (
    BackendUnavailableError,
    CapabilityError,
    DeviceError,
    DeviceOutOfMemoryError,
)
from kvbudget._measuring.hooks import calling_first
from kvbudget._records import AllocatorStats, DeviceInfo, MemoryLimits
from kvbudget._units import MiB, checked_bytes, format_size
from kvbudget.protocols import Capability
from kvbudget.torch_backend._driver import RawDriver, give_back, take
from kvbudget.torch_backend._handles import Handle, redeem

ProcessTable = Callable[[], Iterable[tuple[int, int | None]]]

_COUNTERS = (Capability.ALLOCATOR_STATS, Capability.RESERVED)
_NO_STATS = AllocatorStats(
    allocated_bytes=0,
    reserved_bytes=0,
    peak_allocated_bytes=0,
    peak_reserved_bytes=0,
    released_bytes=0,
)
_OPTIONAL_FUNCTIONS = {
    Capability.EMPTY_CACHE: "empty_cache",
    Capability.SYNCHRONIZE: "synchronize",
    Capability.PEAK_RESET: "reset_peak_memory_stats",
}
_SETTINGS_VARIABLE = re.compile(r"PYTORCH_(\w+_)?ALLOC_CONF")
_SEGMENT_STEP_BYTES = 2 * MiB
_EXPANDABLE_STEP_BYTES = 20 * MiB
# A runtime does not promise that the last of its free memory can be allocated.
_UNALLOCATABLE_BYTES = 16 * MiB

# By device, the allocations that ran out of memory without torch counting them.
_own_refusals = Counter[str]()


def first_line(error: BaseException) -> str:
    """Vendors follow the cause with paragraphs of general advice."""
    return str(error).strip().partition("\n")[0]


def _keeps_totals(counter: Mapping[str, int]) -> bool:
    return bool(counter.get("allocated")) or not counter["current"]


class TorchDevice:
    """A device with every capability that its torch module, and the hooks below, allow.

    A subclass sets ``device_type``. All else is optional: ``graph_class`` names the module's graph
    type, ``no_caching_variables`` the settings that switch its allocator off, and
    ``out_of_memory_code`` the runtime's code for exhaustion. A hook that cannot serve raises
    ``CapabilityError``, whose message is then the reason that the capability is missing. Every
    method works from any thread, and leaves that thread's current device as it was.
    """

    device_type: ClassVar[str]
    graph_class: ClassVar[str | None] = None
    no_caching_variables: ClassVar[tuple[str, ...]] = ()
    out_of_memory_code: ClassVar[int | None] = None

    def __init__(self, index: int) -> None:
        self.index = index
        self.runtime = self.load_runtime()
        self._name = f"{self.device_type}:{index}"

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._name}>"

    # Hooks

    @classmethod
    def check_installed(cls) -> None:
        """Raise ``BackendUnavailableError`` for whatever can be seen without importing torch."""
        if find_spec("torch") is None:
            raise BackendUnavailableError("torch is not installed")

    @classmethod
    def load_runtime(cls) -> Any:
        """Import and return the torch module, such as ``torch.cuda``."""
        return getattr(import_module("torch"), cls.device_type)

    def listing(self) -> DeviceInfo:
        """Say what the device is, without creating a context on it."""
        properties = self.runtime.get_device_properties(self.index)
        return DeviceInfo(
            name=properties.name, total_bytes=properties.total_memory, platform=self.device_type
        )

    def open_driver(self) -> RawDriver:
        """Bind the runtime's own malloc and free."""
        raise CapabilityError("torch offers no raw allocation")

    def open_process_table(self) -> ProcessTable:
        """Return a function that lists ``(pid, bytes or None)`` for the device's processes."""
        raise CapabilityError("torch does not report usage by process")

    def error_code(self, error: RuntimeError) -> int | None:
        """Find the vendor's code in an error that torch raised."""
        return getattr(error, "error_code", None)

    # The contract

    def missing_capabilities(self) -> Mapping[Capability, str]:
        return self._missing

    def mem_get_info(self) -> tuple[int, int]:
        with self._selected():
            free, total = self.runtime.mem_get_info(self.index)
        return free, total

    def describe(self) -> DeviceInfo:
        with self._selected():
            return self.listing()

    def identity(self) -> str:
        with self._selected():
            uuid = str(getattr(self.runtime.get_device_properties(self.index), "uuid", ""))
        if not uuid.strip("0-"):
            raise CapabilityError("torch reports no UUID for the device")
        return uuid

    def reserved(self) -> int:
        return self.allocator_stats().reserved_bytes

    def allocator_stats(self) -> AllocatorStats:
        if Capability.ALLOCATOR_STATS in self._missing:
            require(self, Capability.ALLOCATOR_STATS)
        # The flat `memory_stats`, behind `memory_reserved` and the like, costs six times as much.
        try:
            stats = self.runtime.memory_stats_as_nested_dict(self.index)
        except RuntimeError as error:
            raise self._translated(error) from error
        if not stats:
            return attrs.evolve(_NO_STATS, refusals=_own_refusals[self._name])
        allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
        peak_reserved = reserved.get("peak")
        return AllocatorStats(
            allocated_bytes=allocated["current"],
            reserved_bytes=reserved["current"],
            # A pool that the driver keeps has its peaks reset to zero, not to the current level.
            peak_allocated_bytes=max(allocated["peak"], allocated["current"]),
            peak_reserved_bytes=None
            if peak_reserved is None
            else max(peak_reserved, reserved["current"]),
            # Such a pool also leaves its running totals at zero.
            released_bytes=allocated.get("freed") if _keeps_totals(allocated) else None,
            refusals=stats.get("num_ooms", 0) + _own_refusals[self._name],
        )

    def reset_peaks(self) -> None:
        require(self, Capability.PEAK_RESET)
        with self._selected():
            self.runtime.reset_peak_memory_stats(self.index)

    @contextmanager
    def before_reset(self, callback: Callable[[], object]) -> Iterator[None]:
        # Hooking the compiled functions also reaches names that were imported before the block.
        compiled = (
            sys.modules.get(f"{name}._C") for name in ("torch", f"torch_{self.device_type}")
        )
        names = f"_{self.device_type}_resetPeakMemoryStats", "_accelerator_resetPeakStats"
        functions = [(module, name) for module in compiled for name in names]
        with ExitStack() as hooks:
            for owner, name in [*functions, (self.runtime, "reset_peak_memory_stats")]:
                if hasattr(owner, name):
                    hooks.enter_context(calling_first(owner, name, lambda *_: callback()))
            yield

    def memory_limits(self) -> MemoryLimits:
        fraction = 1.0
        with self._selected(), suppress(AttributeError, NotImplementedError):
            if self._allocator_name() != "pluggable":
                fraction = self.runtime.get_per_process_memory_fraction(self.index)
        expandable = re.search(r"expandable_segments\s*:\s*True", self.allocator_settings())
        return MemoryLimits(
            most_reserved_bytes=int(fraction * self._total_bytes) if fraction < 1 else None,
            margin_bytes=_UNALLOCATABLE_BYTES,
            page_bytes=_EXPANDABLE_STEP_BYTES if expandable else _SEGMENT_STEP_BYTES,
        )

    def allocator_settings(self) -> str:
        """Return the text of torch's allocator settings, from the environment and from calls."""
        texts = (text for name, text in os.environ.items() if _SETTINGS_VARIABLE.fullmatch(name))
        last_call = getattr(sys.modules.get("torch._C"), "_accelerator_getAllocatorSettings", str)
        return ",".join([*texts, last_call()])

    def allocate(self, nbytes: int) -> Handle:
        nbytes = checked_bytes(nbytes, "nbytes")
        # Expandable segments would take all free memory, page by page, before giving up.
        if nbytes > self._total_bytes:
            _own_refusals[self._name] += 1
            raise DeviceOutOfMemoryError(
                f"{self._name}: cannot allocate {format_size(nbytes)} on a device of "
                f"{format_size(self._total_bytes)}",
                code=self.out_of_memory_code,
                requested_bytes=nbytes,
            )
        torch = import_module("torch")
        with self._selected(requested_bytes=nbytes):
            tensor = torch.empty(nbytes, dtype=torch.uint8, device=self._name)
        return Handle(f"allocate on {self._name}", tensor)

    def release(self, handle: Handle) -> None:
        redeem(handle, f"allocate on {self._name}")

    def empty_cache(self) -> None:
        require(self, Capability.EMPTY_CACHE)
        with self._selected():
            self.runtime.empty_cache()

    def synchronize(self) -> None:
        require(self, Capability.SYNCHRONIZE)
        with self._selected():
            self.runtime.synchronize(self.index)

    def malloc(self, nbytes: int) -> Handle:
        require(self, Capability.RAW_ALLOCATION)
        nbytes = checked_bytes(nbytes, "nbytes")
        try:
            with self._selected():
                pointer = take(self._driver, nbytes, self._name, self.out_of_memory_code)
        except DeviceOutOfMemoryError:
            _own_refusals[self._name] += 1
            raise
        return Handle(f"malloc on {self._name}", pointer)

    def free(self, handle: Handle) -> None:
        pointer = redeem(handle, f"malloc on {self._name}")
        with self._selected():
            give_back(self._driver, pointer, self._name)

    def process_bytes(self, pids: Collection[int] | None = None) -> int | None:
        if Capability.PROCESS_ACCOUNTING in self._missing:
            return None
        wanted = {os.getpid()} if pids is None else set(pids)
        rows = [(pid, used) for pid, used in self._process_table() if pid in wanted]
        usage = {pid: used for pid, used in rows if used}
        # A container's driver may list host PIDs, a local PID with no bytes, or every process
        # under one PID.
        if not usage or len(usage) != len(rows):
            return None
        return sum(usage.values())

    def capture_graph(self, workload: Callable[[], object]) -> Handle:
        require(self, Capability.GRAPH_CAPTURE)
        capture = ExitStack()
        # After a failed capture, torch would leave the thread on the capture's stream.
        with self.torch_device(), self.runtime.stream(self.runtime.current_stream(self.index)):
            with self._selected():
                graph = self._graph_type()()
                capture.enter_context(self.runtime.graph(graph, stream=self._capture_stream))
            try:
                outputs = workload()  # Not under `_selected`: its errors are the caller's own.
                with self._selected():
                    capture.close()
            except BaseException:
                with suppress(RuntimeError):  # Ending a spoilt capture fails too, hiding the cause.
                    capture.close()
                graph.reset()
                raise
        return Handle(f"capture_graph on {self._name}", (graph, outputs))

    def release_graph(self, handle: Handle) -> None:
        graph, _ = redeem(handle, f"capture_graph on {self._name}")
        with self._selected():
            graph.reset()

    @contextmanager
    def torch_device(self) -> Iterator[str]:
        with self.runtime.device(self.index):
            # torch_npu's guard may only note the device, leaving the runtime on the previous one.
            self.runtime.set_device(self.index)
            yield self._name

    @contextmanager
    def _selected(self, requested_bytes: int | None = None) -> Iterator[None]:
        """Make the device current, and turn torch's errors into ours."""
        try:
            with self.torch_device():
                yield
        except RuntimeError as error:
            raise self._translated(error, requested_bytes) from error

    def _translated(self, error: RuntimeError, requested_bytes: int | None = None) -> DeviceError:
        message, code = f"{self._name}: {first_line(error)}", self.error_code(error)
        # Only the allocator raises torch's own type; a context or a graph gives the code.
        by_code = code is not None and code == self.out_of_memory_code
        if by_code or isinstance(error, import_module("torch").OutOfMemoryError):
            return DeviceOutOfMemoryError(
                message, code=self.out_of_memory_code, requested_bytes=requested_bytes
            )
        return DeviceError(message, code=code)

    @cached_property
    def _missing(self) -> dict[Capability, str]:
        probes: dict[tuple[Capability, ...], Callable[[], object]] = {
            _COUNTERS: self._check_counters,
            (Capability.RAW_ALLOCATION,): lambda: self._driver,
            (Capability.PROCESS_ACCOUNTING,): lambda: self._process_table,
            (Capability.GRAPH_CAPTURE,): self._graph_type,
            (Capability.IDENTITY,): self.identity,
        }
        missing = {
            capability: f"torch.{self.device_type} has no {name}"
            for capability, name in _OPTIONAL_FUNCTIONS.items()
            if not hasattr(self.runtime, name)
        }
        with self._selected():
            for capabilities, probe in probes.items():
                try:
                    probe()
                except CapabilityError as error:
                    missing |= dict.fromkeys(capabilities, str(error))
        # The driver's own pool gives a graph its memory at launch, so capture would seem free.
        if Capability.ALLOCATOR_STATS in missing or self._allocator_name() != "native":
            missing.setdefault(Capability.GRAPH_CAPTURE, "graph pools need torch's own allocator")
        return missing

    def _allocator_name(self) -> str:
        return getattr(self.runtime, "get_allocator_backend", lambda: "native")()

    def _check_counters(self) -> None:
        # Asking a pluggable allocator for its statistics aborts the process in torch_npu.
        if self._allocator_name() == "pluggable":
            raise CapabilityError("a pluggable allocator keeps no statistics")
        for variable in self.no_caching_variables:
            if os.environ.get(variable) == "1":
                raise CapabilityError(f"with {variable}=1 torch's counters stay at zero")
        try:
            self.runtime.memory_stats_as_nested_dict(self.index)
        except (AttributeError, RuntimeError) as error:
            raise CapabilityError(f"torch gives no statistics: {first_line(error)}") from None

    def _graph_type(self) -> Any:
        if self.graph_class is None:
            raise CapabilityError("the backend names no graph class")
        return getattr(self.runtime, self.graph_class)

    @cached_property
    def _capture_stream(self) -> Any:
        # torch's default capture stream belongs to whichever device captured first.
        return self.runtime.Stream(self.index)

    @cached_property
    def _total_bytes(self) -> int:
        return self.mem_get_info()[1]

    @cached_property
    def _driver(self) -> RawDriver:
        return self.open_driver()

    @cached_property
    def _process_table(self) -> ProcessTable:
        return self.open_process_table()
