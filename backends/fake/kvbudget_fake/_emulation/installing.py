"""Entering and leaving an emulation: everything that is changed in torch, and its undoing."""

import concurrent.futures.thread
import importlib
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any

import torch
from torch._subclasses.fake_tensor import FakeTensorConverter
from torch.overrides import _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils._device import DeviceContext, _device_constructors

from kvbudget import CapabilityError, UnsupportedError
from kvbudget_fake._emulation import autocast, generic_types, kernels, mode, npu, runtime
from kvbudget_fake._emulation.allocator import Allocator
from kvbudget_fake._emulation.reading import warn
from kvbudget_fake._emulation.session import Session, open_sessions
from kvbudget_fake._emulation.tensors import DeviceStorage, is_emulated

if TYPE_CHECKING:
    from kvbudget_fake._device import FakeDevice

_ABSENT = object()


class _Installation:
    """torch is changed for the whole process, and answers for the newest open block's device."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._blocks: dict[object, tuple[Session, threading.Thread]] = {}
        self._shared, self._own = ExitStack(), ExitStack()

    def open(self, block: object, session: Session) -> None:
        here = threading.current_thread()
        with self._lock:
            for other, thread in self._blocks.values():
                if other is not session and thread not in (here, threading.main_thread()):
                    raise UnsupportedError(
                        "another thread is emulating another fake, and torch has one emulated "
                        "device at a time; use a process for each"
                    )
            self._blocks[block] = session, here
            self._follow()

    def close(self, block: object) -> None:
        with self._lock:
            self._blocks.pop(block, None)
            self._follow()

    def _follow(self) -> None:
        before, after = open_sessions[:], [session for session, _ in self._blocks.values()]
        open_sessions[:] = after
        for session in set(before) - set(after):
            session.thread.capture, session.thread.stream_id = None, 0
        if before[-1:] == after[-1:]:
            return
        self._own.close()
        torch.get_device_module.cache_clear()
        if not after:
            self._shared.close()
            return
        if not before:
            self._shared.enter_context(_patched(_wrappers() | autocast.patches()))
        self._own.enter_context(_patched(runtime.patches(after[-1])))
        if after[-1].device_type == "npu":
            self._own.enter_context(_patched(npu.patches()))
            self._own.enter_context(npu.importable())


_installation = _Installation()


@contextmanager
def installed(device: "FakeDevice") -> Iterator[None]:
    kernels.register()
    session, block = _session_of(device), object()
    default = _default_device()
    try:
        _installation.open(block, session)
        with _translation():
            yield
    finally:
        _installation.close(block)
        if (left := _default_device()) != default and left and left.type == session.device_type:
            torch.set_default_device(default)


def _default_device() -> Any:
    """``torch.get_default_device`` would make a tensor there."""
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return context and context.device


def _session_of(device: "FakeDevice") -> Session:
    session: Session | None = device._torch_session
    if session is None:
        session = device._torch_session = Session(device)
        Allocator(session).check_environment()
        with suppress(CapabilityError):
            device.statistics()  # Its totals count from the first call.
    return session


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


@contextmanager
def _patched(replacements: Mapping[str, object]) -> Iterator[None]:
    with ExitStack() as undo:
        for path, replacement in replacements.items():
            root, *between, name = path.split(".")
            owner: Any = importlib.import_module(root)
            for attribute in between:
                owner = getattr(owner, attribute)
            original = vars(owner).get(name, _ABSENT)
            setattr(owner, name, replacement)
            if original is _ABSENT:
                undo.callback(delattr, owner, name)
            else:
                undo.callback(setattr, owner, name, original)
        yield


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
        "torch.serialization._package_registry": [
            (0, _location, _restore),
            *torch.serialization._package_registry,
        ],
        # torch knows a storage by its exact class, and saves the name that the class has in torch.
        "torch.is_storage": lambda value: type(value) in {*torch._storage_classes, DeviceStorage},
        "torch.DeviceStorage": torch.UntypedStorage,
        "torch.storage._to": _move_storage,
        "torch._C._scatter": lambda tensor, devices, *_: [tensor.to(each) for each in devices],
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
        kwargs["device"] = mode.carrier_for(context.device)
    return function(*args, **kwargs)


def _location(storage: Any) -> str | None:
    return str(storage.device) if isinstance(storage, DeviceStorage) else None


def _restore(storage: Any, location: str) -> DeviceStorage | None:
    if not location.startswith(("cuda", "npu")):
        return None
    mode.carrier_for(location)
    return DeviceStorage.holding(storage)


def _move_storage(storage: Any, device: Any, non_blocking: bool = False) -> Any:
    if isinstance(storage, DeviceStorage):
        return storage.cpu() if device.type == "cpu" else storage
    moved = _restore(storage, str(device))
    return torch._utils._to(storage, device, non_blocking) if moved is None else moved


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
