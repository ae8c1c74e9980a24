"""Compile a stand-in for the torch that is installed, without importing it."""

import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

SOURCES = Path(__file__).parent

# torch_npu calls these on the way to an allocation; succeeding is all that they need to do.
ACL_NO_OPS = """
    aclAppLog aclFinalize aclSetCompileopt HcclSetConfig aclmdlRICaptureThreadExchangeMode
    aclrtCtxSetSysParamOpt aclrtSetSysParamOpt aclrtSetDeviceSatMode aclrtResetDevice
    aclrtSetOpExecuteTimeOut aclrtSynchronizeDevice aclrtSynchronizeDeviceWithTimeout
    aclrtSynchronizeStream aclrtSynchronizeStreamWithTimeout aclrtSetStreamAttribute
    aclrtSetStreamFailureMode aclrtSetStreamOverflowSwitch aclrtStreamWaitEvent
    aclrtDestroyStream aclrtDestroyStreamForce aclrtDestroyEvent aclrtRecordEvent
    aclrtSynchronizeEvent aclrtMapMem aclrtUnmapMem aclrtReleaseMemAddress
"""
CANN_SIBLINGS = ("hccl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel")
ACL_FEATURE_NOT_SUPPORTED = 207000


def build_cuda(out):
    """Build the CUDA and NVML stand-ins in `out`; return the variables that switch them on."""
    headers = _package_folder("triton") / "backends/nvidia/include"
    _link(out / "libcuda.so.1", SOURCES / "cuda.c", SOURCES / "ledger.c", f"-I{headers}")
    _link(out / "libnvidia-ml.so.1", SOURCES / "nvml.c", out / "libcuda.so.1")
    return _ledger_variables(out) | {
        "LD_PRELOAD": str(out / "libcuda.so.1"),
        # Sharing expandable segments between processes needs parts of NVML that are left out.
        "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0",
    }


def build_ascend(out):
    """Build the CANN and DCMI stand-ins in `out`; return the variables that switch them on."""
    if (_package_folder("torch") / "lib/libtorch_cuda.so").exists():
        raise SystemExit("torch_npu aborts beside a CUDA build of torch; install the CPU build.")
    runtime = out / "libascendcl.so"
    stubs = out / "stubs.c"
    stubs.write_text(_acl_stubs())
    _link(runtime, SOURCES / "acl.c", SOURCES / "ledger.c", stubs, "-DRISING_ADDRESSES")
    _link(out / "libdcmi.so", SOURCES / "dcmi.c", runtime)
    for name in CANN_SIBLINGS:
        # torch_npu looks symbols up through each library's handle, so each must lead to them all.
        _link(out / f"lib{name}.so", "-Wl,--no-as-needed", runtime)
    return _ledger_variables(out) | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "1"}


def _acl_stubs():
    """C source for what acl.c leaves out: torch_npu binds all its symbols as it loads."""
    package = _package_folder("torch_npu")
    binaries = [*package.glob("_C*.so"), *package.glob("lib/lib*.so")]
    undefined = subprocess.check_output(["nm", "-D", "-u", "-j", *binaries], text=True)
    linked = set(re.findall(r"^(?:acl|rt[A-Z]|Hccl|Msprof|_ZNK?2ge)\w+$", undefined, re.MULTILINE))
    written = set(re.findall(r"\b(acl\w+)\(", (SOURCES / "acl.c").read_text()))
    no_ops = set(ACL_NO_OPS.split())
    lines = ["#include <stdio.h>"]
    lines += [f"long {name}(void) {{ return 0; }}" for name in sorted(no_ops)]
    lines += [
        f'long {name}(void) {{ fputs("CANN stand-in: unmodelled {name}\\n", stderr); '
        f"return {ACL_FEATURE_NOT_SUPPORTED}; }}"
        for name in sorted(linked - written - no_ops)
    ]
    return "\n".join(lines)


def _ledger_variables(out):
    return {"LD_LIBRARY_PATH": str(out), "STANDIN_LEDGER": str(out / "ledger")}


def _link(library, *inputs):
    soname = f"-Wl,-soname,{library.name}"
    subprocess.check_call(["gcc", "-shared", "-fPIC", "-O1", soname, "-o", library, *inputs])


def _package_folder(name):
    spec = find_spec(name)
    if spec is None:
        raise SystemExit(f"This stand-in needs {name}; the nox session of its name installs it.")
    return Path(spec.origin).parent


BUILDERS = {"cuda": build_cuda, "ascend": build_ascend}
