"""Entering and leaving an emulation: everything that is changed in torch, and its undoing."""

import concurrent.futures.thread
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from kvbudget import UnsupportedError
from kvbudget_fake._device.notices import warn
from kvbudget_fake._emulation import (
    autocast,
    custom,
    default_device,
    foreign,
    generic_types,
    ipc,
    kernels,
    mode,
    moving,
    npu,
    subclasses,
    torch_cuda,
)
from kvbudget_fake._emulation.compiling import inductor, tracing
from kvbudget_fake._emulation.distributed import groups, symmetric_memory
from kvbudget_fake._emulation.runtime import Runtime
from kvbudget_fake._emulation.session import Emulation, open_emulations
from kvbudget_fake._emulation.triton import launching as triton
from kvbudget_fake._imports import on_import, patched


class _Installation:
    """torch is changed for the whole process, and answers for the newest open block's cards."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._blocks: dict[object, tuple[Emulation, threading.Thread]] = {}
        self._shared, self._own = ExitStack(), ExitStack()

    def open(self, block: object, emulation: Emulation) -> None:
        here = threading.current_thread()
        with self._lock:
            for other, thread in self._blocks.values():
                if other is not emulation and thread not in (here, threading.main_thread()):
                    raise UnsupportedError(
                        "another thread is emulating another fake, and torch has one emulated "
                        "machine at a time; use one fake with a count, or a process for each"
                    )
            self._blocks[block] = emulation, here
            self._follow()

    def close(self, block: object) -> None:
        with self._lock:
            self._blocks.pop(block, None)
            self._follow()

    def _follow(self) -> None:
        before, after = open_emulations[:], [each for each, _ in self._blocks.values()]
        open_emulations[:] = after
        for emulation in set(before) - set(after):
            emulation.thread.capture = None
            for session in emulation.sessions.values():
                session.thread.stream_id = 0
        if before[-1:] == after[-1:]:
            return
        self._own.close()
        torch.get_device_module.cache_clear()
        if not after:
            self._shared.close()
            return
        if not before:
            for context in _for_any_card():
                self._shared.enter_context(context)
        for context in _for_these_cards(after[-1]):
            self._own.enter_context(context)


def _for_any_card() -> Iterator[AbstractContextManager[object]]:
    yield patched(_wrappers() | moving.patches() | autocast.patches() | foreign.patches())
    yield patched(tracing.patches() | default_device.patches())
    yield subclasses.installed()
    yield ipc.installed()
    yield inductor.as_default_backend()
    yield on_import(
        {
            "torch.distributed.tensor._dispatch": subclasses.for_dtensor,
            "torch.distributed._symmetric_memory": symmetric_memory.installed,
            "torch._inductor.compile_fx": inductor.when_called_directly,
            "triton": triton.installed,
        }
    )


def _for_these_cards(emulation: Emulation) -> Iterator[AbstractContextManager[object]]:
    yield patched(torch_cuda.patches(emulation))
    yield _initializing_with_a_context(emulation)
    yield groups.installed(emulation.device_type)
    if emulation.device_type == "npu":
        yield npu.installed()
    yield on_import({"torch._dynamo": _with_dynamo})


def _with_dynamo() -> AbstractContextManager[None]:
    from kvbudget_fake._emulation.compiling import dynamo

    return dynamo.installed()


_installation = _Installation()


@contextmanager
def installed(runtime: Runtime) -> Iterator[None]:
    kernels.register()
    mode.operator_hooks[:] = [custom.prepare]
    block, default = object(), default_device.current()
    try:
        _installation.open(block, Emulation.of(runtime))
        with mode.translated():
            yield
    finally:
        _installation.close(block)
        if (
            (left := default_device.current()) != default
            and left
            and left.type == runtime.device_type
        ):
            torch.set_default_device(default)


@contextmanager
def _initializing_with_a_context(emulation: Emulation) -> Iterator[None]:
    """On a real card kvbudget's device goes through torch, so using one starts the other."""

    def initialize(_device: object) -> None:
        if not emulation.runtime.was_forked:
            torch.cuda._lazy_init()

    listeners = emulation.runtime.process.on_open
    listeners.append(initialize)
    try:
        yield
    finally:
        listeners.remove(initialize)


def _wrappers() -> dict[str, object]:
    """Replacements that do not depend on which device is emulated."""
    # Modes belong to a thread, and are off inside torch's calls, which may run users' hooks.
    push_hooks = torch._C._autograd._push_saved_tensors_default_hooks
    bootstrap = vars(threading.Thread)["_bootstrap_inner"]
    dispatch = torch._ops.HigherOrderOperator.dispatch
    work_item = concurrent.futures.thread._WorkItem.run
    return {
        "threading.Thread._bootstrap_inner": mode.with_translation(bootstrap),
        "concurrent.futures.thread._WorkItem.run": mode.with_translation(work_item),
        "torch.autograd._engine_run_backward": mode.with_translation(_backward),
        "torch._ops.HigherOrderOperator.dispatch": mode.with_translation(dispatch),
        "torch.autograd.profiler.profile.__init__": _profile_the_host,
        "torch._C._autograd._push_saved_tensors_default_hooks": lambda *hooks: push_hooks(
            *map(mode.with_translation, hooks)
        ),
        # Otherwise a CUDA build hands a recurrent layer's weights to the real cuDNN.
        "torch.backends.cudnn.is_acceptable": lambda tensor: False,
        "torch.Generator": generic_types.Generator,
        "torch.Stream": generic_types.Stream,
        "torch.Event": generic_types.Event,
    }


_run_backward: Callable[..., Any] = torch.autograd._engine_run_backward
_init_profiler: Callable[..., Any] = torch.autograd.profiler.profile.__init__


def _backward(*args: Any, **kwargs: Any) -> Any:
    try:
        return _run_backward(*args, **kwargs)
    except BaseException:
        # A GPU's thread drops the gradients still queued. This one does so in its next pass.
        with torch.inference_mode(False):
            torch.zeros((), device="cpu", requires_grad=True).backward()
        raise


def _profile_the_host(profiler: Any, *args: Any, **options: Any) -> None:
    if options.get("use_device") or options.get("profile_memory"):
        warn("torch's profiler sees nothing of an emulated device; use kvbudget.testing's watcher")
    _init_profiler(profiler, *args, **options | {"use_device": None})
