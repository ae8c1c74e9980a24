"""The vendors' C libraries, through ctypes."""

import ctypes
import os
import shutil
import subprocess
import sys
from ctypes import byref, c_size_t, c_void_p

import pytest

from kvbudget import GiB, MiB, open_device
from kvbudget_fake import emulate

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the libraries are Linux's")


def test_the_runtime_allocates_on_the_current_card(cards):
    runtime, pointer = ctypes.CDLL("libcudart.so.12"), c_void_p()
    runtime.cudaGetErrorString.restype = ctypes.c_char_p
    assert runtime.cudaSetDevice(1) == runtime.cudaMalloc(byref(pointer), c_size_t(5 * GiB)) == 0
    free, total = c_size_t(), c_size_t()
    ctypes.CDLL(None).cudaMemGetInfo(byref(free), byref(total))
    assert (free.value, total.value) == torch.cuda.mem_get_info() == (11 * GiB, 16 * GiB)
    assert (torch.cuda.current_device(), torch.cuda.memory_reserved()) == (1, 0)
    code = runtime.cudaMalloc(byref(c_void_p()), c_size_t(12 * GiB))
    assert runtime.cudaGetErrorString(code) == b"out of memory"
    assert [runtime.cudaGetLastError() for _ in range(2)] == [code, 0]
    assert [runtime.cudaFree(pointer) for _ in range(2)] == [0, 1]
    assert (runtime.cudaSetDevice(2), runtime.cudaIpcGetMemHandle()) == (101, 801)


def test_copies_by_address_reach_tensors(fake):
    runtime, tensor = ctypes.CDLL(None), torch.zeros(4, dtype=torch.uint8, device="cuda")
    runtime.cudaMemcpy(c_void_p(tensor[1:].data_ptr()), b"ab", c_size_t(2), 1)
    runtime.cudaMemset(c_void_p(tensor.data_ptr()), 33, c_size_t(1))
    back = ctypes.create_string_buffer(4)
    runtime.cudaMemcpy(back, c_void_p(tensor.data_ptr()), c_size_t(4), 2)
    assert bytes(tensor.tolist()) == back.raw == b"!ab\0"


def test_mapped_memory_stays_until_it_is_unmapped(fake):
    driver, start, handle, size = ctypes.CDLL("libcuda.so.1"), c_void_p(), c_void_p(), c_size_t(GiB)
    driver.cuMemAddressReserve(byref(start), size)
    assert driver.cuMemCreate(byref(handle), size, None) == 0
    driver.cuMemMap(start, size, c_size_t(0), handle), driver.cuMemRelease(handle)
    assert fake.process_bytes() == GiB
    driver.cuMemUnmap(start, size)
    assert fake.process_bytes() == 0


def test_nvml_sees_every_card_and_makes_no_context(monkeypatch):
    nvml = pytest.importorskip("pynvml")
    monkeypatch.setattr(nvml, "nvmlLib", None)
    monkeypatch.setattr(nvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    with emulate(open_device("fake:l4,count=3")) as fake:
        nvml.nvmlInit()
        held = torch.empty(GiB, device="cuda")
        idle, used = map(nvml.nvmlDeviceGetHandleByIndex, (1, 2))
        assert (nvml.nvmlDeviceGetCount(), nvml.nvmlDeviceGetName(used)) == (3, "NVIDIA L4")
        assert nvml.nvmlDeviceGetUUID(used) == f"GPU-{torch.cuda.get_device_properties().uuid}"
        assert nvml.nvmlDeviceGetCudaComputeCapability(used) == (8, 9)
        assert nvml.nvmlDeviceGetMemoryInfo(used).free == torch.cuda.mem_get_info()[0]
        assert nvml.nvmlDeviceGetMemoryInfo(idle, nvml.nvmlMemory_v2).used == 0
        (process,) = nvml.nvmlDeviceGetComputeRunningProcesses(used)
        own = fake.cards()[2].process_bytes()
        assert (process.pid, process.usedGpuMemory) == (os.getpid(), own) and own > held.nbytes
        with pytest.raises(nvml.NVMLError_NotSupported):
            nvml.nvmlDeviceGetPowerUsage(used)
        nvml.nvmlShutdown()


def test_each_vendor_has_only_its_own_libraries(ascend):
    runtime, pointer = ctypes.CDLL("libascendcl.so"), c_void_p()
    assert runtime.aclrtMalloc(byref(pointer), c_size_t(64 * MiB), 0) == 0
    assert ascend.process_bytes() == 64 * MiB
    import acl

    pointer, code = acl.rt.malloc(GiB, 0)
    assert (code, acl.rt.get_mem_info(1)) == (0, (15 * GiB - 64 * MiB, 16 * GiB, 0))
    assert acl.rt.free(pointer) == 0
    with pytest.raises(OSError):
        ctypes.CDLL("libcudart.so.1")


LINKED = """
int cuMemGetInfo_v2(unsigned long *, unsigned long *);
long total(void) { unsigned long free, all; return cuMemGetInfo_v2(&free, &all) ? -1 : all; }
"""
LOADING = """
import ctypes, sys
library = ctypes.CDLL(sys.argv[1])
library.total.restype = ctypes.c_long
print(library.total())
"""


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_a_library_that_links_to_the_driver_loads(tmp_path):
    def compile_to(name, source, *options):
        command = ["gcc", "-shared", "-fPIC", "-o", tmp_path / name, *options, "-xc", "-"]
        subprocess.run(command, input=source, text=True, check=True)

    compile_to("driver.so", "", "-Wl,-soname,libcuda.so.1")
    compile_to("user.so", LINKED, "-Wl,-z,now,--no-as-needed", tmp_path / "driver.so")
    if "libcuda.so.1 => /" in subprocess.getoutput(f"ldd {tmp_path / 'user.so'}"):
        pytest.skip("a real driver is installed")
    from kvbudget.fitting import run

    with (tmp_path / "out").open("w") as out:
        command = [sys.executable, "-c", LOADING, tmp_path / "user.so"]
        run(command, "fake:3GiB", stdout=out.fileno())
    assert int((tmp_path / "out").read_text()) == 3 * GiB
