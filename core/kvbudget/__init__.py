"""How much memory is left for an LLM's KV cache, on any accelerator or on none.

PYTEST_DONT_REWRITE, or pytest warns when `kvbudget fit` has imported this package before it.
"""

from kvbudget._budget import Budget, kv_budget
from kvbudget._capabilities import capabilities, require
from kvbudget._errors import (
    BackendUnavailableError,
    CapabilityError,
    DeviceError,
    DeviceOutOfMemoryError,
    InputError,
    InsufficientMemoryError,
    KVBudgetError,
    LockTimeoutError,
    MeasurementError,
    RankError,
    UnsupportedError,
)
from kvbudget._measuring.peaks import watch_peaks
from kvbudget._measuring.profiling import graph_cost, profile
from kvbudget._measuring.readings import snapshot
from kvbudget._profile import Profile
from kvbudget._records import AllocatorStats, DeviceInfo, MemoryLimits, Snapshot
from kvbudget._registry.devices import BackendStatus, list_backends, open_device, use_device
from kvbudget._sharing.ranks import Agreement, agree_on_blocks
from kvbudget._sharing.startup_lock import startup_lock
from kvbudget._units import GiB, KiB, MiB, format_size, parse_size
from kvbudget.protocols import Capability, DeviceMemoryBackend

__version__ = "0.2.0"

__all__ = [
    "Agreement",
    "AllocatorStats",
    "BackendStatus",
    "BackendUnavailableError",
    "Budget",
    "Capability",
    "CapabilityError",
    "DeviceError",
    "DeviceInfo",
    "DeviceMemoryBackend",
    "DeviceOutOfMemoryError",
    "GiB",
    "InputError",
    "InsufficientMemoryError",
    "KVBudgetError",
    "KiB",
    "LockTimeoutError",
    "MeasurementError",
    "MemoryLimits",
    "MiB",
    "Profile",
    "RankError",
    "Snapshot",
    "UnsupportedError",
    "agree_on_blocks",
    "capabilities",
    "format_size",
    "graph_cost",
    "kv_budget",
    "list_backends",
    "open_device",
    "parse_size",
    "profile",
    "require",
    "snapshot",
    "startup_lock",
    "use_device",
    "watch_peaks",
]
