"""Host memory as a kvbudget device: no torch, no caching allocator and no peak counter."""

import mmap
import re
from collections.abc import Collection
from pathlib import Path

import psutil

from kvbudget import DeviceError, DeviceInfo, DeviceOutOfMemoryError, format_size


class HostMemory:
    # Every machine has host memory, so it must not compete with an accelerator in detection.
    detectable = False

    def mem_get_info(self) -> tuple[int, int]:
        memory = psutil.virtual_memory()
        return min(memory.available + _set_aside_for_cpus(), memory.total), memory.total

    def describe(self) -> DeviceInfo:
        return DeviceInfo(name="Host memory", total_bytes=self.mem_get_info()[1], platform="cpu")

    def malloc(self, nbytes: int) -> mmap.mmap:
        # The kernel would promise the memory anyway, and kill a process when it is touched.
        free, _ = self.mem_get_info()
        if nbytes > free:
            raise DeviceOutOfMemoryError(
                f"cannot allocate {format_size(nbytes)} with {format_size(free)} available",
                requested_bytes=nbytes,
                free_bytes=free,
            )
        block = mmap.mmap(-1, max(nbytes, 1), access=mmap.ACCESS_COPY)
        for offset in range(0, nbytes, mmap.PAGESIZE):
            block[offset] = 1  # A page costs nothing until it is written.
        return block

    def free(self, block: mmap.mmap) -> None:
        if not isinstance(block, mmap.mmap) or block.closed:
            raise DeviceError("this is not a live block from malloc")
        block.close()

    def process_bytes(self, pids: Collection[int] | None = None) -> int | None:
        try:
            processes = [psutil.Process()] if pids is None else map(psutil.Process, pids)
            return sum(process.memory_info().rss for process in processes) or None
        except psutil.Error:
            return None


def _set_aside_for_cpus() -> int:
    """Linux keeps freed pages on a list for each CPU, and leaves them out of `available`.

    The lists reach hundreds of MiB, so without them an allocation can seem to cost nothing.
    """
    zones = Path("/proc/zoneinfo")
    counts = re.findall(r"^ +count: +(\d+)", zones.read_text(), re.M) if zones.exists() else []
    return sum(map(int, counts)) * mmap.PAGESIZE
