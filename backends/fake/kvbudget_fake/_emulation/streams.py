"""Streams and events. Work is done as it is queued, so there is never anything to wait for."""

import itertools
import time
from typing import Any

import torch

from kvbudget_fake._device.notices import warn
from kvbudget_fake._emulation.session import current_emulation

_POOLED_STREAMS = 32  # torch hands out this many streams of one priority, in turn.
_CARRIER_TYPE_NUMBER = int(torch._C._autograd.DeviceType.Lazy)


class Event:
    def __init__(self, enable_timing: bool = False, *_: Any, **__: Any) -> None:
        self._timed = enable_timing
        self._recorded_at: float | None = None
        self.device: Any = None

    @property
    def cuda_event(self) -> int:
        return 0 if self._recorded_at is None else id(self)

    npu_event = event_id = cuda_event

    def record(self, stream: Any = None) -> None:
        device = current_emulation().session().torch_device if stream is None else stream.device
        if self.device not in (None, device):
            raise RuntimeError(
                f"Event device {self.device} does not match recording stream's device {device}."
            )
        self.device, self._recorded_at = device, time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        if not (self._timed and end_event._timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._recorded_at is None or end_event._recorded_at is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        warn("an event's time is the host's, and says nothing of a GPU's speed")
        return (end_event._recorded_at - self._recorded_at) * 1000

    def query(self) -> bool:
        return True

    def wait(self, stream: Any = None) -> None:
        pass

    def synchronize(self) -> None:
        current_emulation().refuse_while_capturing("waiting for an event")


class Stream(torch.Stream):  # type: ignore[misc]
    """The caching allocator keeps each stream's blocks apart."""

    _created = itertools.count()

    def __new__(cls, device: Any = None, priority: int = 0, **identity: int) -> Any:
        emulation = current_emulation()
        device = identity.get("device_index", -1) if device is None else device
        session = (
            emulation.session(device) if type(device) is int else emulation.session_for(device)
        )
        if session is None:
            raise ValueError(f"Expected a {emulation.device_type} device, but got: {device}")
        number = identity.get("stream_id", identity.get("stream_ptr"))
        stream = super().__new__(
            cls,
            stream_id=1 + next(cls._created) % _POOLED_STREAMS if number is None else number,
            device_index=session.ordinal,
            device_type=_CARRIER_TYPE_NUMBER,
        )
        stream.priority, stream._session, stream._outer = priority, session, []
        return stream

    @property
    def device(self) -> Any:
        return self._session.torch_device

    @property
    def cuda_stream(self) -> int:
        return int(self.stream_id)

    npu_stream = native_handle = cuda_stream

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.cuda_stream

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return current_emulation().thread.capture is not None

    def wait_event(self, event: Event) -> None:
        pass

    def wait_stream(self, stream: "Stream") -> None:
        pass

    def synchronize(self) -> None:
        current_emulation().refuse_while_capturing("waiting for a stream")

    def __enter__(self) -> "Stream":
        emulation = current_emulation()
        thread = emulation.session(self.device_index).thread
        self._outer.append((thread, thread.stream_id, emulation.runtime.select(self.device_index)))
        thread.stream_id = self.stream_id
        return self

    def __exit__(self, *_: object) -> None:
        thread, stream_id, ordinal = self._outer.pop()
        thread.stream_id = stream_id
        current_emulation().runtime.select(ordinal)

    def __repr__(self) -> str:
        return f"<emulated stream {self.stream_id} of {self.device}>"
