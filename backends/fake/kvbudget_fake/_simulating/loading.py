"""Keeping a real driver out of the process, and noticing libraries that fail to load."""

import ctypes
import gc
import importlib._bootstrap
import mmap
import os
import sys
from collections.abc import Mapping
from importlib.machinery import ExtensionFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from kvbudget.planning.emulated import Remark, Simulation
from kvbudget_fake._emulation.libraries import elf

_DRIVERS = "libcuda.so.1", "libnvidia-ml.so.1", "libascend_hal.so"
# Engines choose other kernels, and say little, when one of these cannot be imported.
_KERNEL_PACKAGES = {
    *("flashinfer", "deep_gemm", "triton", "triton_kernels", "cutlass", "quack", "tilelang"),
    *("humming", "flash_attn", "deep_ep", "tokenspeed_mla"),
}


def hide_drivers() -> None:
    for name in _DRIVERS:
        load_stub(name, {})


def load_stub(name: str, addresses: Mapping[str, int]) -> None:
    """The loader takes a library that it already has for any later one of the same name."""
    machine, _ = elf.read_needs(Path(sys.executable))
    descriptor = os.memfd_create(name)
    os.write(descriptor, elf.write_library(name, machine, addresses))
    ctypes.CDLL(f"/proc/self/fd/{descriptor}", ctypes.RTLD_GLOBAL)


def needed_libraries(path: Path) -> list[str]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        header = elf._HEADER.unpack_from(data)
        sections = [
            elf._SECTION.unpack_from(data, header[6] + n * elf._SECTION.size)
            for n in range(header[12])
        ]
        starts = [
            sections[link][4] + value
            for _, kind, _, _, offset, size, link, *_ in sections
            if kind == 6
            for tag, value in elf._ENTRY.iter_unpack(data[offset : offset + size])
            if tag == 1
        ]
        return [data[at : data.find(b"\0", at)].decode() for at in starts]


def install(simulation: Simulation) -> None:
    bootstrap: Any = importlib._bootstrap
    load = bootstrap._load_unlocked

    def noticing(spec: Any) -> ModuleType:
        collects = gc.isenabled()
        gc.disable()  # Importing makes millions of objects, and little garbage.
        try:
            module: ModuleType = load(spec)
        except Exception as error:
            is_compiled = isinstance(spec.loader, ExtensionFileLoader)
            if is_compiled or spec.name.rpartition("third_party.")[2] in _KERNEL_PACKAGES:
                reason = " ".join(str(error).split())[-160:]
                simulation.remark(Remark("library", f"{spec.name} ({reason})"))
            raise
        finally:
            if collects:
                gc.enable()
        return module

    bootstrap._load_unlocked = noticing
