"""The plugin contract. A device needs only ``mem_get_info``; the rest are capabilities.

Sizes are bytes. Failures are ``DeviceError``, and ``DeviceOutOfMemoryError`` for exhaustion.
A released protocol never gains a member. Ask ``kvbudget.capabilities`` what a device can do.
"""

import enum
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

from kvbudget._records import AllocatorStats, DeviceInfo, MemoryLimits

__all__ = [
    "AllocatorStatistics",
    "Backend",
    "CacheEmptying",
    "CachedAllocation",
    "Capability",
    "DeclaredCapabilities",
    "Description",
    "Device",
    "DeviceMemoryBackend",
    "GraphCapture",
    "Identity",
    "LimitedDevice",
    "Limits",
    "Observation",
    "ProcessAccounting",
    "RawAllocation",
    "ReservedMemory",
    "ResetNotice",
    "Synchronization",
    "TorchAccess",
]


class Device(Protocol):
    def mem_get_info(self) -> tuple[int, int]:
        """Return ``(free, total)`` for the whole device, as its runtime reports them."""


class ReservedMemory(Protocol):
    def reserved(self) -> int:
        """Return what this process's caching allocator holds, in use or not."""


class RawAllocation(Protocol):
    def malloc(self, nbytes: int, /) -> Any:
        """Take memory straight from the driver, bypassing any cache, and return a handle."""

    def free(self, handle: Any, /) -> None:
        """Give back what ``malloc`` took. A double or foreign free is a ``DeviceError``."""


class DeviceMemoryBackend(Device, ReservedMemory, RawAllocation, Protocol):
    """The usual device: free and total memory, a caching allocator's size, and raw allocation."""


class AllocatorStatistics(Protocol):
    def allocator_stats(self) -> AllocatorStats:
        """Return the counters, all read at one moment."""

    def reset_peaks(self) -> None:
        """Set each peak to its counter's current value.

        This is the ``peak_reset`` capability. Leave it out where the peak cannot be reset.
        """


class ResetNotice(Protocol):
    def before_reset(self, callback: Callable[[], object], /) -> AbstractContextManager[None]:
        """Enter a block in which ``callback`` runs just before any code resets the peaks."""


class Limits(Protocol):
    def memory_limits(self) -> MemoryLimits:
        """Say what, at this moment, keeps the process from allocating all that is free."""


class CachedAllocation(Protocol):
    def allocate(self, nbytes: int, /) -> Any:
        """Allocate through the cache, as a tensor would, and return a handle."""

    def release(self, handle: Any, /) -> None:
        """Return what ``allocate`` took to the cache."""


class CacheEmptying(Protocol):
    def empty_cache(self) -> None:
        """Give the cache's unused memory back to the driver. Called before each reading."""


class Synchronization(Protocol):
    def synchronize(self) -> None:
        """Wait for queued work. Called before each reading."""


class ProcessAccounting(Protocol):
    def process_bytes(self, pids: Collection[int] | None = None) -> int | None:
        """Return what the driver charges to this process, or to ``pids`` together.

        Return None, never zero, when the driver does not say.
        """


class GraphCapture(Protocol):
    def capture_graph(self, workload: Callable[[], object], /) -> Any:
        """Capture ``workload`` as a graph with a private pool, and return a handle."""

    def release_graph(self, handle: Any, /) -> None:
        """Destroy a graph, so that emptying the cache can return its pool."""


class Identity(Protocol):
    def identity(self) -> str:
        """Name the physical device, alike in every process whatever its index there."""


class Description(Protocol):
    def describe(self) -> DeviceInfo:
        """Say what the device is."""


class TorchAccess(Protocol):
    def torch_device(self) -> AbstractContextManager[str]:
        """Enter a block in which torch code can use the device, under the name yielded."""


class Observation(Protocol):
    def observe(self, callback: Callable[[Any], object], /) -> AbstractContextManager[None]:
        """Enter a block in which ``callback`` gets an event after each of this process's calls.

        An event has ``nbytes`` and a ``kind``. The kinds ``"allocate"``, ``"release"``,
        ``"malloc"`` and ``"free"`` also have the ``handle``. ``"refusal"`` is a call that ran out
        of memory, and ``"reading"`` or ``"close"`` one that changed no memory of this process.
        The device must also declare the capability.
        """


class Capability(enum.StrEnum):
    """One optional protocol."""

    RESERVED = "reserved"
    RAW_ALLOCATION = "raw_allocation"
    ALLOCATOR_STATS = "allocator_stats"
    PEAK_RESET = "peak_reset"
    RESET_NOTICE = "reset_notice"
    LIMITS = "limits"
    CACHED_ALLOCATION = "cached_allocation"
    EMPTY_CACHE = "empty_cache"
    SYNCHRONIZE = "synchronize"
    PROCESS_ACCOUNTING = "process_accounting"
    GRAPH_CAPTURE = "graph_capture"
    IDENTITY = "identity"
    DESCRIPTION = "description"
    TORCH = "torch"
    OBSERVATION = "observation"
    RECORDING = "recording"
    SIMULATED = "simulated"


class DeclaredCapabilities(Protocol):
    def declared_capabilities(self) -> Collection[Capability]:
        """Name the capabilities that methods alone do not show: simulated and observation."""


class LimitedDevice(Protocol):
    def missing_capabilities(self) -> Mapping[Capability, str]:
        """Say which of the class's methods do not work on this device, and why. Keep it cheap."""


class Backend(Protocol):
    """What an entry point in ``kvbudget.backends.v1`` names.

    Both methods raise ``BackendUnavailableError`` with the reason when the backend cannot run.
    Three members are optional: ``detectable = False`` keeps it from being picked unasked,
    ``aliases`` lists other names that open it, and ``cards()`` gives its ``kvbudget.cards.Card``
    records. An entry point may instead name something with ``cards()`` alone, or a device class
    that takes no arguments, which becomes a backend with one device.
    """

    def devices(self) -> Mapping[str, DeviceInfo]:
        """List the devices by selector, leaving no context on any of them."""

    def open(self, selector: str, /) -> Device:
        """Open a device. The selector is the text after the colon; empty means the current one."""
