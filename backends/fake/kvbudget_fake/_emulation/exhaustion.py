"""The error for running out, worded as torch words it, since libraries know it by its text."""

from typing import Any

import torch

from kvbudget import format_size
from kvbudget_fake._device.device import Device


def out_of_memory(device: Device, ordinal: int, name: str, nbytes: int) -> Any:
    ledger, allocator = device.context.ledger, device.context.allocator
    kind, limit = device.settings.device_type.upper(), allocator.most_reserved
    with ledger.lock:
        free, by_process = ledger.total_bytes - ledger.used_bytes(), ledger.by_process()
    others = "".join(
        f"Process {pid} has {format_size(held)} memory in use. "
        for pid, held in by_process.items()
        if pid and held and pid != device.context.account.pid
    )
    allowed = "" if limit is None else f"{format_size(limit)} allowed; "
    return torch.OutOfMemoryError(
        f"{kind} out of memory. Tried to allocate {format_size(nbytes)}. "
        f"{kind.replace('CUDA', 'GPU')} {ordinal} has a total capacity of "
        f"{format_size(ledger.total_bytes)} of which {format_size(free)} is free. "
        f"{others}{allowed}Of the allocated memory {format_size(allocator.allocated)} is "
        f"allocated by PyTorch, and {format_size(allocator.reserved - allocator.allocated)} is "
        f"reserved by PyTorch but unallocated. The device is emulated: {name}."
    )
