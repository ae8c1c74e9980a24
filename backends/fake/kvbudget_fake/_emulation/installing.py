"""Entering and leaving an emulation: everything that is changed in torch, and its undoing."""

import concurrent.futures.thread
import importlib
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch.overrides import _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils._device import DeviceContext, _device_constructors

from kvbudget_fake._emulation import autocast, kernels, mode, npu, runtime
from kvbudget_fake._emulation.naming import CARRIER
from kvbudget_fake._emulation.reading import warn
from kvbudget_fake._emulation.session import Session, open_sessions
from kvbudget_fake._emulation.tensors import DeviceStorage

if TYPE_CHECKING:
    from kvbudget_fake._device import FakeDevice

_ABSENT = object()


@contextmanager
def installed(device: "FakeDevice") -> Iterator[None]:
    kernels.register()
    session = Session(device)
    with ExitStack() as undo:
        if not open_sessions:
            undo.enter_context(_patched(_wrappers() | autocast.patches()))
        undo.enter_context(_patched(runtime.patches(session)))
        if session.device_type == "npu":
            undo.enter_context(_patched(npu.patches()))
            undo.enter_context(npu.importable())
        undo.enter_context(_translation())
        undo.callback(torch.get_device_module.cache_clear)
        torch.get_device_module.cache_clear()
        open_sessions.append(session)
        undo.callback(open_sessions.remove, session)
        yield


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
    # Modes belong to a thread, and are off inside Tensor.backward, which may run users' code.
    bootstrap = vars(threading.Thread)["_bootstrap_inner"]
    work_item = concurrent.futures.thread._WorkItem.run
    return {
        "threading.Thread._bootstrap_inner": mode.with_translation(bootstrap),
        "concurrent.futures.thread._WorkItem.run": mode.with_translation(work_item),
        "torch.autograd._engine_run_backward": mode.with_translation(
            torch.autograd._engine_run_backward
        ),
        "torch.utils._device.DeviceContext.__torch_function__": _with_default_device,
        "torch.serialization._package_registry": [
            (0, lambda storage: None, _restore),
            *torch.serialization._package_registry,
        ],
        "torch.Generator": _Generator,
        "torch.compile": _uncompiled,
    }


def _with_default_device(
    context: DeviceContext, function: Any, _types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    """torch puts a default device's mode below all others, where nothing could translate it."""
    kwargs = kwargs or {}
    if function in _device_constructors() and kwargs.get("device") is None:
        kwargs["device"] = mode.carrier_for(context.device)
    return function(*args, **kwargs)


def _restore(storage: Any, location: str) -> DeviceStorage | None:
    if not location.startswith(("cuda", "npu")):
        return None
    mode.carrier_for(location)
    return DeviceStorage.holding(storage)


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch._C.Generator)


class _Generator(torch._C.Generator, metaclass=_AnyGenerator):  # type: ignore[misc]
    """Values are drawn on the host, so a generator for the device is a CPU generator."""

    def __new__(cls, device: Any = "cpu") -> Any:
        if not open_sessions or mode.carrier_for(device) is not CARRIER:
            return torch._C.Generator(device)
        return super().__new__(cls)

    @property
    def device(self) -> Any:
        return open_sessions[-1].torch_device if open_sessions else super().device


_compile: Callable[..., Any] = torch.compile


def _uncompiled(model: Any = None, **options: Any) -> Any:
    warn("torch.compile is off under emulation, so the figures are those of eager mode")
    return _compile(model, **options | {"disable": True})
