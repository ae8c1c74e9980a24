"""The kernel libraries that engines use on NVIDIA's cards."""

from kvbudget.planning.emulated import Simulation
from kvbudget_fake._simulating.nvidia import attention, compiled_late, deep_gemm


def install(simulation: Simulation) -> None:
    for part in attention, deep_gemm, compiled_late:
        part.install(simulation)
