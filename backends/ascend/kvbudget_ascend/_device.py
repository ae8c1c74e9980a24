"""What ``torch.npu`` leaves to its caller."""

import ctypes
import os
import re
from collections.abc import Callable, Iterable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import attrs

from kvbudget import BackendUnavailableError, CapabilityError, DeviceInfo, GiB, MemoryLimits, MiB
from kvbudget.torch_backend import RawDriver, TorchDevice
from kvbudget_ascend._dcmi import open_process_table

_ACL_MEM_MALLOC_HUGE_FIRST = 0
_ACL_RT_THREAD_LEVEL = 0
# torch_npu pads each request and aligns large blocks, which can cost one more page.
_PADDING_BYTES = 2 * MiB


class AscendDevice(TorchDevice):
    device_type = "npu"
    graph_class = "NPUGraph"
    no_caching_variables = ("PYTORCH_NO_NPU_MEMORY_CACHING",)
    out_of_memory_code = 207001  # ACL_ERROR_RT_MEMORY_ALLOCATION

    @classmethod
    def check_installed(cls) -> None:
        super().check_installed()
        if find_spec("torch_npu") is None:
            raise BackendUnavailableError("torch_npu is not installed")

    @classmethod
    def load_runtime(cls) -> Any:
        try:
            import_module("torch")
            return import_module("torch_npu").npu
        except (ImportError, RuntimeError) as error:
            # torch loads torch_npu as it starts, and reports its ImportError as the cause.
            if library := re.search(r"lib\w+\.so", f"{error} {error.__cause__}"):
                raise BackendUnavailableError(
                    f"torch_npu cannot load {library[0]}; install CANN and source its set_env.sh"
                ) from error
            raise

    def listing(self) -> DeviceInfo:
        return attrs.evolve(super().listing(), platform="ascend")

    def describe(self) -> DeviceInfo:
        # torch_npu's properties give every index the total of the chip that was current.
        return attrs.evolve(super().describe(), total_bytes=self.mem_get_info()[1])

    def identity(self) -> str:
        try:
            return super().identity()
        except CapabilityError:  # Older drivers have no UUIDs.
            return f"ascend-{self._logical_id()}"

    def memory_limits(self) -> MemoryLimits:
        limits = attrs.evolve(super().memory_limits(), padding_bytes=_PADDING_BYTES)
        huge_pages = re.search(r"page_size\s*:\s*1g", self.allocator_settings())
        return attrs.evolve(limits, page_bytes=GiB) if huge_pages else limits

    def open_driver(self) -> RawDriver:
        acl = ctypes.CDLL("libascendcl.so")

        def clear_error() -> None:
            # torch_npu would append the pending message to its next, unrelated error.
            acl.aclGetRecentErrMsg()
            acl.aclrtGetLastError(_ACL_RT_THREAD_LEVEL)

        return RawDriver(
            malloc=lambda out, size: acl.aclrtMalloc(out, size, _ACL_MEM_MALLOC_HUGE_FIRST),
            free=acl.aclrtFree,
            clear_error=clear_error,
        )

    def open_process_table(self) -> Callable[[], Iterable[tuple[int, int | None]]]:
        return open_process_table(self._logical_id())

    def error_code(self, error: RuntimeError) -> int | None:
        found = re.search(r"error code is (\d+)", str(error))
        return int(found[1]) if found else None

    def _logical_id(self) -> int:
        """The driver's number for the chip; torch's index counts only the visible ones."""
        visible = re.findall(r"\d+", os.environ.get("ASCEND_RT_VISIBLE_DEVICES", ""))
        return int(visible[self.index]) if self.index < len(visible) else self.index
