"""``torch.Generator``, ``torch.Stream`` and ``torch.Event``, which serve any device they are given.

A module that is imported during a block may keep these, so outside one they act as torch's own.
"""

from typing import Any

import torch

from kvbudget_fake._emulation import streams
from kvbudget_fake._emulation.generators import DeviceGenerator
from kvbudget_fake._emulation.naming import device_named, parse_device
from kvbudget_fake._emulation.session import open_emulations


def _is_emulated(device: Any) -> bool:
    return bool(open_emulations and (device is None or open_emulations[-1].session_for(device)))


class _StandIn(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, (cls.__base__ or (), getattr(cls, "emulated", ())))


class _GeneratorStandIn(_StandIn, type(torch._C.Generator)):  # type: ignore[misc]
    pass


class Generator(torch._C.Generator, metaclass=_GeneratorStandIn):  # type: ignore[misc]
    def __new__(cls, device: Any = "cpu") -> Any:
        if device is None or not _is_emulated(device):
            return torch._C.Generator(device or "cpu")
        ordinal = device if type(device) is int else parse_device(device)[1]
        return DeviceGenerator(device_named(open_emulations[-1].device_type, ordinal))

    def __init__(self, device: Any = "cpu") -> None:
        pass


class Stream(torch._C.Stream, metaclass=_StandIn):  # type: ignore[misc]
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        device = args[0] if args else kwargs.get("device")
        if len(args) < 3 and "stream_id" not in kwargs and _is_emulated(device):
            return streams.Stream(*args, **kwargs)
        return torch._C.Stream(*args, **kwargs)


class Event(torch._C.Event, metaclass=_StandIn):  # type: ignore[misc]
    emulated = streams.Event

    def __new__(cls, device: Any = None, **options: Any) -> Any:
        return (
            cls.emulated(**options) if _is_emulated(device) else torch._C.Event(device, **options)
        )
