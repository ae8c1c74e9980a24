"""Calls that are made to fail: by a switched-off capability, a fault, or the process's end."""

import attrs

from kvbudget import Capability, CapabilityError, DeviceError, InputError

_CAPABILITIES = {
    "mem_get_info": None,
    "reserved": Capability.RESERVED,
    **dict.fromkeys(["malloc", "free"], Capability.RAW_ALLOCATION),
    **dict.fromkeys(["allocator_stats", "allocated"], Capability.ALLOCATOR_STATS),
    "reset_peaks": Capability.PEAK_RESET,
    "memory_limits": Capability.LIMITS,
    **dict.fromkeys(["allocate", "release"], Capability.CACHED_ALLOCATION),
    "empty_cache": Capability.EMPTY_CACHE,
    "synchronize": Capability.SYNCHRONIZE,
    "process_bytes": Capability.PROCESS_ACCOUNTING,
    **dict.fromkeys(["capture_graph", "release_graph"], Capability.GRAPH_CAPTURE),
    "identity": Capability.IDENTITY,
    "describe": Capability.DESCRIPTION,
    "torch_device": Capability.TORCH,
}


@attrs.define
class _Fault:
    error: BaseException
    calls_to_spare: int


class Faults:
    def __init__(self, missing: dict[Capability, str]) -> None:
        self.closed = False
        self._missing = {
            method: f"the device lacks the {capability} capability: {missing[capability]}"
            for method, capability in _CAPABILITIES.items()
            if capability is not None and capability in missing
        }
        self._waiting: dict[str, list[_Fault]] = {}

    def inject(self, method: str, error: BaseException | None, after: int) -> None:
        if method not in _CAPABILITIES:
            raise InputError(f"cannot make {method!r} fail; choose from {', '.join(_CAPABILITIES)}")
        fault = _Fault(error or DeviceError(f"injected fault in {method}"), after)
        self._waiting.setdefault(method, []).append(fault)

    def check(self, method: str) -> None:
        if self.closed:
            raise DeviceError(f"{method} was called after this process closed the fake device")
        if method in self._missing:
            raise CapabilityError(self._missing[method])
        if waiting := self._waiting.get(method):
            if waiting[0].calls_to_spare <= 0:
                raise waiting.pop(0).error
            waiting[0].calls_to_spare -= 1
