"""What an engine keeps on the host is never read here, and so need not take this machine's RAM."""

import mmap
from typing import Any

import torch

from kvbudget import GiB, MiB
from kvbudget.planning.emulated import Simulation
from kvbudget_fake._emulation import kernels, mode
from kvbudget_fake._emulation.session import carrier_for

_LARGE_BYTES = 16 * MiB
_SERVER_BYTES = 2048 * GiB
_UNRESERVED = 0x4000  # MAP_NORESERVE


def _describe_host(psutil: Any, device: Any) -> None:
    """Engines size buffers by the host's memory, which on some cards is the card's too."""
    real, is_unified = psutil.virtual_memory, device.describe().unified_memory

    def virtual_memory() -> Any:
        free, total = device.mem_get_info() if is_unified else (_SERVER_BYTES, _SERVER_BYTES)
        return real()._replace(total=total, available=free, free=free, used=total - free)

    psutil.virtual_memory = virtual_memory


def install(simulation: Simulation) -> None:
    """A large host tensor takes no memory until it is written."""
    simulation.on_import("psutil", lambda psutil: _describe_host(psutil, simulation.device))
    download, pin = kernels._download, mode._pin

    def download_small(target: torch.Tensor, source: Any) -> None:
        if target.nbytes < _LARGE_BYTES or not (target.is_floating_point() or not source.known):
            download(target, source)

    def pin_in_place(tensor: torch.Tensor) -> torch.Tensor:
        is_large = tensor.is_cpu and tensor.nbytes >= _LARGE_BYTES
        return mode._pinned(tensor) if is_large else pin(tensor)

    def zeros(function: Any, *args: Any, **kwargs: Any) -> Any:
        """The kernel's fresh pages hold zeros already."""
        pinned, device = kwargs.pop("pin_memory", False), carrier_for(kwargs.pop("device", None))
        if (pinned or str(device) == "cpu") and kwargs.keys() <= {"dtype"}:
            model = function(*args, **kwargs, device="meta")
            if model.nbytes >= _LARGE_BYTES:
                pages = mmap.mmap(-1, model.nbytes, mmap.MAP_PRIVATE | _UNRESERVED)
                made = torch.frombuffer(pages, dtype=model.dtype).view(model.shape)
                return mode._pinned(made) if pinned else made
        made = function(*args, **kwargs, **{} if device is None else {"device": device})
        return mode._pinned(made) if pinned else made

    mode._HANDLERS[torch.zeros] = zeros
    kernels._download, mode._pin = download_small, pin_in_place
