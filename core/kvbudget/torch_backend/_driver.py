"""Raw allocation through a vendor's C runtime."""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

import attrs

from kvbudget._errors import DeviceError, DeviceOutOfMemoryError
from kvbudget._units import format_size


@attrs.frozen(kw_only=True)
class RawDriver:
    """A runtime's C functions, which act on the calling thread's device and return 0 on success.

    ``malloc`` takes ``(void **out, size_t size)`` and ``free`` takes ``(void *pointer)``.
    ``clear_error`` is called after a failure, or torch would report it at its next check.
    """

    malloc: Callable[[Any, ctypes.c_size_t], int]
    free: Callable[[ctypes.c_void_p], int]
    clear_error: Callable[[], object]


def take(driver: RawDriver, nbytes: int, where: str, out_of_memory: int | None) -> ctypes.c_void_p:
    pointer = ctypes.c_void_p()
    # Runtimes disagree on a request for nothing, and ctypes wraps an oversized one round.
    size = ctypes.c_size_t(min(nbytes, sys.maxsize))
    if nbytes and (code := driver.malloc(ctypes.pointer(pointer), size)):
        driver.clear_error()
        failure = f"{where}: cannot allocate {format_size(nbytes)}"
        if code == out_of_memory:
            raise DeviceOutOfMemoryError(
                f"{failure}: out of memory (code {code})", code=code, requested_bytes=nbytes
            )
        raise DeviceError(f"{failure}: the runtime returned code {code}", code=code)
    return pointer


def give_back(driver: RawDriver, pointer: ctypes.c_void_p, where: str) -> None:
    if pointer and (code := driver.free(pointer)):
        driver.clear_error()
        raise DeviceError(f"{where}: cannot free: the runtime returned code {code}", code=code)
