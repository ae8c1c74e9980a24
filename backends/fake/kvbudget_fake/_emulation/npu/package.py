"""``torch_npu`` as a package, with the submodules that engines and libraries import."""

import enum
import importlib.metadata
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

from kvbudget_fake._device.notices import unsupported
from kvbudget_fake._emulation.distributed.groups import VendorBackend
from kvbudget_fake._emulation.foreign import borrow
from kvbudget_fake._emulation.npu import operators
from kvbudget_fake._emulation.npu.namespace import CANN_VERSION, nothing

# CANN's numbers for the types that torch lacks.
_TYPES = {
    "int4": 285,
    "hifloat8": 290,
    "float8_e5m2": 291,
    "float8_e4m3fn": 292,
    "float8_e8m0fnu": 293,
    "float4_e2m1fn_x2": 296,
    "float4_e1m2fn_x2": 297,
}


class _ErrorCodes:
    def __getattr__(self, name: str) -> str:
        return name


def _absent(module: str) -> Callable[[str], Any]:
    """Libraries import such names whenever an NPU is present, so only a call is refused."""

    def find(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)

        def refuse(*_: object, **__: object) -> None:
            raise unsupported(f"{module}.{name} is not emulated")

        return refuse

    return find


def _version() -> str:
    with suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version("torch_npu")
    return str(torch.__version__).partition("+")[0]


def _members() -> dict[str, dict[str, Any]]:
    """Give the members of each module, by its name within the package."""
    return {
        "": {
            **_TYPES,
            "__version__": _version(),
            "__getattr__": operators.find,
            "npu": torch.npu,
            "Format": enum.IntEnum("Format", operators.FORMATS),
            "npu_format_cast": operators.cast_format,
            "npu_format_cast_": operators.set_format,
            "get_npu_format": operators.format_of,
        },
        "_C": {
            "_NPUTaskGroupHandle": object,
            "_weak_ref_tensor": borrow,
            "_npu_getOption": nothing,
        },
        "_C._distributed_c10d": {"ProcessGroupHCCL": VendorBackend},
        "_inductor": {},
        "op_plugin": {},
        "op_plugin.atb": {},
        "op_plugin.atb._atb_ops": {"_register_atb_extensions": nothing},
        "profiler": {"__getattr__": _absent("torch_npu.profiler")},
        "utils": {},
        "utils._error_code": {"ErrCode": _ErrorCodes(), "ops_error": str, "pta_error": str},
        "utils.collect_env": {"get_cann_version": lambda *_, **__: CANN_VERSION},
    }


class _Package(Loader):
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name == "torch_npu" else None

    def exec_module(self, module: ModuleType) -> None:
        operators.define()
        for name, members in _members().items():
            parent, _, last = f"torch_npu.{name}".rpartition(".")
            made = ModuleType(f"{parent}.{last}") if name else module
            vars(made).update(members)
            if name:
                made.__spec__, made.__path__ = ModuleSpec(made.__name__, None, is_package=True), []
                sys.modules[made.__name__] = made
                setattr(sys.modules[parent], last, made)
        sys.modules.update(_npu_modules("torch_npu.npu"))


def _npu_modules(name: str) -> dict[str, ModuleType]:
    inner = {key: each for key, each in vars(torch.npu).items() if isinstance(each, ModuleType)}
    return {name: torch.npu} | {f"{name}.{key}": each for key, each in inner.items()}


def _take_modules() -> dict[str, ModuleType]:
    """``mock.patch.dict`` would also drop every other module that the block imported."""
    names = [each for each in sys.modules if f"{each}.".startswith(("torch_npu.", "torch.npu."))]
    return {name: sys.modules.pop(name) for name in names}


@contextmanager
def importable() -> Iterator[None]:
    originals, finder = _take_modules(), _Package()
    sys.modules.update(_npu_modules("torch.npu"))
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        with suppress(ValueError):  # pytester puts an earlier list back.
            sys.meta_path.remove(finder)
        _take_modules()
        sys.modules.update(originals)
