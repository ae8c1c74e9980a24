"""Just enough of a CUDA build of torch, and of NVML, to reach the CUDA backend's own decisions."""

import sys
from contextlib import nullcontext
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

from kvbudget import GiB

UUID = "6f1c2d3e-0000-4000-8000-123456789abc"


class StubCuda:
    """One GPU that is already started, so that listing it needs no child process."""

    def __init__(self):
        self.free_bytes, self.total_bytes = 70 * GiB, 80 * GiB
        self.reserved_bytes = 0
        self.fraction = 1.0
        self.integrated = False
        self.allocator = "native"
        self.CUDAGraph = object

    def get_device_properties(self, index):
        return SimpleNamespace(
            name="Stub",
            total_memory=self.total_bytes,
            major=9,
            minor=4,
            is_integrated=self.integrated,
            uuid=UUID,
        )

    def mem_get_info(self, index):
        return self.free_bytes, self.total_bytes

    def memory_stats_as_nested_dict(self, index):
        counter = {"all": {"current": self.reserved_bytes, "peak": self.reserved_bytes}}
        return {"allocated_bytes": counter, "reserved_bytes": counter}

    def get_per_process_memory_fraction(self, index):
        return self.fraction

    def get_allocator_backend(self):
        return self.allocator

    def device(self, index):
        return nullcontext()

    is_initialized = is_available = staticmethod(lambda: True)
    device_count = staticmethod(lambda: 1)
    current_device = staticmethod(lambda: 0)
    set_device = synchronize = empty_cache = reset_peak_memory_stats = staticmethod(lambda *_: None)


class StubNvml:
    """Replaces the functions of the real pynvml, whose errors and constants stay."""

    def __init__(self, pynvml):
        self._pynvml = pynvml
        self.uuid = f"GPU-{UUID}"
        self.mig_mode = None
        self.refusal = None
        self.processes = []

    def nvmlInit(self):
        pass

    def nvmlDeviceGetHandleByUUID(self, uuid):
        if uuid != self.uuid:
            raise self._pynvml.NVMLError(self._pynvml.NVML_ERROR_NOT_FOUND)

    def nvmlDeviceGetMigMode(self, card):
        if self.mig_mode is None:
            raise self._pynvml.NVMLError(self._pynvml.NVML_ERROR_NOT_SUPPORTED)
        return [self.mig_mode, self.mig_mode]

    def nvmlDeviceGetComputeRunningProcesses(self, card):
        if self.refusal is not None:
            raise self._pynvml.NVMLError(self.refusal)
        return [SimpleNamespace(pid=pid, usedGpuMemory=used) for pid, used in self.processes]


def install_torch(monkeypatch):
    torch = SimpleNamespace(
        __spec__=ModuleSpec("torch", None),
        version=SimpleNamespace(__version__="2.14.1", cuda="13.0", hip=None),
        cuda=StubCuda(),
        OutOfMemoryError=type("OutOfMemoryError", (RuntimeError,), {}),
    )
    monkeypatch.setitem(sys.modules, "torch", torch)
    return torch


def install_nvml(monkeypatch):
    import pynvml

    nvml = StubNvml(pynvml)
    for name in vars(StubNvml):
        if name.startswith("nvml"):
            monkeypatch.setattr(pynvml, name, getattr(nvml, name))
    return nvml
