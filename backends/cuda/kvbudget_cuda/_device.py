"""What ``torch.cuda`` leaves to its caller."""

import ctypes
import platform
import runpy
import sys
import warnings
from collections.abc import Callable, Iterable
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import attrs

from kvbudget import (
    BackendUnavailableError,
    Capability,
    CapabilityError,
    DeviceInfo,
    MemoryLimits,
    MiB,
    format_size,
)
from kvbudget.torch_backend import RawDriver, TorchDevice
from kvbudget_cuda._cgroup import Quota, tightest_quota
from kvbudget_cuda._nvml import open_process_table

# Windows starts to move allocations to host memory about this far short of the total.
_WSL_MARGIN_BYTES = 512 * MiB


class CudaDevice(TorchDevice):
    device_type = "cuda"
    graph_class = "CUDAGraph"
    no_caching_variables = ("PYTORCH_NO_CUDA_MEMORY_CACHING", "PYTORCH_NO_HIP_MEMORY_CACHING")
    out_of_memory_code = 2  # cudaErrorMemoryAllocation, and hipErrorOutOfMemory

    def __init__(self, index: int) -> None:
        super().__init__(index)
        if _under_wsl():
            warnings.warn(
                "under WSL, allocations past the card's memory spill into host memory and run "
                "several times slower instead of failing; budgets leave 512 MiB free against that",
                RuntimeWarning,
                stacklevel=1,
            )

    @classmethod
    def check_installed(cls) -> None:
        super().check_installed()
        build = _torch_build()
        if not (build.get("cuda") or build.get("hip")):
            raise BackendUnavailableError(
                f"torch {build['__version__']} is built without CUDA; install a CUDA or ROCm build"
            )

    def listing(self) -> DeviceInfo:
        properties = self.runtime.get_device_properties(self.index)
        return attrs.evolve(
            super().listing(),
            platform="rocm" if _under_rocm() else "cuda",
            # ROCm fills these two with a gfx version, which is not on NVIDIA's scale.
            compute_capability=None if _under_rocm() else (properties.major, properties.minor),
            unified_memory=bool(properties.is_integrated),
        )

    def mem_get_info(self) -> tuple[int, int]:
        free, total = super().mem_get_info()
        if self._shares_host_memory:
            free = min(self._host_room()[0], total)
        return free, total

    def memory_limits(self) -> MemoryLimits:
        limits = super().memory_limits()
        if _under_wsl():
            return attrs.evolve(limits, margin_bytes=_WSL_MARGIN_BYTES)
        if self._shares_host_memory and (quota := self._host_room()[1]):
            limit = format_size(quota.limit_bytes)
            return attrs.evolve(limits, quota=f"the cgroup's memory limit of {limit}")
        return limits

    def open_driver(self) -> RawDriver:
        if _under_rocm():
            raise CapabilityError("raw allocation is not implemented for ROCm")
        # torch loads its runtime globally. Another copy would have its own last-error slot.
        runtime = ctypes.CDLL(None) if sys.platform == "linux" else None
        if runtime is None or not hasattr(runtime, "cudaMalloc"):
            raise CapabilityError("this build of torch does not expose its CUDA runtime")
        return RawDriver(
            malloc=runtime.cudaMalloc,
            free=runtime.cudaFree,
            clear_error=runtime.cudaGetLastError,
        )

    def open_process_table(self) -> Callable[[], Iterable[tuple[int, int | None]]]:
        if _under_rocm():
            raise CapabilityError("usage by process is not implemented for ROCm")
        if _under_wsl():
            raise CapabilityError("under WSL, Windows manages the memory and NVML cannot see it")
        return open_process_table(f"GPU-{self.identity()}")

    def _host_room(self) -> tuple[int, Quota | None]:
        """What the host has for this process, and the cgroup's quota if that is what limits it."""
        import psutil

        # The runtime counts the page cache as used, though the kernel gives it up on demand.
        available = psutil.virtual_memory().available
        if (quota := tightest_quota()) is None:
            return available, None
        room = quota.limit_bytes - quota.used_bytes
        if Capability.RESERVED not in self.missing_capabilities():
            # A driver may not charge its memory to the cgroup, which then shows less than that.
            reserved = self.reserved()
            room -= reserved if reserved > quota.used_bytes else 0
        return (max(0, room), quota) if room < available else (available, None)

    @cached_property
    def _shares_host_memory(self) -> bool:
        # An AMD APU may own a carve-out that the host does not count, and WSL is a mere guest.
        return self.describe().unified_memory and not (_under_rocm() or _under_wsl())


def _torch_build() -> dict[str, Any]:
    """The contents of ``torch.version``, without the seconds that importing torch takes."""
    if "torch" in sys.modules:
        return dict(vars(sys.modules["torch"].version))
    spec: Any = find_spec("torch")
    return runpy.run_path(str(Path(spec.origin).with_name("version.py")))


def _under_rocm() -> bool:
    return bool(_torch_build().get("hip"))


def _under_wsl() -> bool:
    return "microsoft" in platform.release().lower()
