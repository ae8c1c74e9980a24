"""What an engine keeps on the host is never read here, and so need not take this machine's RAM."""

from typing import Any

import torch

from kvbudget import MiB
from kvbudget.planning.emulated import Simulation
from kvbudget_fake._emulation import kernels, mode

_LARGE_BYTES = 16 * MiB


def install(simulation: Simulation) -> None:
    """A large host tensor takes no memory until it is written."""
    download, pin = kernels._download, mode._pin

    def download_small(target: torch.Tensor, source: Any) -> None:
        if target.nbytes < _LARGE_BYTES or not (target.is_floating_point() or not source.known):
            download(target, source)

    def pin_in_place(tensor: torch.Tensor) -> torch.Tensor:
        is_large = tensor.is_cpu and tensor.nbytes >= _LARGE_BYTES
        return mode._pinned(tensor) if is_large else pin(tensor)

    kernels._download, mode._pin = download_small, pin_in_place
