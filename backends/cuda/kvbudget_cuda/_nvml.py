"""Usage by process, from NVML."""

from collections.abc import Callable
from contextlib import suppress

from kvbudget import CapabilityError


def open_process_table(uuid: str) -> Callable[[], list[tuple[int, int | None]]]:
    """Find the card by UUID, since NVML's indices ignore CUDA_VISIBLE_DEVICES."""
    try:
        import pynvml
    except ImportError:
        raise CapabilityError("nvidia-ml-py is not installed") from None

    try:
        pynvml.nvmlInit()
        card = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        with suppress(pynvml.NVMLError_NotSupported):
            if pynvml.nvmlDeviceGetMigMode(card)[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
                raise CapabilityError("the device is a MIG slice, and NVML speaks for its parent")
        pynvml.nvmlDeviceGetComputeRunningProcesses(card)
    except pynvml.NVMLError_NotFound:
        raise CapabilityError(f"NVML knows no card {uuid}; it may be a MIG slice") from None
    except pynvml.NVMLError as error:
        raise CapabilityError(f"NVML refused the query: {error}") from None

    def read() -> list[tuple[int, int | None]]:
        try:
            processes = pynvml.nvmlDeviceGetComputeRunningProcesses(card)
        except pynvml.NVMLError:
            return []
        return [(process.pid, process.usedGpuMemory) for process in processes]

    return read
