"""The C++ functions beneath ``torch.cuda`` and ``torch.accelerator``, answered by the fake.

Replacing these, not the public functions, also reaches names that were imported before the block.
"""

import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

from kvbudget import MiB, UnsupportedError
from kvbudget_fake._emulation import blas, graphs, legacy_types
from kvbudget_fake._emulation.allocator import Allocator
from kvbudget_fake._emulation.naming import check_index, device_named
from kvbudget_fake._emulation.reading import warn
from kvbudget_fake._emulation.session import Session
from kvbudget_fake._emulation.streams import Event, Stream

_RANGE_MARKERS = "rangePushA", "rangePop", "rangeStartA", "rangeEnd", "markA"
_NOT_EMULATED = {
    "pinned host memory's statistics": (
        *("_C._cuda_hostMemoryStats", "_C._cuda_resetPeakHostMemoryStats"),
        "_C._cuda_resetAccumulatedHostMemoryStats",
    ),
    "another allocator": (
        *("_C._cuda_changeCurrentAllocator", "_C._cuda_customAllocator"),
        "_C._cuda_cudaCachingAllocator_enable",
    ),
    "a library's handle": ("_C._cuda_getCurrentBlasHandle", "_C._cuda_getCurrentSolverHandle"),
    "another library's stream": ("_C._cuda_getStreamFromExternal",),
    "a sensor or the card's load": ("cuda._get_pynvml_handler",),
    "the list of supported types": ("_C._accelerator_getDeviceCapability",),
}


def _nothing(*_: object, **__: object) -> None:
    pass


def _refusal(subject: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise UnsupportedError(f"{subject} is not emulated; run this step on a real device")

    return refuse


def _record_history(enabled: object, *_: object) -> None:
    if enabled:
        warn("an emulated memory snapshot has no history; use kvbudget.testing's watcher")


class _Runtime:
    def __init__(self, session: Session) -> None:
        self._session, self._device = session, session.device

    def select(self, index: int) -> int:
        check_index(index)
        return 0

    def synchronize(self, index: int = 0) -> None:
        self._session.refuse_while_capturing("waiting for the device")
        self._device.synchronize()

    def memory_info(self, index: int) -> tuple[int, int]:
        check_index(index)
        return self._device.mem_get_info()

    def used_bytes(self, device: Any = None) -> int:
        free, total = self._device.mem_get_info()
        return total - free

    def processes(self, device: Any = None) -> str:
        used = (self._device.process_bytes() or 0) / MiB
        return f"GPU:0\nprocess {os.getpid():>10d} uses {used:>12.3f} MB GPU memory"

    def current_stream(self, index: int) -> Any:
        check_index(index)
        return Stream(stream_id=self._session.thread.stream_id)

    def set_stream(self, stream_id: int, **_: int) -> None:
        self._session.thread.stream_id = stream_id


def patches(session: Session) -> dict[str, object]:
    runtime, allocator, device = _Runtime(session), Allocator(session), session.device
    count = int(session.device_type == "cuda")
    accelerator = device_named(session.device_type)
    native = {
        "_get_accelerator": lambda check=False: accelerator,
        "_host_emptyCache": _nothing,
        "_cuda_getDeviceCount": lambda: count,
        "_cuda_getArchFlags": lambda: f"sm_{session.card.major}{session.card.minor}",
        "_cuda_getDevice": lambda: 0,
        "_cuda_setDevice": check_index,
        "_cuda_canDeviceAccessPeer": lambda index, peer: False,
        "_cuda_synchronize": runtime.synchronize,
        "_cuda_ipc_collect": _nothing,
        "_cuda_sleep": _nothing,
        "_cuda_getCurrentStream": lambda index: (runtime.current_stream(index).stream_id, 0, 0),
        "_cuda_getCurrentRawStream": lambda index: session.thread.stream_id,
        "_cuda_getDefaultStream": lambda index: (0, 0, 0),
        "_cuda_setStream": runtime.set_stream,
        "_cuda_get_sync_debug_mode": lambda: 0,
        "_cuda_set_sync_debug_mode": lambda mode: mode and _refusal("sync debugging")(),
        "_cuda_emptyCache": device.empty_cache,
        "_cuda_memoryStats": allocator.statistics,
        "_cuda_memorySnapshot": allocator.snapshot,
        "_cuda_record_memory_history": _record_history,
        "_cuda_record_memory_history_legacy": _record_history,
        "_cuda_resetPeakMemoryStats": allocator.reset_peaks,
        "_cuda_resetAccumulatedMemoryStats": allocator.reset_totals,
        "_cuda_setMemoryFraction": allocator.set_fraction,
        "_cuda_getMemoryFraction": lambda index: session.fraction,
        "_cuda_getAllocatorBackend": lambda: "native",
        "_cuda_clearCublasWorkspaces": session.release_workspaces,
        "_cuda_getCublasWorkspaceSize": lambda: blas.workspace_bytes(session),
        "_cuda_cudaCachingAllocator_raw_alloc": allocator.raw_allocate,
        "_cuda_cudaCachingAllocator_raw_delete": allocator.raw_release,
        "_accelerator_getAccelerator": lambda: accelerator,
        "_accelerator_getDeviceIndex": lambda: 0,
        "_accelerator_setDeviceIndex": check_index,
        "_accelerator_exchangeDevice": runtime.select,
        "_accelerator_maybeExchangeDevice": runtime.select,
        "_accelerator_synchronizeDevice": runtime.synchronize,
        "_accelerator_getStream": runtime.current_stream,
        "_accelerator_setStream": lambda stream: runtime.set_stream(stream.stream_id),
        "_accelerator_isAllocatorInitialized": lambda: True,
        "_accelerator_setAllocatorSettings": allocator.check_settings,
        "_accelerator_emptyCache": device.empty_cache,
        "_accelerator_emptyHostCache": _nothing,
        "_accelerator_getDeviceStats": allocator.statistics,
        "_accelerator_resetPeakStats": allocator.reset_peaks,
        "_accelerator_resetAccumulatedStats": allocator.reset_totals,
        "_accelerator_getMemoryInfo": runtime.memory_info,
    }
    cuda = {
        "_initialized": True,
        "_is_in_bad_fork": lambda: False,
        "_cached_device_count": count,
        "_cudart": SimpleNamespace(
            cudaMemGetInfo=runtime.memory_info,
            cudaProfilerStart=lambda: 0,
            cudaProfilerStop=lambda: 0,
            cudaError=SimpleNamespace(success=0),
        ),
        "_exchange_device": runtime.select,
        "_maybe_exchange_device": runtime.select,
        "_get_device_properties": lambda index: session.card,
        "device_memory_used": runtime.used_bytes,
        "default_generators": (session.generator,),
        "nvtx._nvtx": SimpleNamespace(**dict.fromkeys(_RANGE_MARKERS, _nothing)),
        "graphs._cuda_isCurrentStreamCapturing": lambda: session.thread.capture is not None,
        "graphs._graph_pool_handle": graphs.new_pool_id,
        "graphs.graph.default_capture_stream": None,
        # torch's own classes, which may have been imported before the block, make these as well.
        "Stream.__new__": lambda _, *args, **kwargs: Stream(*args, **kwargs),
        "Event.__new__": lambda _, *args, **kwargs: Event(*args, **kwargs),
        "CUDAGraph.__new__": lambda _, *args, **kwargs: graphs.Graph(*args, **kwargs),
        **dict.fromkeys(["Stream", "streams.Stream"], Stream),
        **dict.fromkeys(["Event", "streams.Event"], Event),
        **dict.fromkeys(["CUDAGraph", "graphs.CUDAGraph"], graphs.Graph),
        **dict.fromkeys(["MemPool", "memory.MemPool"], graphs.MemPool),
        **dict.fromkeys(["use_mem_pool", "memory.use_mem_pool"], graphs.use_mem_pool),
        **dict.fromkeys(["list_gpu_processes", "memory.list_gpu_processes"], runtime.processes),
        **legacy_types.TYPES,
    }
    return {
        **{f"torch._C.{name}": value for name, value in native.items()},
        **{f"torch.cuda.{name}": value for name, value in cuda.items()},
        **{f"torch.{n}": _refusal(what) for what, names in _NOT_EMULATED.items() for n in names},
        "torch.accelerator.Graph": graphs.AcceleratorGraph,
    }
