"""CANN's runtime calls for devices and memory."""

import ctypes

from kvbudget_fake._emulation.libraries.library import Library, put
from kvbudget_fake._emulation.runtime import Runtime

library = Library("libascendcl.so", "acl", "npu", (107002, 107001, 207001, 107000, 207000))
library.succeeds("aclInit", "aclFinalize", "aclrtSynchronizeDevice", "aclrtSynchronizeStream")


@library.function("p", "aclrtGetDeviceCount")
def _count(runtime: Runtime, count: int) -> None:
    put(count, ctypes.c_uint, len(runtime.start()))


@library.function("p", "aclrtGetDevice")
def _current(runtime: Runtime, ordinal: int) -> None:
    put(ordinal, ctypes.c_int, runtime.thread.ordinal)


@library.function("i", "aclrtSetDevice")
def _select(runtime: Runtime, ordinal: int) -> None:
    library.device(runtime, ordinal)
    runtime.select(ordinal)


@library.function("ipp", "aclrtGetMemInfo")
def _memory(runtime: Runtime, _kind: int, free: int, total: int) -> None:
    for address, value in zip((free, total), library.device(runtime).mem_get_info(), strict=True):
        put(address, ctypes.c_size_t, value)


@library.function("pz", "aclrtMalloc", "aclrtMallocAlign32")
def _malloc(runtime: Runtime, result: int, nbytes: int) -> None:
    put(result, ctypes.c_uint64, library.device(runtime).malloc(nbytes).address)


@library.function("p", "aclrtFree")
def _free(runtime: Runtime, address: int) -> None:
    library.free(runtime, address)
