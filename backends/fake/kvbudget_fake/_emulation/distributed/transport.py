"""Carrying what is known of tensors' values between ranks, over a gloo backend.

A *value* is a flat host tensor, which has a stride of zero if one number fills it, or None if it
is unknown. Only small tensors' values take room in a message.
"""

import json
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

Value: TypeAlias = torch.Tensor | None

_LENGTH_BYTES = 8
HEADER_ROOM = 512
"""What a message of one value takes, at most, besides the value."""


def _bytes(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def is_uniform(value: torch.Tensor) -> bool:
    return bool(value.numel() and not value.stride(0))


def pack(label: Any, values: Sequence[Value]) -> torch.Tensor:
    kinds = [
        v if v is None else [str(v.dtype)[len("torch.") :], len(v), is_uniform(v)] for v in values
    ]
    header = json.dumps([label, kinds]).encode()
    parts = [_bytes(len(header).to_bytes(_LENGTH_BYTES, "little") + header)]
    for value in (each for each in values if each is not None):
        stored = value[:1] if is_uniform(value) else value
        parts.append(stored.new_empty(len(stored)).copy_(stored).view(torch.uint8))
    return torch.cat(parts)


def unpack(message: torch.Tensor) -> tuple[Any, list[Value]]:
    start = _LENGTH_BYTES + int.from_bytes(bytes(message[:_LENGTH_BYTES].tolist()), "little")
    label, kinds = json.loads(bytes(message[_LENGTH_BYTES:start].tolist()))
    values: list[Value] = []
    for kind in kinds:
        if kind is None:
            values.append(None)
            continue
        dtype, count, uniform = getattr(torch, kind[0]), kind[1], kind[2]
        stop = start + dtype.itemsize * (1 if uniform else count)
        stored = message[start:stop].clone().view(dtype)
        values.append(stored.as_strided((count,), (0,)) if uniform else stored)
        start = stop
    return label, values


def exchange(
    backend: Any, label: Any, outgoing: Sequence[Sequence[Value]]
) -> list[tuple[Any, list[Value]]]:
    """Send each rank its list of values. Return each rank's label, and what it sent here."""
    messages = [pack(label, values) for values in outgoing]
    sizes = torch.tensor([len(message) for message in messages])
    their_sizes, options = torch.empty_like(sizes), dist.AllToAllOptions()
    backend.alltoall_base(their_sizes, sizes, [], [], options).wait()
    received = torch.empty(int(their_sizes.sum()), dtype=torch.uint8)
    splits = their_sizes.tolist(), sizes.tolist()
    backend.alltoall_base(received, torch.cat(messages), *splits, options).wait()
    return [unpack(message) for message in received.split(splits[0])]
