"""From the devices that vLLM passes around to ours, and its queries about them."""

import sys
from contextlib import suppress
from typing import Any

from kvbudget._capabilities import supports
from kvbudget._errors import CapabilityError, KVBudgetError
from kvbudget._measuring.readings import settle_device
from kvbudget._registry.devices import open_device
from kvbudget._units import MiB
from kvbudget.protocols import Capability

_LEAST_WORTH_RELEASING = 512 * MiB
_PRESSED_BELOW_FREE_SHARE = 0.2


def backend_for(device: Any) -> Any:
    if hasattr(device, "mem_get_info"):
        return device
    if isinstance(device, int):
        device = f"{_torch_accelerator() or 'cuda'}:{device}"
    return open_device(device)


def as_torch_device(backend: Any) -> Any:
    """Give the torch device by which a fork knows ``backend``, or else the backend itself."""
    kind = _torch_accelerator()
    if kind is not None:
        torch = sys.modules["torch"]
        name = f"{kind}:{getattr(backend, 'index', 0)}"
        with suppress(KVBudgetError):
            named = open_device(name)
            # A real device is a new object each time it is opened, and knows its index.
            if named is backend or (type(named) is type(backend) and hasattr(backend, "index")):
                return torch.device(name)
    return backend


def _torch_accelerator() -> str | None:
    torch = sys.modules.get("torch")
    if torch is None or not torch.accelerator.is_available():
        return None
    return str(torch.accelerator.current_accelerator().type)


def device_memory_info(device: Any = None) -> tuple[int, int]:
    """Return free and total bytes. On an integrated GPU, reclaimable page cache counts as free."""
    free, total = backend_for(device).mem_get_info()
    return free, total


def release_device_memory_under_pressure(device: Any) -> bool:
    """Empty a large cache if the device shares a nearly full host's memory. Say whether it did."""
    if getattr(device, "type", None) == "cpu":
        return False
    backend = backend_for(device)
    needs = (Capability.DESCRIPTION, Capability.ALLOCATOR_STATS, Capability.EMPTY_CACHE)
    if not all(supports(backend, need) for need in needs) or not backend.describe().unified_memory:
        return False
    stats, (free, total) = backend.allocator_stats(), backend.mem_get_info()
    cached = stats.reserved_bytes - stats.allocated_bytes
    if cached < _LEAST_WORTH_RELEASING or free > total * _PRESSED_BELOW_FREE_SHARE:
        return False
    settle_device(backend)
    return True


def get_max_shared_memory_bytes(gpu: int = 0) -> int:
    """Return the most shared memory that a kernel's thread block can have."""
    limit = None
    if kind := _torch_accelerator():
        properties = getattr(sys.modules["torch"], kind).get_device_properties(gpu)
        limit = getattr(properties, "shared_memory_per_block_optin", None)
        limit = limit or getattr(properties, "shared_memory_per_block", None)  # ROCm's name.
    if not limit:
        raise CapabilityError("only CUDA and ROCm devices report shared memory per thread block")
    return int(limit)
