"""Graphs and memory pools, which keep their blocks apart from the rest of the cache."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from kvbudget_fake._emulation.evaluation import Step
from kvbudget_fake._emulation.session import Capture, current_session


class MemPool:
    """The pool lives for as long as this object, or a graph that was captured into it."""

    def __init__(self, *_: Any, **__: Any) -> None:
        device = current_session().device
        self.handle = device.create_pool()
        weakref.finalize(self, device.release_pool, self.handle)

    @property
    def id(self) -> "MemPool":
        return self


@contextmanager
def use_mem_pool(pool: MemPool, device: Any = None) -> Iterator[None]:
    thread = current_session().thread
    outer, thread.pool = thread.pool, pool.handle
    try:
        yield
    finally:
        thread.pool = outer


class Graph:
    """``torch.cuda.CUDAGraph`` and ``torch.npu.NPUGraph``."""

    def __init__(self, keep_graph: bool = False) -> None:
        self._pool: MemPool | None = None
        self._steps: list[Step] | None = None

    def capture_begin(self, pool: MemPool | None = None, *_: Any, **__: Any) -> None:
        session = current_session()
        session.refuse_while_capturing("capturing another graph")
        if not session.thread.stream_id:
            raise RuntimeError("Graphs must be captured on a non-default stream.")
        self._pool = pool or MemPool()
        session.capture = Capture(pool=self._pool.handle)

    def capture_end(self) -> None:
        session = current_session()
        if session.capture is None:
            raise RuntimeError("capture_end was called without capture_begin")
        self._steps, session.capture = session.capture.steps, None

    def replay(self) -> None:
        if self._steps is None:
            raise RuntimeError("Called replay without a preceding successful capture.")
        with torch._C.DisableTorchFunction():
            for step in self._steps:
                step.run()

    def pool(self) -> MemPool | None:
        return self._pool

    def instantiate(self) -> None:
        pass

    def reset(self) -> None:
        self._pool = self._steps = None
