"""A C library whose functions are Python's. Callers get real function pointers."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from kvbudget import DeviceError, DeviceOutOfMemoryError
from kvbudget_fake._device.notices import warn
from kvbudget_fake._emulation.runtime import Runtime, shown_runtimes

F = TypeVar("F", bound=Callable[..., Any])

# A signature has a letter for each argument. Pointers arrive as plain integers.
_TYPES: dict[str, Any] = {
    "i": ctypes.c_int,
    "p": ctypes.c_uint64,
    "z": ctypes.c_size_t,
    "s": ctypes.c_char_p,
}


class Failure(Exception):
    """Raised by a function, with one of the library's own error codes."""


class Library:
    """``codes`` are for no runtime, no such card, running out, a bad value, and no emulation."""

    def __init__(
        self, file: str, prefix: str, device_type: str, codes: tuple[int, int, int, int, int]
    ) -> None:
        self.file, self.prefix, self.device_type = file, prefix, device_type
        self.absent, self.bad_card, self.exhausted, self.bad_value, self.not_supported = codes
        self.last_error = 0
        self._functions: dict[str, tuple[str, Callable[..., Any]]] = {}
        self._callbacks: dict[str, Any] = {}

    def function(self, signature: str, *names: str) -> Callable[[F], F]:
        """Define a function, which also gets the runtime. It returns its code, or None for 0."""

        def define(function: F) -> F:
            self._functions.update(dict.fromkeys(names, (signature, function)))
            return function

        return define

    def succeeds(self, *names: str) -> None:
        self.function("", *names)(lambda runtime: None)

    def names_errors(self, name: str, messages: dict[int, str]) -> None:
        texts = {code: ctypes.create_string_buffer(t.encode()) for code, t in messages.items()}
        other = ctypes.create_string_buffer(b"not supported by the emulated card")
        kind = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int)
        self._callbacks[name] = kind(lambda code: ctypes.addressof(texts.get(code, other)))

    def address_of(self, name: str) -> int:
        if name not in self._callbacks:
            signature, _ = self._functions.get(name, ("", None))
            kind = ctypes.CFUNCTYPE(ctypes.c_int, *(_TYPES[letter] for letter in signature))
            self._callbacks.setdefault(name, kind(functools.partial(self._call, name)))
        return ctypes.cast(self._callbacks[name], ctypes.c_void_p).value or 0

    def _call(self, name: str, *args: Any) -> int:
        """An exception could not cross C, and would leave the code at 0."""
        if not shown_runtimes:
            return self.absent
        try:
            if name not in self._functions:
                raise Failure(self.not_supported)
            return int(self._functions[name][1](shown_runtimes[-1], *args) or 0)
        except Failure as failure:
            code = failure.args[0]
        except DeviceOutOfMemoryError:
            code = self.exhausted
        except (DeviceError, LookupError):
            code = self.bad_value
        except Exception as error:
            code = self.last_error = self.not_supported
            warn(f"{name} failed under emulation: {error}")
        self.last_error = code
        return int(code)

    def device(self, runtime: Runtime, ordinal: int | None = None) -> Any:
        """Give a visible card's device, by default the current one's."""
        ordinal = runtime.thread.ordinal if ordinal is None else ordinal
        if runtime.was_forked:
            raise Failure(self.absent)
        if not 0 <= ordinal < len(runtime.start()):
            raise Failure(self.bad_card)
        return runtime.device(ordinal)

    def free(self, runtime: Runtime, address: int) -> None:
        for device in list(runtime.process.devices.values()):
            handle = device.controls.allocation_at(address)
            if handle in device.controls.raw and handle.address == address:
                device.free(handle)
                return
        if address:
            raise Failure(self.bad_value)


def put(address: int, kind: Any, *values: int) -> None:
    """Write through a pointer that the caller gave."""
    if address:
        (kind * len(values)).from_address(address)[:] = values


def put_text(address: int, room: int, text: str) -> None:
    data = text.encode()[: max(room - 1, 0)] + b"\0"
    ctypes.memmove(address, data, len(data))
