"""Graphs and memory pools, which keep their blocks apart from the rest of the cache."""

import itertools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from kvbudget import DeviceError, DeviceOutOfMemoryError, UnsupportedError
from kvbudget_fake._emulation.session import Capture, Session, current_emulation

PoolId = tuple[int, int]
_pool_numbers = itertools.count(1)


def new_pool_id() -> PoolId:
    return 0, next(_pool_numbers)


def _undo_when_gone(owner: object, undo: Any, handle: object) -> Any:
    def finish() -> None:
        with suppress(DeviceError):  # A closed fake has taken everything back already.
            undo(handle)

    return weakref.finalize(owner, finish)


class _SharedPool:
    """It lives as long as a graph or a ``MemPool`` uses it. Its id alone does not keep it."""

    def __init__(self, session: Session, pool_id: PoolId) -> None:
        self.id, self.handle = pool_id, session.device.create_pool()
        self.handle.id = pool_id
        session.pools[pool_id] = self
        _undo_when_gone(self, session.device.release_pool, self.handle)


class MemPool:
    def __init__(self, allocator: Any = None, *options: Any, **named: Any) -> None:
        if allocator or any(options) or any(named.values()):
            raise UnsupportedError("a MemPool is emulated only with its default arguments")
        self.id = new_pool_id()
        self._pools: dict[Session, _SharedPool] = {}

    def on(self, session: Session) -> Any:
        if session not in self._pools:
            self._pools[session] = session.pools.get(self.id) or _SharedPool(session, self.id)
        return self._pools[session].handle

    def snapshot(self, *_: Any, **__: Any) -> Any:
        return torch.cuda.memory_snapshot(self.id)


@contextmanager
def use_mem_pool(pool: MemPool, device: Any = None) -> Iterator[None]:
    session = current_emulation().session_for(device) or current_emulation().session()
    thread = session.thread
    outer, thread.pool = thread.pool, pool.on(session)
    try:
        yield
    finally:
        thread.pool = outer


class Graph:
    """``torch.cuda.CUDAGraph`` and ``torch.npu.NPUGraph``."""

    def __init__(self, keep_graph: bool = False, **_: Any) -> None:
        self._pool: _SharedPool | None = None
        self._steps: list[Callable[[], object]] | None = None
        self._free_driver_memory: Any = lambda: None

    def capture_begin(self, pool: PoolId | None = None, *_: Any, **__: Any) -> None:
        emulation = current_emulation()
        emulation.refuse_while_capturing("capturing another graph")
        session = emulation.session()
        if not session.thread.stream_id:
            raise RuntimeError("Graphs must be captured on a non-default stream.")
        if self._steps is not None:
            raise RuntimeError("This graph instance already owns a captured graph; reset it first.")
        pool_id = pool or new_pool_id()
        self._pool = session.pools.get(pool_id) or _SharedPool(session, pool_id)
        emulation.thread.capture = Capture(ordinal=session.ordinal, pool=self._pool.handle)

    def capture_end(self) -> None:
        emulation = current_emulation()
        if (capture := emulation.thread.capture) is None:
            raise RuntimeError("capture_end was called without capture_begin")
        self._steps, emulation.thread.capture = capture.steps, None
        session = emulation.session(capture.ordinal)
        if nbytes := session.device.settings.graph_bytes:
            try:
                handle = session.device.malloc(nbytes)
            except DeviceOutOfMemoryError:
                raise session.exhaustion(nbytes) from None
            self._free_driver_memory = _undo_when_gone(self, session.device.free, handle)

    def replay(self) -> None:
        if self._steps is None:
            raise RuntimeError("Called replay without a preceding successful capture.")
        current_emulation().refuse_while_capturing("replaying a graph")
        with torch._C.DisableTorchFunction():
            for step in self._steps:
                step()

    def pool(self) -> PoolId:
        if self._pool is None:
            raise RuntimeError("Called pool without a preceding successful capture.")
        return self._pool.id

    def instantiate(self) -> None:
        pass

    def register_generator_state(self, generator: Any) -> None:
        pass

    def reset(self) -> None:
        self._free_driver_memory()
        self._pool = self._steps = None


class AcceleratorGraph(Graph):
    """``torch.accelerator.Graph``, which is given its pool at the start and is its own context."""

    def __init__(self, keep_graph: bool = False, *, pool: PoolId | None = None, **_: Any) -> None:
        super().__init__()
        self._pool_id = pool

    def capture_begin(self, *_: Any, **__: Any) -> None:
        super().capture_begin(self._pool_id)

    def __enter__(self) -> None:
        torch.accelerator.synchronize()
        torch.accelerator.empty_cache()
        self.capture_begin()

    def __exit__(self, *_: object) -> None:
        self.capture_end()
