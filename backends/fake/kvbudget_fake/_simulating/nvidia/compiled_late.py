"""Libraries that compile kernels at run time. Their Python allocates, so a launch does nothing."""

import collections
import functools
import inspect
import os
import re
import sys
import tempfile
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, Self

import torch

from kvbudget.planning.emulated import Remark, Simulation
from kvbudget_fake._device.notices import unsupported
from kvbudget_fake._emulation.rules import register_rule

_UNBUILT = Path("/never-built")
_SIZE = re.compile(r"(size|bytes)\w*$")


class Kernel(int):
    """A compiled module, a kernel, or what one returns. It has every attribute, and counts as 0."""

    _name: str
    _called: Callable[[str], object]

    def __new__(cls, name: str, called: Callable[[str], object] = lambda name: None) -> Self:
        made = super().__new__(cls)
        made._name, made._called = name, called
        return made

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> "Kernel":
        if name.startswith("__"):
            raise AttributeError(name)
        return Kernel(f"{self._name}.{name}", self._called)

    def __getitem__(self, grid: object) -> Self:
        return self

    def __iter__(self) -> Any:
        raise unsupported(f"nothing says what the compiled kernel {self._name} returns")

    def __call__(self, *_: object, **__: object) -> Self:
        self._called(self._name)
        return self


def _nothing(*_: object, **__: object) -> None:
    pass


def _no_cubin_loader(module: Any) -> None:
    module.setup_cubin_loader = _nothing


def _no_cudnn_graphs(module: Any) -> None:
    module.prepare_cudnn_batch_prefill = Kernel("flashinfer.cudnn.prefill")


def _flashinfer(simulation: Simulation) -> None:
    def called(name: str) -> None:
        if _SIZE.search(name):
            simulation.remark(Remark("size", name))

    def generator(name: str) -> Callable[..., Any]:
        module = Kernel(f"flashinfer.{name.removeprefix('gen_')}", called)
        spec = SimpleNamespace(name=name, build_and_load=lambda *_, **__: module, build=_nothing)
        spec.get_library_paths, spec.get_library_path = list, str
        return lambda *_, **__: spec

    def skip_builds(core: Any) -> None:
        for spec in core.JitSpec, *core.JitSpec.__subclasses__():
            spec.build_and_load = lambda own, *_, **__: Kernel(f"flashinfer.{own.name}", called)
            spec.build = _nothing

    def skip_sources(_package: object) -> None:
        """Its ``gen_*_module`` functions write sources and download headers before any build."""
        for module in [each for name, each in sys.modules.items() if name.startswith("flashinfer")]:
            for name in [each for each in vars(module) if re.fullmatch(r"gen_\w*module\w*", each)]:
                setattr(module, name, generator(name))

    # A server has FlashInfer's compiled kernels or a compiler, and engines ask for one of them.
    cubins = sys.modules["flashinfer_cubin"] = ModuleType("flashinfer_cubin")
    vars(cubins).update(__spec__=ModuleSpec(cubins.__name__, None), __version__="0")
    vars(cubins).update(get_cubin_dir=lambda: ".")
    simulation.on_import("flashinfer.jit.core", skip_builds)
    simulation.on_import("flashinfer.jit.cubin_loader", _no_cubin_loader)
    simulation.on_import("flashinfer.cudnn.prefill", _no_cudnn_graphs)
    simulation.on_import("flashinfer", skip_sources)


class _CuteCompiler:
    def __getitem__(self, options: object) -> Self:
        return self

    def __call__(self, kernel: object, *_: object, **__: object) -> Kernel:
        return Kernel(getattr(kernel, "__name__", type(kernel).__name__))


class _CuteTensor:
    def __init__(self, tensor: Any, *_: object, **__: object) -> None:
        if not isinstance(tensor, torch.Tensor):  # A wrapper that only offers DLPack.
            tensor = inspect.getmembers(tensor, torch.is_tensor)[0][1]
        self.shape = tuple(tensor.shape)
        kind = str(tensor.dtype).removeprefix("torch.").replace("_", "")
        types = {name.lower(): each for name, each in vars(sys.modules["cutlass"]).items()}
        self.element_type = types.get(kind)

    def __getattr__(self, name: str) -> Callable[..., Self]:
        return lambda *_, **__: self


def _cute(cute: Any) -> None:
    cute.compile, cute.runtime.from_dlpack = _CuteCompiler(), _CuteTensor


def _cute_hardware(module: Any) -> None:
    def clusters(_self: object, size: int, *_: object, **__: object) -> int:
        return int(torch.cuda.get_device_properties(0).multi_processor_count // size)

    module.HardwareInfo.__init__, module.HardwareInfo.get_max_active_clusters = _nothing, clusters
    module.HardwareInfo.get_device_multiprocessor_count = lambda own: clusters(own, 1)


def _tilelang(tilelang: Any) -> None:
    def jit(function: Any = None, **_: object) -> Any:
        return Kernel(function.__name__) if function else jit

    tilelang.jit = jit


def _humming_device(device: Any) -> None:
    @functools.cache
    def describe(index: int) -> SimpleNamespace:
        card = torch.cuda.get_device_properties(0)
        return SimpleNamespace(
            index=0,
            name=card.name,
            is_ppu=False,
            sm_count=card.multi_processor_count,
            sm_major=card.major,
            sm_minor=card.minor,
            sm_version=card.major * 10 + card.minor,
            max_threads_per_block=card.max_threads_per_block,
            max_threads_per_sm=card.max_threads_per_multi_processor,
            max_registers_per_sm=card.regs_per_multiprocessor,
            max_smem_size=card.shared_memory_per_block_optin,
            default_smem_size=card.shared_memory_per_block,
            l1_cache_size=card.shared_memory_per_multiprocessor,
            l2_cache_size=card.L2_cache_size,
            l2_cache_size_mb=card.L2_cache_size >> 20,
            # These two only choose between tilings.
            memory_bandwidth_gbps=3000.0,
            tensorcore_tops=collections.defaultdict(lambda: 1000.0, float16=1000.0),
        )

    device._extension = SimpleNamespace(_DeviceInfo=describe)


def _humming_kernels(operators: Any) -> None:
    launching = sys.modules["humming.ops.utils"]
    if hasattr(launching, "_get_precompiled_launcher_path"):  # Otherwise it would be compiled.
        launching.init_humming_launcher()
    if gemm := sys.modules.get("humming.ops.gemm"):
        # Only through torch's operator are its results allocated in Python.
        vars(gemm)["_should_use_torch_op"] = lambda _: True
    else:  # Humming 0.1.10 has the operator alone, and its body calls the launcher.
        register_rule("humming::humming_gemm")(operators._humming_gemm_fake)
    for kernel in sys.modules["humming.jit.runtime"].KernelRuntime.__subclasses__():
        kernel.__post_init__ = kernel.__call__ = _nothing
        kernel.prepare_kernels = lambda *_, **__: torch.zeros(4, dtype=torch.int64, device="cpu")


def _extensions(builder: Any) -> None:
    builder.load = builder.load_inline = lambda name, *_, **__: Kernel(name)


def _modules_never_built(tvm_ffi: Any) -> None:
    load = tvm_ffi.load_module
    tvm_ffi.load_module = lambda path, *args, **kwargs: (
        Kernel(Path(path).name) if Path(path).parent == _UNBUILT else load(path, *args, **kwargs)
    )


def _minimax_attention(cache: Any) -> None:
    cache.Recipe.build = cache.Recipe.lookup = lambda recipe, *_: _UNBUILT / recipe.name


def _toolkit() -> None:
    """A server has these programs. Engines look for them, and do without kernels that need them."""
    programs = Path(tempfile.mkdtemp(prefix="cuda-"), "bin")
    programs.mkdir()
    for name in "nvcc", "ninja":  # Neither is ever run. A link is executable on any file system.
        (programs / name).symlink_to(sys.executable)
    os.environ["CUDA_HOME"] = str(programs.parent)
    os.environ["PATH"] = os.pathsep.join([str(programs), *os.get_exec_path()])


def install(simulation: Simulation) -> None:
    _toolkit()
    _flashinfer(simulation)
    major, minor = simulation.device.describe().compute_capability or (8, 0)
    # It would otherwise ask the driver.
    os.environ["CUTE_DSL_ARCH"] = f"sm_{major}{minor}{'a' * (major >= 9)}"
    simulation.on_import("torch.utils.cpp_extension", _extensions)
    simulation.on_import("tvm_ffi", _modules_never_built)
    simulation.on_import("vllm.third_party.fmha_sm100._jit_cache", _minimax_attention)
    os.environ["HUMMING_DISABLE_PARALLEL_BUILD"] = "1"
    simulation.on_import("cutlass.cute", _cute)
    simulation.on_import("cutlass.utils.hardware_info", _cute_hardware)
    simulation.on_import("tilelang", _tilelang)
    simulation.on_import("humming.utils.device", _humming_device)
    simulation.on_import("humming.ops", _humming_kernels)
