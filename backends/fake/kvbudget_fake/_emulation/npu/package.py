"""``torch_npu`` and ``acl`` as packages, with the submodules that engines and libraries import."""

import enum
import importlib.metadata
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any

import torch

from kvbudget_fake._device.notices import unsupported
from kvbudget_fake._emulation.distributed.groups import VendorBackend
from kvbudget_fake._emulation.foreign import borrow
from kvbudget_fake._emulation.npu import operators, pyacl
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

        vars(refuse)["__triton_builtin__"] = True  # Or no Triton kernel may refer to it.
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
            "empty_with_format": operators.empty_with_format,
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


class _Packages(Loader):
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in ("torch_npu", "acl") else None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == "acl":
            _fill(pyacl.MEMBERS)
            return
        _fill({f"torch_npu.{name}".rstrip("."): each for name, each in _members().items()})
        sys.modules.update(_npu_modules("torch_npu.npu"))
        operators.define()


def _fill(modules: dict[str, dict[str, Any]]) -> None:
    """Make each module, unless it is a package that is already being imported."""
    for name, members in modules.items():
        parent, _, last = name.rpartition(".")
        if parent:
            sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
            setattr(sys.modules[parent], last, sys.modules[name])
        vars(sys.modules[name]).update(members)


@contextmanager
def for_triton() -> Iterator[None]:
    """Let Triton stand for triton-ascend, whose additions are called only inside kernels."""
    name = "triton.language.extra.cann"
    modules = [] if find_spec(name) else [name, f"{name}.extension", f"{name}.libdevice"]
    _fill({each: {"__getattr__": _absent(each)} for each in modules})
    try:
        yield
    finally:
        for each in modules:
            del sys.modules[each]


def _npu_modules(name: str) -> dict[str, ModuleType]:
    inner = {key: each for key, each in vars(torch.npu).items() if isinstance(each, ModuleType)}
    return {name: torch.npu} | {f"{name}.{key}": each for key, each in inner.items()}


def _take_modules() -> dict[str, ModuleType]:
    """``mock.patch.dict`` would also drop every other module that the block imported."""
    names = [
        each for each in sys.modules if f"{each}.".startswith(("torch_npu.", "torch.npu.", "acl."))
    ]
    return {name: sys.modules.pop(name) for name in names}


@contextmanager
def importable() -> Iterator[None]:
    originals, finder = _take_modules(), _Packages()
    sys.modules.update(_npu_modules("torch.npu"))
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        with suppress(ValueError):  # pytester puts an earlier list back.
            sys.meta_path.remove(finder)
        _take_modules()
        sys.modules.update(originals)
