"""NCCL as engines call it directly. No values pass, so what is received is unknown."""

import ctypes

from kvbudget_fake._emulation.libraries import copying
from kvbudget_fake._emulation.libraries.library import Library, put
from kvbudget_fake._emulation.runtime import Runtime

VERSION = 2, 28, 9

library = Library("libnccl.so", "nccl", "cuda", (2, 4, 1, 4, 5))
library.names_errors("ncclGetErrorString", {0: "no error", 4: "invalid argument"})
library.succeeds("ncclGetUniqueId", "ncclGroupStart", "ncclGroupEnd", "ncclSend")
library.succeeds("ncclCommDestroy", "ncclCommAbort", "ncclCommFinalize")


@library.function("p", "ncclGetVersion")
def _version(runtime: Runtime, version: int) -> None:
    put(version, ctypes.c_int, VERSION[0] * 10000 + VERSION[1] * 100 + VERSION[2])


@library.function("pi", "ncclCommInitRank", "ncclCommInitRankConfig")
def _start(runtime: Runtime, communicator: int, ranks: int) -> None:
    put(communicator, ctypes.c_uint64, ranks)


@library.function(
    "pp", "ncclAllReduce", "ncclAllGather", "ncclReduceScatter", "ncclReduce", "ncclBroadcast"
)
def _collective(runtime: Runtime, _source: int, target: int) -> None:
    copying.forget(target)


@library.function("p", "ncclRecv")
def _receive(runtime: Runtime, target: int) -> None:
    copying.forget(target)
