"""The names of ``vllm.utils.mem_utils``, on any backend, and a worker's budget logic.

Wherever vLLM takes a torch device, a kvbudget device or its name will also do.
"""

from kvbudget._units import GiB as GiB_bytes
from kvbudget._units import KiB as KiB_bytes
from kvbudget._units import MiB as MiB_bytes
from kvbudget.compat.vllm._devices import (
    device_memory_info,
    get_max_shared_memory_bytes,
    release_device_memory_under_pressure,
)
from kvbudget.compat.vllm._formats import format_gib, format_kib, format_mib
from kvbudget.compat.vllm._profiling import (
    DeviceMemoryProfiler,
    MemoryProfilingResult,
    memory_profiling,
)
from kvbudget.compat.vllm._snapshot import MemorySnapshot
from kvbudget.compat.vllm._tracking import PeakTracker, active_peak_tracker
from kvbudget.compat.vllm._worker import (
    MemoryProfilingError,
    determine_available_memory,
    determine_budget,
)

__all__ = [
    "DeviceMemoryProfiler",
    "GiB_bytes",
    "KiB_bytes",
    "MemoryProfilingError",
    "MemoryProfilingResult",
    "MemorySnapshot",
    "MiB_bytes",
    "PeakTracker",
    "active_peak_tracker",
    "determine_available_memory",
    "determine_budget",
    "device_memory_info",
    "format_gib",
    "format_kib",
    "format_mib",
    "get_max_shared_memory_bytes",
    "memory_profiling",
    "release_device_memory_under_pressure",
]
