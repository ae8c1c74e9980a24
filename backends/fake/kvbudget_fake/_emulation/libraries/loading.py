"""Coming between a program and the vendors' libraries as it loads them."""

import ctypes
import os
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from importlib.machinery import ExtensionFileLoader
from pathlib import Path
from typing import Any, TypeVar

from kvbudget_fake._emulation.libraries import acl, cuda, elf, nccl, nvml
from kvbudget_fake._emulation.libraries.library import Library
from kvbudget_fake._emulation.runtime import shown_runtimes
from kvbudget_fake._imports import patched

T = TypeVar("T")

_LIBRARIES = nvml.library, cuda.cudart, cuda.driver, nccl.library, acl.library
_DRIVER = "libcuda.so.1"
_open: Callable[..., None] = ctypes.CDLL.__init__
_find: Callable[..., Any] = ctypes.CDLL.__getitem__
_create_module: Callable[..., Any] = ExtensionFileLoader.create_module


def _present() -> list[Library]:
    kinds = [runtime.device_type for runtime in shown_runtimes[-1:]]
    return [library for library in _LIBRARIES if library.device_type in kinds]


def _library_of(name: Any) -> Library | None:
    """A wheel may put a hash into the file's name."""
    file = re.sub(r"-[0-9a-f]{8}\.so", ".so", Path(os.fsdecode(name)).name) if name else ""
    return next((library for library in _present() if file.startswith(library.file)), None)


def _open_library(loaded: Any, name: Any, *args: Any, **kwargs: Any) -> None:
    """One that is installed is loaded too, as other libraries may have to link to it."""
    try:
        _with_a_driver(name, lambda: _open(loaded, name, *args, **kwargs))
    except OSError:
        if _library_of(name) is None:
            raise
        _open(loaded, None)
        loaded._name = name


def _find_function(loaded: Any, name: Any) -> Any:
    """The whole program, which is ``CDLL(None)``, has the functions of every library."""
    candidates = _present() if loaded._name is None else [_library_of(loaded._name)]
    for library in filter(None, candidates):
        if re.match(rf"{library.prefix}(rt)?[A-Z]", str(name)):
            function = loaded._FuncPtr(library.address_of(name))
            function.__name__ = name
            return function
    return _find(loaded, name)


def _with_a_driver(path: Any, load: Callable[[], T]) -> T:
    """Load a library. If it links to NVIDIA's driver, give it the fake's and try again."""
    try:
        return load()
    except (ImportError, OSError) as error:
        lacks_it = re.search(rf"{_DRIVER}: cannot open|undefined symbol: cu[A-Z]", str(error))
        if not (lacks_it and cuda.driver in _present() and Path(os.fsdecode(path)).is_file()):
            raise
    machine, needed = elf.read_needs(Path(os.fsdecode(path)))
    addresses = {name: cuda.driver.address_of(name) for name in needed if re.match("cu[A-Z]", name)}
    # The descriptor stays open, as the loader would take a later file at its path for this one.
    descriptor = os.memfd_create(_DRIVER)
    os.write(descriptor, elf.write_library(_DRIVER, machine, addresses))
    with suppress(OSError):
        ctypes.CDLL(f"/proc/self/fd/{descriptor}", ctypes.RTLD_GLOBAL)
    return load()


def _create_extension(loader: Any, spec: Any) -> Any:
    return _with_a_driver(spec.origin, lambda: _create_module(loader, spec))


def installed() -> AbstractContextManager[None]:
    if sys.platform != "linux":  # The vendors' libraries have other names, or do not exist.
        return nullcontext()
    return patched(
        {
            "ctypes.CDLL.__init__": _open_library,
            "ctypes.CDLL.__getitem__": _find_function,
            "importlib.machinery.ExtensionFileLoader.create_module": _create_extension,
        }
    )
