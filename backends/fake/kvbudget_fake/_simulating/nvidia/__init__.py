"""The kernel libraries that engines use on NVIDIA's cards."""

from typing import Any

import torch

from kvbudget.planning.emulated import Simulation
from kvbudget_fake._emulation.distributed import symmetric_memory
from kvbudget_fake._simulating.nvidia import attention, compiled_late, deep_gemm, experts

_MULTICAST_ADDRESS = 3 << 59


def install(simulation: Simulation) -> None:
    for part in attention, deep_gemm, compiled_late, experts:
        part.install(simulation)


def add_multicast(_module: Any) -> None:
    """For cards that share a switch, through which one store reaches every rank."""
    symmetric_memory._Handle.multicast_ptr = _MULTICAST_ADDRESS
    torch._C._distributed_c10d._SymmetricMemory.has_multicast_support = staticmethod(
        lambda *_: True
    )
