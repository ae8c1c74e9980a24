"""The C++ functions beneath ``torch.cuda`` and ``torch.accelerator``, answered by the fake.

Replacing these, not the public functions, also reaches names that were imported before the block.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

import torch

from kvbudget import MiB, UnsupportedError
from kvbudget_fake._device.notices import warn
from kvbudget_fake._emulation import blas, graphs, ipc, legacy_types
from kvbudget_fake._emulation.allocator import Allocator
from kvbudget_fake._emulation.naming import device_named
from kvbudget_fake._emulation.session import Emulation, Session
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
    "a library's handle": ("_C._cuda_getCurrentSolverHandle",),
    "a sensor or the card's load": ("cuda._get_pynvml_handler",),
    "the list of supported types": ("_C._accelerator_getDeviceCapability",),
}


def _nothing(*_: object, **__: object) -> None:
    pass


def _succeed(*_: object) -> int:
    return 0


def _own_copy(function: Any, path: str) -> Callable[..., Any]:
    """Dynamo knows a function by its identity, and pickle by its name."""

    def copy(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    copy.__module__, _, copy.__qualname__ = path.rpartition(".")
    return copy


def _refusal(subject: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise UnsupportedError(f"{subject} is not emulated; run this step on a real device")

    return refuse


class _Generators:
    """``torch.cuda.default_generators``."""

    def __init__(self, emulation: Emulation) -> None:
        self._emulation = emulation

    def __len__(self) -> int:
        return len(self._emulation.runtime.visible())

    def __getitem__(self, ordinal: int) -> Any:
        return self._emulation.session(range(len(self))[ordinal]).generator


class _Calls:
    def __init__(self, emulation: Emulation) -> None:
        self._emulation, self._runtime = emulation, emulation.runtime
        self.sync_debug_mode = 0

    def _session(self, device: Any) -> Session:
        return self._emulation.session_for(device) or self._emulation.session()

    def count(self, *, starting: bool) -> int:
        """torch counts through NVML until it has started, so as to leave the driver alone."""
        if self._emulation.device_type != "cuda":
            return 0
        return len(self._runtime.start() if starting else self._runtime.visible())

    def current(self) -> int:
        return self._emulation.session().ordinal

    def select(self, ordinal: int) -> int:
        if ordinal < 0:
            return -1
        return self._runtime.select(self._emulation.session(ordinal).ordinal)

    def synchronize(self, ordinal: int | None = None) -> None:
        self._emulation.refuse_while_capturing("waiting for the device")
        self._emulation.session(ordinal).device.synchronize()

    def memory_info(self, ordinal: int) -> tuple[int, int]:
        return self._emulation.session(ordinal).device.mem_get_info()

    def used_bytes(self, device: Any = None) -> int:
        return self._session(device).device.context.ledger.used_bytes()

    def processes(self, device: Any = None) -> str:
        session = self._session(device)
        held = session.device.context.ledger.by_process()
        lines = [f"process {p:>10d} uses {n / MiB:>12.3f} MB GPU memory" for p, n in held.items()]
        return "\n".join([f"GPU:{session.ordinal}", *(lines or ["no processes are running"])])

    def stream_id(self, ordinal: int) -> int:
        return self._emulation.session(ordinal).thread.stream_id

    def packed(self, stream_id: int, ordinal: int) -> tuple[int, int, int]:
        return stream_id, self._emulation.session(ordinal).ordinal, 0

    def set_stream(self, stream_id: int, device_index: int, **_: int) -> None:
        self.select(device_index)
        self._emulation.session().thread.stream_id = stream_id

    def set_sync_debug_mode(self, mode: int) -> None:
        if mode:
            warn("sync debugging is not emulated, so no wait for the device will be reported")
        self.sync_debug_mode = mode

    def blas_handle(self) -> int:
        blas.take_workspace(self._emulation.session())
        return 1

    def release_workspaces(self) -> None:
        for session in self._emulation.sessions.values():
            session.release_workspaces()

    def architecture(self) -> str:
        major, minor = self._runtime.settings.description().compute_capability or (8, 0)
        return f"sm_{major}{minor}"


def patches(emulation: Emulation) -> dict[str, object]:
    calls, allocator, process = _Calls(emulation), Allocator(emulation), emulation.runtime.process
    accelerator, generators = device_named(emulation.device_type), _Generators(emulation)
    native = {
        "_get_accelerator": lambda check=False: accelerator,
        "_host_emptyCache": _nothing,
        "_cuda_init": emulation.initialize,
        "_cuda_getDeviceCount": lambda: calls.count(starting=True),
        "_cuda_getArchFlags": calls.architecture,
        "_cuda_getDevice": calls.current,
        "_cuda_setDevice": calls.select,
        "_cuda_hasPrimaryContext": lambda at: emulation.session(at).device.context.is_open,
        "_cuda_canDeviceAccessPeer": lambda ordinal, peer: ordinal != peer,
        "_cuda_synchronize": calls.synchronize,
        "_cuda_ipc_collect": ipc.collect,
        "_cuda_sleep": _nothing,
        "_cuda_getCurrentStream": lambda at: calls.packed(calls.stream_id(at), at),
        "_cuda_getCurrentRawStream": calls.stream_id,
        "_cuda_getDefaultStream": lambda ordinal: calls.packed(0, ordinal),
        "_cuda_getStreamFromExternal": calls.packed,
        "_cuda_setStream": calls.set_stream,
        "_cuda_get_sync_debug_mode": lambda: calls.sync_debug_mode,
        "_cuda_set_sync_debug_mode": calls.set_sync_debug_mode,
        "_cuda_emptyCache": allocator.empty_cache,
        "_cuda_memoryStats": allocator.statistics,
        "_cuda_memorySnapshot": allocator.snapshot,
        "_cuda_record_memory_history": allocator.record_history,
        "_cuda_record_memory_history_legacy": allocator.record_history_legacy,
        "_cuda_isHistoryEnabled": allocator.is_recording,
        "_cuda_getMemoryMetadata": allocator.metadata,
        "_cuda_setMemoryMetadata": allocator.set_metadata,
        "_cuda_attach_out_of_memory_observer": emulation.out_of_memory_observers.append,
        "_cuda_resetPeakMemoryStats": allocator.reset_peaks,
        "_cuda_resetAccumulatedMemoryStats": allocator.reset_totals,
        "_cuda_setMemoryFraction": allocator.set_fraction,
        "_cuda_getMemoryFraction": allocator.fraction,
        "_cuda_getAllocatorBackend": allocator.backend,
        "_cuda_getCurrentBlasHandle": calls.blas_handle,
        "_cuda_clearCublasWorkspaces": calls.release_workspaces,
        "_cuda_getCublasWorkspaceSize": lambda: blas.workspace_bytes(emulation.session()),
        "_cuda_cudaCachingAllocator_is_enabled": lambda: process.config.caches,
        "_cuda_cudaCachingAllocator_raw_alloc": allocator.raw_allocate,
        "_cuda_cudaCachingAllocator_raw_delete": allocator.raw_release,
        "_cuda_cudaCachingAllocator_set_allocator_settings": process.change_settings,
        "_accelerator_getAccelerator": lambda: accelerator,
        "_accelerator_getDeviceIndex": calls.current,
        "_accelerator_setDeviceIndex": calls.select,
        "_accelerator_exchangeDevice": calls.select,
        "_accelerator_maybeExchangeDevice": calls.select,
        "_accelerator_synchronizeDevice": calls.synchronize,
        "_accelerator_getStream": lambda at: Stream(at, stream_id=calls.stream_id(at)),
        "_accelerator_setStream": lambda s: calls.set_stream(s.stream_id, s.device_index),
        "_accelerator_getDefaultGenerator": generators.__getitem__,
        "_accelerator_isAllocatorInitialized": lambda: True,
        "_accelerator_getAllocatorSettings": allocator.settings,
        "_accelerator_setAllocatorSettings": process.change_settings,
        "_accelerator_emptyCache": allocator.empty_cache,
        "_accelerator_emptyHostCache": _nothing,
        "_accelerator_getDeviceStats": allocator.statistics,
        "_accelerator_resetPeakStats": allocator.reset_peaks,
        "_accelerator_resetAccumulatedStats": allocator.reset_totals,
        "_accelerator_getMemoryInfo": calls.memory_info,
    }
    cuda = {
        "_initialized": emulation.is_initialized or emulation.runtime.process.has_context,
        "_queued_calls": [],
        "_lazy_seed_tracker": type(torch.cuda._lazy_seed_tracker)(),
        "_cached_device_count": None,
        "_cudart": SimpleNamespace(
            cudaMemGetInfo=calls.memory_info,
            cudaError=SimpleNamespace(success=0),
            **dict.fromkeys(["cudaProfilerStart", "cudaProfilerStop"], _succeed),
            **dict.fromkeys(["cudaHostRegister", "cudaHostUnregister"], _succeed),
        ),
        "default_generators": generators,
        "nvtx._nvtx": SimpleNamespace(**dict.fromkeys(_RANGE_MARKERS, _nothing)),
        "graphs._cuda_isCurrentStreamCapturing": lambda: emulation.thread.capture is not None,
        "graphs._graph_pool_handle": graphs.new_pool_id,
        "graphs.graph.default_capture_stream": None,
        # torch's own classes, which may have been imported before the block, make these as well.
        "Stream.__new__": lambda _, *args, **kwargs: Stream(*args, **kwargs),
        "ExternalStream.__new__": lambda _, at, device=None: Stream(device, stream_ptr=at),
        "Event.__new__": lambda _, *args, **kwargs: Event(*args, **kwargs),
        "CUDAGraph.__new__": lambda _, *args, **kwargs: graphs.Graph(*args, **kwargs),
        **dict.fromkeys(["Stream", "streams.Stream"], Stream),
        **dict.fromkeys(["Event", "streams.Event"], Event),
        **dict.fromkeys(["CUDAGraph", "graphs.CUDAGraph"], graphs.Graph),
        **dict.fromkeys(["MemPool", "memory.MemPool"], graphs.MemPool),
        **dict.fromkeys(["use_mem_pool", "memory.use_mem_pool"], graphs.use_mem_pool),
        **legacy_types.TYPES,
    }
    functions = {f"torch._C.{name}": value for name, value in native.items()} | {
        "torch.cuda._is_in_bad_fork": lambda: emulation.runtime.was_forked,
        "torch.cuda._device_count_nvml": lambda: calls.count(starting=False),
        "torch.cuda._exchange_device": calls.select,
        "torch.cuda._maybe_exchange_device": calls.select,
        "torch.cuda._get_device_properties": lambda ordinal: emulation.session(ordinal).card,
        "torch.cuda.device_memory_used": calls.used_bytes,
        "torch.cuda.list_gpu_processes": calls.processes,
        "torch.cuda.memory.list_gpu_processes": calls.processes,
    }
    return {
        **{path: _own_copy(function, path) for path, function in functions.items()},
        **{f"torch.cuda.{name}": value for name, value in cuda.items()},
        **{f"torch.{n}": _refusal(what) for what, names in _NOT_EMULATED.items() for n in names},
        "torch.accelerator.Graph": graphs.AcceleratorGraph,
    }
