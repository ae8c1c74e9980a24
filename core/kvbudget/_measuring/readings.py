"""Taking one reading."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from kvbudget._capabilities import supports
from kvbudget._errors import InputError
from kvbudget._records import Snapshot
from kvbudget.protocols import Capability, Device

thorough = ContextVar("thorough", default=True)


def snapshot(device: Device, *, settle: bool = True, own_usage: bool = True) -> Snapshot:
    """Read the device.

    First collect garbage, wait for queued work and empty the allocator's cache, unless ``settle``
    is false. ``own_usage=False`` skips the driver's queries for this process's usage and for the
    device's identity. Both are slow, and a baseline needs both.
    """
    capable: Any = device
    if not hasattr(device, "mem_get_info"):
        raise InputError(f"{device!r} is not a device; open one with kvbudget.open_device(name)")
    if settle:
        settle_device(device)
    free, total = device.mem_get_info()
    process = identity = None
    if own_usage:
        identity = _identity(device)
        if supports(device, Capability.PROCESS_ACCOUNTING):
            process = capable.process_bytes()
    if supports(device, Capability.ALLOCATOR_STATS):
        stats = capable.allocator_stats()
        reserved = stats.reserved_bytes
    else:
        stats = None
        reserved = capable.reserved() if supports(device, Capability.RESERVED) else None
    if process is not None and process < (reserved or 0):
        process = None  # In a container the driver may charge this process nothing.
    return Snapshot(
        free_bytes=free,
        total_bytes=total,
        reserved_bytes=reserved,
        allocated_bytes=stats and stats.allocated_bytes,
        peak_allocated_bytes=stats and stats.peak_allocated_bytes,
        peak_reserved_bytes=stats and stats.peak_reserved_bytes,
        process_bytes=process,
        released_bytes=stats and stats.released_bytes,
        identity=identity,
    )


def _identity(device: Any) -> str | None:
    """Without a name that every process shares, torch's tells this process's devices apart."""
    if supports(device, Capability.IDENTITY):
        return str(device.identity())
    if supports(device, Capability.TORCH) and not supports(device, Capability.SIMULATED):
        with device.torch_device() as name:
            return str(name)
    return None


@contextmanager
def without_collecting() -> Iterator[None]:
    """Collect neither garbage nor the device's events, for a workload that needs neither.

    It must release memory only by call, not run out, and keep what it takes outside the allocator.
    """
    token = thorough.set(False)
    try:
        yield
    finally:
        thorough.reset(token)


def settle_device(device: Any) -> None:
    if thorough.get():
        gc.collect()  # Tensors in reference cycles, such as a loader's, still hold device memory.
    if supports(device, Capability.SYNCHRONIZE):
        device.synchronize()
    if supports(device, Capability.EMPTY_CACHE):
        device.empty_cache()
