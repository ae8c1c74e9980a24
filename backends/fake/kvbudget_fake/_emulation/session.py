"""The state of one ``emulate`` block, and its way to the fake's allocator."""

import threading
from typing import TYPE_CHECKING, Any

import attrs
import torch

from kvbudget import DeviceOutOfMemoryError, UnsupportedError, format_size
from kvbudget_fake._emulation.evaluation import Step
from kvbudget_fake._emulation.naming import device_named

if TYPE_CHECKING:
    from kvbudget_fake._device import FakeDevice

_UNNAMED_CARD = (8, 0)
# Multiprocessors and threads on each, for T4, A100, RTX 3090, L40S, H100, B200 and RTX PRO 6000.
_MULTIPROCESSORS = {
    (7, 5): (40, 1024),
    (8, 0): (108, 2048),
    (8, 6): (82, 1536),
    (8, 9): (142, 1536),
    (9, 0): (132, 2048),
    (10, 0): (148, 2048),
    (12, 0): (188, 1536),
}


@attrs.frozen(kw_only=True, eq=False)
class Capture:
    """A graph being captured: its kernels are noted, not run."""

    pool: Any
    steps: list[Step] = attrs.field(factory=list)


class _ThreadState(threading.local):
    stream_id = 0
    pool: Any = None


class Session:
    def __init__(self, device: "FakeDevice") -> None:
        self.device = device
        self.info = device.settings.description()
        self.device_type = "npu" if self.info.platform == "ascend" else "cuda"
        self.torch_device = device_named(self.device_type, 0)
        self.compute_capability = self.info.compute_capability or _UNNAMED_CARD
        self.multiprocessors = _MULTIPROCESSORS.get(
            self.compute_capability, _MULTIPROCESSORS[_UNNAMED_CARD]
        )
        self.generator = torch._C.Generator()
        self.thread = _ThreadState()
        self.capture: Capture | None = None
        self.workspaces: dict[tuple[int | None, int], Any] = {}

    def allocate(self, nbytes: int, stream_id: int | None = None) -> Any:
        if not nbytes:
            return None
        stream = self.thread.stream_id if stream_id is None else stream_id
        pool = self.capture.pool if self.capture else self.thread.pool
        try:
            return self.device.allocate(nbytes, stream=stream, pool=pool)
        except DeviceOutOfMemoryError:
            raise torch.OutOfMemoryError(self._exhaustion(nbytes)) from None

    def release(self, handle: Any) -> None:
        if handle is not None:
            self.device.release(handle)

    def release_workspaces(self, stream_id: int | None = None) -> None:
        for user in list(self.workspaces):
            if stream_id in (None, user[1]):
                self.release(self.workspaces.pop(user))

    def refuse_while_capturing(self, action: str) -> None:
        if self.capture is not None:
            raise RuntimeError(f"operation not permitted when stream is capturing: {action}")

    def _exhaustion(self, nbytes: int) -> str:
        """Worded as torch words it, since libraries recognise the error by its text."""
        (free, total), stats = self.device.mem_get_info(), self.device.allocator_stats()
        name = self.device_type.upper()
        return (
            f"{name} out of memory. Tried to allocate {format_size(nbytes)}. "
            f"{name.replace('CUDA', 'GPU')} 0 has a total capacity of {format_size(total)} of "
            f"which {format_size(free)} is free. Of the allocated memory "
            f"{format_size(stats.allocated_bytes)} is allocated by PyTorch, and "
            f"{format_size(stats.reserved_bytes - stats.allocated_bytes)} is reserved by PyTorch "
            f"but unallocated. The device is emulated: {self.info.name}."
        )


open_sessions: list[Session] = []


def current_session() -> Session:
    if not open_sessions:
        raise UnsupportedError("an emulated tensor was used after its `emulate` block had ended")
    return open_sessions[-1]
