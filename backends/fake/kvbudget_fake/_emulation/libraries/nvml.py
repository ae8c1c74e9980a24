"""NVML. It sees every card, whatever the visibility variable says, and makes no context."""

import ctypes
import os
import struct
from typing import Any

from kvbudget_fake._emulation.hardware import Properties
from kvbudget_fake._emulation.libraries.cuda import DRIVER_RELEASE, VERSION
from kvbudget_fake._emulation.libraries.library import Failure, Library, put, put_text
from kvbudget_fake._emulation.runtime import Runtime

_NOT_FOUND, _INSUFFICIENT_SIZE = 6, 7
_PROCESS = struct.Struct("IQII")  # Its id, its bytes, and two ids that only MIG uses.
_NO_INSTANCE = 0xFFFFFFFF
_PCI = struct.Struct("16s5I32s")
_NVIDIA = 0x10DE

library = Library("libnvidia-ml.so", "nvml", "cuda", (1, 2, 20, 2, 3))
function = library.function
library.succeeds("nvmlInit", "nvmlInit_v2", "nvmlInitWithFlags", "nvmlShutdown")
library.names_errors("nvmlErrorString", {1: "Uninitialized", 2: "Invalid Argument", 6: "Not Found"})


def _device(runtime: Runtime, handle: int) -> Any:
    """A handle is one more than the card's index."""
    if not 1 <= handle <= runtime.settings.count:
        raise Failure(library.bad_value)
    return runtime.process.device(handle - 1)


@function("pi", "nvmlSystemGetDriverVersion")
def _driver_version(runtime: Runtime, text: int, room: int) -> None:
    put_text(text, room, DRIVER_RELEASE)


@function("p", "nvmlSystemGetCudaDriverVersion", "nvmlSystemGetCudaDriverVersion_v2")
def _cuda_version(runtime: Runtime, version: int) -> None:
    put(version, ctypes.c_int, VERSION)


@function("p", "nvmlSystemGetConfComputeState")
def _confidential_computing(runtime: Runtime, state: int) -> None:
    put(state, ctypes.c_uint, 0, 0, 0)


@function("p", "nvmlDeviceGetCount", "nvmlDeviceGetCount_v2")
def _count(runtime: Runtime, count: int) -> None:
    put(count, ctypes.c_uint, runtime.settings.count)


@function("ip", "nvmlDeviceGetHandleByIndex", "nvmlDeviceGetHandleByIndex_v2")
def _by_index(runtime: Runtime, index: int, handle: int) -> None:
    put(handle, ctypes.c_uint64, _device(runtime, index + 1).index + 1)


@function("sp", "nvmlDeviceGetHandleByUUID")
def _by_uuid(runtime: Runtime, text: bytes, handle: int) -> None:
    ids = [f"GPU-{runtime.machine.uuid(each)}".encode() for each in range(runtime.settings.count)]
    if text not in ids:
        raise Failure(_NOT_FOUND)
    put(handle, ctypes.c_uint64, ids.index(text) + 1)


@function("pp", "nvmlDeviceGetIndex", "nvmlDeviceGetMinorNumber")
def _index(runtime: Runtime, handle: int, index: int) -> None:
    put(index, ctypes.c_uint, _device(runtime, handle).index)


@function("ppi", "nvmlDeviceGetName")
def _name(runtime: Runtime, handle: int, text: int, room: int) -> None:
    put_text(text, room, Properties(_device(runtime, handle)).name)


@function("ppi", "nvmlDeviceGetUUID")
def _uuid(runtime: Runtime, handle: int, text: int, room: int) -> None:
    put_text(text, room, f"GPU-{runtime.machine.uuid(_device(runtime, handle).index)}")


@function("ppp", "nvmlDeviceGetCudaComputeCapability")
def _capability(runtime: Runtime, handle: int, major: int, minor: int) -> None:
    card = Properties(_device(runtime, handle))
    put(major, ctypes.c_int, card.major)
    put(minor, ctypes.c_int, card.minor)


@function("pp", "nvmlDeviceGetPciInfo", "nvmlDeviceGetPciInfo_v2", "nvmlDeviceGetPciInfo_v3")
def _pci(runtime: Runtime, handle: int, info: int) -> None:
    bus = Properties(_device(runtime, handle)).pci_bus_id
    place = b":%02X:00.0" % bus
    data = _PCI.pack(b"0000" + place, 0, bus, 0, _NVIDIA, 0, b"00000000" + place)
    ctypes.memmove(info, data, len(data))


@function("ppip", "nvmlDeviceGetP2PStatus")
def _peers(runtime: Runtime, first: int, second: int, _kind: int, status: int) -> None:
    put(status, ctypes.c_int, 0)


@function("pip", "nvmlDeviceGetCpuAffinity", "nvmlDeviceGetCpuAffinityWithinScope")
def _affinity(runtime: Runtime, handle: int, words: int, mask: int) -> None:
    """Every card is as near to one processor as to another."""
    every = (1 << (os.cpu_count() or 1)) - 1
    put(mask, ctypes.c_uint64, *((every >> 64 * word) % (1 << 64) for word in range(words)))


def _memory(device: Any) -> tuple[int, int, int, int]:
    """Return the board's size, what the driver keeps of it, what is free, and what is used."""
    if device.settings.description().unified_memory:
        raise Failure(library.not_supported)
    with device.controls.lock:
        device.controls.tell("reading")
        total, used = device.settings.total_bytes, device.context.ledger.used_bytes()
    kept = device.settings.hardware.driver_bytes
    return total + kept, kept, total - used, used


@function("pp", "nvmlDeviceGetMemoryInfo")
def _memory_info(runtime: Runtime, handle: int, info: int) -> None:
    board, kept, free, used = _memory(_device(runtime, handle))
    put(info, ctypes.c_uint64, board, free, used + kept)


@function("pp", "nvmlDeviceGetMemoryInfo_v2")
def _memory_info_v2(runtime: Runtime, handle: int, info: int) -> None:
    put(info + 8, ctypes.c_uint64, *_memory(_device(runtime, handle)))


@function("ppp", *(f"nvmlDeviceGetComputeRunningProcesses_v{each}" for each in (2, 3)))
def _processes(runtime: Runtime, handle: int, count: int, rows: int) -> None:
    device = _device(runtime, handle)
    with device.controls.lock:
        held = device.context.ledger.by_process() if device.settings.process_accounting else {}
    room = ctypes.c_uint.from_address(count).value
    put(count, ctypes.c_uint, len(held))
    if room < len(held):
        raise Failure(_INSUFFICIENT_SIZE)
    data = b"".join(_PROCESS.pack(*each, _NO_INSTANCE, _NO_INSTANCE) for each in held.items())
    ctypes.memmove(rows, data, len(data))


@function(
    "ppp",
    *(f"nvmlDeviceGet{k}RunningProcesses_v{v}" for k in ("Graphics", "MPSCompute") for v in (2, 3)),
)
def _no_processes(runtime: Runtime, handle: int, count: int, _rows: int) -> None:
    put(count, ctypes.c_uint, 0)
