"""Choosing a device: by name, by the caller's earlier choice, or by detection."""

import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import attrs

from kvbudget._errors import BackendUnavailableError, InputError, KVBudgetError
from kvbudget._records import DeviceInfo
from kvbudget._registry import plugins
from kvbudget.protocols import Backend, Device

DEVICE_VARIABLE = "KVBUDGET_DEVICE"

_choices: list[dict[str | None, Device]] = []


@attrs.frozen(kw_only=True)
class BackendStatus:
    """A registered backend with its devices, keyed by full name, or the reason it cannot run."""

    name: str
    distribution: str | None
    devices: Mapping[str, DeviceInfo] = attrs.field(factory=dict, hash=False)
    reason: str | None = None
    detectable: bool = False


def list_backends() -> list[BackendStatus]:
    """Try every registered backend. A broken one is listed with its reason."""
    statuses = []
    plugins.BACKENDS.rescan()
    for name in plugins.BACKENDS.names():
        status = BackendStatus(name=name, distribution=plugins.BACKENDS.distribution(name))
        try:
            backend = plugins.load_backend(name)
            with plugins.plugin_call():
                devices = {f"{name}:{key}": info for key, info in backend.devices().items()}
                if not all(isinstance(info, DeviceInfo) for info in devices.values()):
                    raise TypeError("devices() must map selectors to DeviceInfo records")
        except KVBudgetError as error:
            statuses.append(attrs.evolve(status, reason=str(error)))
            continue
        reason = None if devices else "no device found"
        detectable = getattr(backend, "detectable", True)
        statuses.append(attrs.evolve(status, devices=devices, reason=reason, detectable=detectable))
    return statuses


def open_device(spec: str | None = None) -> Any:
    """Open a device such as ``cuda:0``, ``ascend:1``, ``fake:h100-80gb`` or ``fake:24GiB``.

    With no name: the device of the innermost ``use_device`` block, else the one that
    ``KVBUDGET_DEVICE`` names, else the current device of the only accelerator present. The
    result's type is the backend's own; ``capabilities`` says what it can do.
    """
    name = None if spec is None else str(spec).strip()
    for choice in reversed(_choices):
        if name in choice:
            return choice[name]
    if name is not None:
        return _open_named(name)
    if chosen := os.environ.get(DEVICE_VARIABLE, "").strip():
        return _open_once(chosen)
    return _open_named(_detected_backend())


@contextmanager
def use_device(device: Device, *, names: Iterable[str] = ()) -> Iterator[Device]:
    """Make ``open_device()``, and ``open_device`` of any of ``names``, give this device.

    The choice holds in every thread until the block ends.
    """
    choice = dict.fromkeys([None, *names], device)
    _choices.append(choice)
    try:
        yield device
    finally:
        _choices[:] = [other for other in _choices if other is not choice]


def _open_named(spec: str) -> Device:
    name, _, selector = (part.strip() for part in spec.partition(":"))
    try:
        backend = _backend_named(name.lower())
        if backend is None:
            known = ", ".join(plugins.BACKENDS.names())
            raise InputError(
                f"unknown device {spec!r}: write BACKEND:DEVICE with one of these backends: "
                f"{known}; `kvbudget devices` lists their devices"
            )
        with plugins.plugin_call():
            return backend.open(selector)
    except BackendUnavailableError as error:
        raise BackendUnavailableError(f"cannot open {spec!r}: {error}") from error


_open_once = functools.cache(_open_named)


def names_a_backend(name: str) -> bool:
    with suppress(BackendUnavailableError):
        return _backend_named(name.lower()) is not None
    return True


def _backend_named(name: str) -> Backend | None:
    if name not in plugins.BACKENDS.names():
        plugins.BACKENDS.rescan()  # It may have been installed since.
    registered = plugins.BACKENDS.names()
    if name in registered:
        return plugins.load_backend(name)
    for other in registered:
        with suppress(KVBudgetError):
            backend = plugins.load_backend(other)
            if name in getattr(backend, "aliases", ()):
                return backend
    return None


@functools.cache
def _detected_backend() -> str:
    statuses = list_backends()
    usable = [status.name for status in statuses if status.detectable and status.devices]
    if len(usable) > 1:
        raise InputError(
            f"{' and '.join(usable)} both have devices; name one, such as '{usable[0]}:0', or "
            f"set {DEVICE_VARIABLE}"
        )
    if not usable:
        reasons = "; ".join(f"{each.name}: {each.reason}" for each in statuses if each.reason)
        raise BackendUnavailableError(
            f"no accelerator found ({reasons}); to run without one, name a fake such as "
            f"'fake:h100-80gb' or set {DEVICE_VARIABLE} to it"
        )
    return usable[0]
