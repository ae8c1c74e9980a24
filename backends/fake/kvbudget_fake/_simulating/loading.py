"""Keeping a real driver out of the process, and noticing libraries that fail to load."""

import ctypes
import importlib._bootstrap
import os
import sys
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
    """The loader takes a library that it already has for any later one of the same name."""
    machine, _ = elf.read_needs(Path(sys.executable))
    for name in _DRIVERS:
        descriptor = os.memfd_create(name)
        os.write(descriptor, elf.write_library(name, machine, {}))
        ctypes.CDLL(f"/proc/self/fd/{descriptor}", ctypes.RTLD_GLOBAL)


def install(simulation: Simulation) -> None:
    bootstrap: Any = importlib._bootstrap
    load = bootstrap._load_unlocked

    def noticing(spec: Any) -> ModuleType:
        try:
            module: ModuleType = load(spec)
        except Exception as error:
            is_compiled = isinstance(spec.loader, ExtensionFileLoader)
            if is_compiled or spec.name.rpartition("third_party.")[2] in _KERNEL_PACKAGES:
                reason = " ".join(str(error).split())[-160:]
                simulation.remark(Remark("library", f"{spec.name} ({reason})"))
            raise
        return module

    bootstrap._load_unlocked = noticing
