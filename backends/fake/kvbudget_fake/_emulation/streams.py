"""Streams and events. Work is done as it is queued, so there is never anything to wait for."""

import itertools
import time
from typing import Any

import torch

from kvbudget_fake._emulation.naming import CARRIER, to_carrier
from kvbudget_fake._emulation.reading import warn
from kvbudget_fake._emulation.session import current_session

_POOLED_STREAMS = 32  # torch hands out this many streams of one priority, in turn.
_CARRIER_TYPE_NUMBER = int(torch._C._autograd.DeviceType.Lazy)
_created = itertools.count()


class Event:
    def __init__(self, enable_timing: bool = False, *_: Any, **__: Any) -> None:
        self._timed = enable_timing
        self._recorded_at: float | None = None

    def record(self, stream: Any = None) -> None:
        self._recorded_at = time.perf_counter()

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
        current_session().refuse_while_capturing("waiting for an event")


class Stream(torch.Stream):  # type: ignore[misc]
    """The caching allocator keeps each stream's blocks apart."""

    def __new__(cls, device: Any = None, priority: int = 0, **identity: int) -> Any:
        to_carrier(device, current_session().device_type)
        number = identity.get("stream_id")
        stream = super().__new__(
            cls,
            stream_id=1 + next(_created) % _POOLED_STREAMS if number is None else number,
            device_index=CARRIER.index,
            device_type=_CARRIER_TYPE_NUMBER,
        )
        stream.priority, stream._outer = priority, []
        return stream

    @property
    def device(self) -> Any:
        return current_session().torch_device

    @property
    def cuda_stream(self) -> int:
        return int(self.stream_id)

    npu_stream = cuda_stream

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return current_session().thread.capture is not None

    def wait_event(self, event: Event) -> None:
        pass

    def wait_stream(self, stream: "Stream") -> None:
        pass

    def synchronize(self) -> None:
        current_session().refuse_while_capturing("waiting for a stream")

    def __enter__(self) -> "Stream":
        self._outer.append(current_session().thread.stream_id)
        current_session().thread.stream_id = self.stream_id
        return self

    def __exit__(self, *_: object) -> None:
        current_session().thread.stream_id = self._outer.pop()

    def __repr__(self) -> str:
        return f"<emulated stream {self.stream_id}>"
