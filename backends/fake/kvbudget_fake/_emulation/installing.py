"""Entering and leaving an emulation: everything that is changed in torch, and its undoing."""

import concurrent.futures.thread
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorConverter
from torch.overrides import _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils._device import DeviceContext, _device_constructors

from kvbudget import UnsupportedError
from kvbudget_fake._device.notices import warn
from kvbudget_fake._emulation import autocast, generic_types, kernels, mode, moving, npu, torch_cuda
from kvbudget_fake._emulation.runtime import Runtime
from kvbudget_fake._emulation.session import Emulation, carrier_for, open_emulations
from kvbudget_fake._emulation.tensors import is_emulated
from kvbudget_fake._imports import patched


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
            self._shared.enter_context(patched(_wrappers() | moving.patches() | autocast.patches()))
        self._own.enter_context(patched(torch_cuda.patches(after[-1])))
        self._own.enter_context(_initializing_with_a_context(after[-1]))
        if after[-1].device_type == "npu":
            self._own.enter_context(patched(npu.patches()))
            self._own.enter_context(npu.importable())


_installation = _Installation()


@contextmanager
def installed(runtime: Runtime) -> Iterator[None]:
    kernels.register()
    block, default = object(), _default_device()
    try:
        _installation.open(block, Emulation.of(runtime))
        with _translation():
            yield
    finally:
        _installation.close(block)
        if (left := _default_device()) != default and left and left.type == runtime.device_type:
            torch.set_default_device(default)


@contextmanager
def _initializing_with_a_context(emulation: Emulation) -> Iterator[None]:
    """On a real card kvbudget's device goes through torch, so using one starts the other."""

    def initialize(_device: object) -> None:
        if not emulation.is_in_bad_fork():
            torch.cuda._lazy_init()

    listeners = emulation.runtime.process.on_open
    listeners.append(initialize)
    try:
        yield
    finally:
        listeners.remove(initialize)


def _default_device() -> Any:
    """``torch.get_default_device`` would make a tensor there."""
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return context and context.device


@contextmanager
def _translation() -> Iterator[None]:
    """Unlike a with statement, take out this very mode: others may have been entered since."""
    entered = mode.translating()
    entered.__enter__()
    try:
        yield
    finally:
        others = [_pop_mode() for _ in _get_current_function_mode_stack()]
        for other in reversed(others):
            if other is not entered:
                _push_mode(other)


def _wrappers() -> dict[str, object]:
    """Replacements that do not depend on which device is emulated."""
    # Modes belong to a thread, and are off inside torch's calls, which may run users' hooks.
    push_hooks = torch._C._autograd._push_saved_tensors_default_hooks
    bootstrap = vars(threading.Thread)["_bootstrap_inner"]
    work_item = concurrent.futures.thread._WorkItem.run
    return {
        "threading.Thread._bootstrap_inner": mode.with_translation(bootstrap),
        "concurrent.futures.thread._WorkItem.run": mode.with_translation(work_item),
        "torch.autograd._engine_run_backward": mode.with_translation(_backward),
        "torch.autograd.profiler.profile.__init__": _profile_the_host,
        "torch._C._autograd._push_saved_tensors_default_hooks": lambda *hooks: push_hooks(
            *map(mode.with_translation, hooks)
        ),
        "torch.utils._device.DeviceContext.__torch_function__": _with_default_device,
        # Otherwise a CUDA build hands a recurrent layer's weights to the real cuDNN.
        "torch.backends.cudnn.is_acceptable": lambda tensor: False,
        "torch.Generator": generic_types.Generator,
        "torch.Stream": generic_types.Stream,
        "torch.Event": generic_types.Event,
        "torch.compile": _uncompiled,
        "torch._subclasses.fake_tensor.FakeTensorConverter.from_real_tensor": _trace_host_tensor,
    }


def _with_default_device(
    context: DeviceContext, function: Any, _types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    """torch puts a default device's mode below all others, where nothing could translate it."""
    kwargs = kwargs or {}
    if function in _device_constructors() and kwargs.get("device") is None:
        kwargs["device"] = carrier_for(context.device)
    return function(*args, **kwargs)


_from_real_tensor: Callable[..., Any] = FakeTensorConverter.from_real_tensor
_compile: Callable[..., Any] = torch.compile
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


def _uncompiled(model: Any = None, **options: Any) -> Any:
    warn("torch.compile is off under emulation, so the figures are those of eager mode")
    return _compile(model, **options | {"disable": True})


def _trace_host_tensor(converter: Any, tracing: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """A tracer's copy would claim a real CUDA device, on which autograd aborts the process."""
    if is_emulated(tensor):
        raise UnsupportedError("emulated tensors cannot be traced or exported; use CPU tensors")
    return _from_real_tensor(converter, tracing, tensor, *args, **kwargs)
