"""CUDA's runtime, and its driver's calls for memory."""

import ctypes
import itertools
from collections.abc import Callable

from kvbudget import MiB
from kvbudget_fake._emulation.hardware import Properties
from kvbudget_fake._emulation.libraries import copying
from kvbudget_fake._emulation.libraries.library import F, Failure, Library, put
from kvbudget_fake._emulation.runtime import Runtime

VERSION, DRIVER_RELEASE = 13000, "580.95.05"
_GRANULE = 2 * MiB
_CODES = 3, 101, 2, 1, 801
_MESSAGES = {
    0: "no error",
    1: "invalid argument",
    2: "out of memory",
    3: "initialization error",
    101: "invalid device ordinal",
}
_MULTIPROCESSORS, _MAJOR, _MINOR, _VIRTUAL_MEMORY = 16, 75, 76, 102
_RANGES_ADDRESS, _RANGE_STEP = 1 << 61, 1 << 44

cudart = Library("libcudart.so", "cuda", "cuda", _CODES)
driver = Library("libcuda.so", "cu", "cuda", _CODES)
cudart.names_errors("cudaGetErrorString", _MESSAGES)
cudart.succeeds("cudaDeviceSynchronize", "cudaStreamSynchronize")
cudart.succeeds("cudaHostRegister", "cudaHostUnregister", "cudaProfilerStart", "cudaProfilerStop")
driver.succeeds("cuInit", "cuCtxSynchronize", "cuStreamSynchronize", "cuCtxSetCurrent")
driver.succeeds("cuMemSetAccess", "cuMemAddressFree")
_texts = {code: ctypes.create_string_buffer(text.encode()) for code, text in _MESSAGES.items()}
_ranges = itertools.count()


def _both(signature: str, runtimes: str, *drivers: str) -> Callable[[F], F]:
    return lambda f: cudart.function(signature, runtimes)(driver.function(signature, *drivers)(f))


@cudart.function("", "cudaPeekAtLastError")
def _peek(runtime: Runtime) -> int:
    return cudart.last_error


@cudart.function("", "cudaGetLastError")
def _last_error(runtime: Runtime) -> int:
    code, cudart.last_error = cudart.last_error, 0
    return code


@driver.function("ip", "cuGetErrorString", "cuGetErrorName")
def _error_text(runtime: Runtime, code: int, text: int) -> None:
    put(text, ctypes.c_uint64, ctypes.addressof(_texts[code]))


@cudart.function("p", "cudaRuntimeGetVersion")
@_both("p", "cudaDriverGetVersion", "cuDriverGetVersion")
def _version(runtime: Runtime, version: int) -> None:
    put(version, ctypes.c_int, VERSION)


@_both("p", "cudaGetDeviceCount", "cuDeviceGetCount")
def _count(runtime: Runtime, count: int) -> None:
    put(count, ctypes.c_int, len(runtime.start()))


@_both("p", "cudaGetDevice", "cuCtxGetDevice")
def _current(runtime: Runtime, ordinal: int) -> None:
    put(ordinal, ctypes.c_int, runtime.thread.ordinal)


@cudart.function("i", "cudaSetDevice")
def _select(runtime: Runtime, ordinal: int) -> None:
    cudart.device(runtime, ordinal)
    runtime.select(ordinal)


@driver.function("pi", "cuDeviceGet")
def _get(runtime: Runtime, result: int, ordinal: int) -> None:
    driver.device(runtime, ordinal)
    put(result, ctypes.c_int, ordinal)


@driver.function("p", "cuCtxGetCurrent")
def _context(runtime: Runtime, context: int) -> None:
    put(context, ctypes.c_uint64, runtime.thread.ordinal + 1)


@driver.function("pi", "cuDevicePrimaryCtxRetain")
def _retain(runtime: Runtime, context: int, ordinal: int) -> None:
    put(context, ctypes.c_uint64, ordinal + 1)


@_both("pii", "cudaDeviceGetAttribute", "cuDeviceGetAttribute")
def _attribute(runtime: Runtime, value: int, which: int, ordinal: int) -> None:
    """Any other feature, such as multicast or a fabric, is absent."""
    card = Properties(cudart.device(runtime, ordinal))
    known = {_MULTIPROCESSORS: card.multi_processor_count, _MAJOR: card.major, _MINOR: card.minor}
    put(value, ctypes.c_int, (known | {_VIRTUAL_MEMORY: 1}).get(which, 0))


@_both("pp", "cudaMemGetInfo", "cuMemGetInfo", "cuMemGetInfo_v2")
def _memory(runtime: Runtime, free: int, total: int) -> None:
    for address, value in zip((free, total), cudart.device(runtime).mem_get_info(), strict=True):
        put(address, ctypes.c_size_t, value)


@_both("pz", "cudaMalloc", "cuMemAlloc", "cuMemAlloc_v2")
def _malloc(runtime: Runtime, result: int, nbytes: int) -> None:
    device = cudart.device(runtime)
    put(result, ctypes.c_uint64, device.malloc(nbytes).address if nbytes else 0)


@_both("p", "cudaFree", "cuMemFree", "cuMemFree_v2")
def _free(runtime: Runtime, address: int) -> None:
    cudart.free(runtime, address)


@cudart.function("piz", "cudaMemset", "cudaMemsetAsync")
@driver.function("piz", "cuMemsetD8", "cuMemsetD8_v2", "cuMemsetD8Async")
def _fill(runtime: Runtime, address: int, byte: int, nbytes: int) -> None:
    copying.fill(address, byte % 256, nbytes)


@cudart.function("ppz", "cudaMemcpy", "cudaMemcpyAsync")
def _copy(runtime: Runtime, target: int, source: int, nbytes: int) -> None:
    copying.copy(target, source, nbytes)


class _Mappings:
    """Physical memory goes back once its handle is released and no range maps it."""

    def __init__(self) -> None:
        self.mapped: dict[int, int] = {}
        self.released: set[int] = set()

    @classmethod
    def of(cls, runtime: Runtime) -> "_Mappings":
        mappings: _Mappings = runtime.process.extensions.setdefault(cls, cls())
        return mappings

    def collect(self, runtime: Runtime) -> None:
        for handle in self.released - set(self.mapped.values()):
            self.released.remove(handle)
            driver.free(runtime, handle)


@driver.function("p", "cuMemGetAllocationGranularity")
def _granularity(runtime: Runtime, result: int) -> None:
    put(result, ctypes.c_size_t, _GRANULE)


@driver.function("pz", "cuMemAddressReserve")
def _reserve(runtime: Runtime, result: int, nbytes: int) -> None:
    put(result, ctypes.c_uint64, _RANGES_ADDRESS + next(_ranges) * _RANGE_STEP)


@driver.function("pzp", "cuMemCreate")
def _create(runtime: Runtime, result: int, nbytes: int, properties: int) -> None:
    """The fourth number of the properties is the card's ordinal."""
    if not nbytes or nbytes % _GRANULE:
        raise Failure(driver.bad_value)
    ordinal = ctypes.c_int.from_address(properties + 12).value if properties else None
    put(result, ctypes.c_uint64, driver.device(runtime, ordinal).malloc(nbytes).address)


@driver.function("pzzp", "cuMemMap")
def _map(runtime: Runtime, address: int, _nbytes: int, _offset: int, handle: int) -> None:
    _Mappings.of(runtime).mapped[address] = handle


@driver.function("pz", "cuMemUnmap")
def _unmap(runtime: Runtime, address: int, nbytes: int) -> None:
    mappings = _Mappings.of(runtime)
    mappings.mapped = {at: h for at, h in mappings.mapped.items() if not 0 <= at - address < nbytes}
    mappings.collect(runtime)


@driver.function("p", "cuMemRelease")
def _release(runtime: Runtime, handle: int) -> None:
    mappings = _Mappings.of(runtime)
    mappings.released.add(handle)
    mappings.collect(runtime)
