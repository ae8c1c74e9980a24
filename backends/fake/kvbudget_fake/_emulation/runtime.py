"""The C++ functions beneath ``torch.cuda`` and ``torch.accelerator``, answered by the fake.

Replacing these, not the public functions, also reaches names that were imported before the block.
"""

import uuid
from types import SimpleNamespace
from typing import Any

from kvbudget_fake._emulation import graphs, legacy_types
from kvbudget_fake._emulation.naming import check_index, device_named
from kvbudget_fake._emulation.session import Session
from kvbudget_fake._emulation.streams import Event, Stream


def properties(session: Session) -> SimpleNamespace:
    major, minor = session.compute_capability
    return SimpleNamespace(
        name=session.info.name,
        total_memory=session.device.mem_get_info()[1],  # The fake notes who reads its size.
        major=major,
        minor=minor,
        multi_processor_count=session.multiprocessors[0],
        max_threads_per_multi_processor=session.multiprocessors[1],
        warp_size=32,
        is_integrated=int(session.info.unified_memory),
        is_multi_gpu_board=0,
        uuid=uuid.uuid5(uuid.NAMESPACE_OID, session.device.identity()),
    )


def _nothing(*_: object, **__: object) -> None:
    pass


class _Runtime:
    def __init__(self, session: Session) -> None:
        self._session, self._device = session, session.device
        self._raw: dict[int, Any] = {}

    def select(self, index: int) -> int:
        check_index(index)
        return 0

    def synchronize(self, index: int = 0) -> None:
        self._session.refuse_while_capturing("waiting for the device")
        self._device.synchronize()

    def memory_info(self, index: int) -> tuple[int, int]:
        check_index(index)
        return self._device.mem_get_info()

    def stats(self, index: int) -> dict[str, Any]:
        check_index(index)
        return self._device.statistics()

    def reset_peaks(self, index: int) -> None:
        check_index(index)
        self._device.reset_peaks()

    def current_stream(self, index: int) -> Any:
        return Stream(stream_id=self._session.thread.stream_id)

    def set_stream(self, stream_id: int, **_: int) -> None:
        self._session.thread.stream_id = stream_id

    def raw_allocate(self, nbytes: int, stream_id: int) -> int:
        if handle := self._session.allocate(nbytes, stream_id):
            self._raw[handle.address] = handle
        return int(handle.address) if handle else 0

    def raw_release(self, address: int) -> None:
        if address and address not in self._raw:
            raise RuntimeError(f"invalid device pointer: {address:#x}")
        self._session.release(self._raw.pop(address, None))


def patches(session: Session) -> dict[str, object]:
    runtime, device = _Runtime(session), session.device
    count = int(session.device_type == "cuda")
    accelerator = device_named(session.device_type)
    native = {
        "_get_accelerator": lambda check=False: accelerator,
        "_host_emptyCache": _nothing,
        "_cuda_getDeviceCount": lambda: count,
        "_cuda_getArchFlags": lambda: "sm_{}{}".format(*session.compute_capability),
        "_cuda_getDevice": lambda: 0,
        "_cuda_setDevice": check_index,
        "_cuda_synchronize": runtime.synchronize,
        "_cuda_ipc_collect": _nothing,
        "_cuda_sleep": _nothing,
        "_cuda_getCurrentStream": lambda index: (session.thread.stream_id, 0, 0),
        "_cuda_getCurrentRawStream": lambda index: session.thread.stream_id,
        "_cuda_getDefaultStream": lambda index: (0, 0, 0),
        "_cuda_setStream": runtime.set_stream,
        "_cuda_emptyCache": device.empty_cache,
        "_cuda_memoryStats": runtime.stats,
        "_cuda_resetPeakMemoryStats": runtime.reset_peaks,
        "_cuda_resetAccumulatedMemoryStats": _nothing,
        "_cuda_getAllocatorBackend": lambda: "native",
        "_cuda_clearCublasWorkspaces": session.release_workspaces,
        "_cuda_cudaCachingAllocator_raw_alloc": runtime.raw_allocate,
        "_cuda_cudaCachingAllocator_raw_delete": runtime.raw_release,
        "_accelerator_getAccelerator": lambda: accelerator,
        "_accelerator_getDeviceIndex": lambda: 0,
        "_accelerator_setDeviceIndex": check_index,
        "_accelerator_exchangeDevice": runtime.select,
        "_accelerator_maybeExchangeDevice": runtime.select,
        "_accelerator_synchronizeDevice": runtime.synchronize,
        "_accelerator_getStream": runtime.current_stream,
        "_accelerator_setStream": lambda stream: runtime.set_stream(stream.stream_id),
        "_accelerator_isAllocatorInitialized": lambda: True,
        "_accelerator_emptyCache": device.empty_cache,
        "_accelerator_emptyHostCache": _nothing,
        "_accelerator_getDeviceStats": runtime.stats,
        "_accelerator_resetPeakStats": runtime.reset_peaks,
        "_accelerator_resetAccumulatedStats": _nothing,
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
        "_get_device_properties": lambda index: properties(session),
        "default_generators": (session.generator,),
        "nvtx._nvtx": SimpleNamespace(
            **dict.fromkeys(
                ["rangePushA", "rangePop", "rangeStartA", "rangeEnd", "markA"], _nothing
            )
        ),
        "graphs._cuda_isCurrentStreamCapturing": lambda: session.capture is not None,
        "graphs._graph_pool_handle": graphs.MemPool,
        "graphs.graph.default_capture_stream": None,
        **dict.fromkeys(["Stream", "streams.Stream"], Stream),
        **dict.fromkeys(["Event", "streams.Event"], Event),
        **dict.fromkeys(["CUDAGraph", "graphs.CUDAGraph"], graphs.Graph),
        **dict.fromkeys(["MemPool", "memory.MemPool"], graphs.MemPool),
        **dict.fromkeys(["use_mem_pool", "memory.use_mem_pool"], graphs.use_mem_pool),
        **legacy_types.TYPES,
    }
    return {
        **{f"torch._C.{name}": value for name, value in native.items()},
        **{f"torch.cuda.{name}": value for name, value in cuda.items()},
    }
