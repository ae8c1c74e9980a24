"""``torch.npu`` and ``torch_npu``, which mirror ``torch.cuda`` name for name."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from kvbudget import UnsupportedError
from kvbudget_fake._emulation import mode
from kvbudget_fake._emulation.naming import NpuDevice, names_npu
from kvbudget_fake._emulation.session import current_emulation

_MIRRORED = """
    caching_allocator_alloc caching_allocator_delete current_device current_stream default_stream
    device empty_cache get_allocator_backend get_rng_state
    get_rng_state_all graph_pool_handle init initial_seed ipc_collect
    is_current_stream_capturing is_initialized manual_seed manual_seed_all max_memory_allocated
    max_memory_reserved mem_get_info memory_allocated memory_reserved memory_stats
    memory_stats_as_nested_dict memory_summary reset_accumulated_memory_stats
    reset_max_memory_allocated reset_peak_memory_stats seed seed_all set_device
    set_per_process_memory_fraction set_rng_state set_rng_state_all set_stream stream synchronize
    use_mem_pool get_per_process_memory_fraction memory_snapshot make_graphed_callables
    device_of StreamContext memory_cached max_memory_cached reset_max_memory_cached
    host_memory_stats utilization
"""


def _by_index(function: Callable[..., Any]) -> Callable[..., Any]:
    def index(value: Any) -> Any:
        return NpuDevice(value).index if names_npu(value) else value

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*map(index, args), **{name: index(each) for name, each in kwargs.items()})

    return call


def _module(name: str, **members: Any) -> ModuleType:
    made = ModuleType(name)
    vars(made).update(members, __spec__=ModuleSpec(name, None))
    return made


def _fused_operator(name: str) -> Callable[..., Any]:
    """Libraries import these names whenever an NPU is present, so only a call is refused."""
    if not name.startswith(("npu_", "_npu_")):
        raise AttributeError(f"the emulated torch_npu has no attribute {name!r}")

    def refuse(*_: object, **__: object) -> None:
        raise UnsupportedError(f"torch_npu.{name} is not emulated; use torch's own operators")

    return refuse


def _graph(
    npu_graph: Any,
    pool: Any = None,
    stream: Any = None,
    auto_dispatch_capture: bool = False,
    capture_error_mode: str = "global",
) -> Any:
    return torch.cuda.graph(npu_graph, pool, stream, capture_error_mode)


def _properties(device: Any = None) -> Any:
    emulation = current_emulation()
    return (emulation.session_for(device) or emulation.session()).card


def _count() -> int:
    emulation = current_emulation()
    return len(emulation.runtime.visible()) if emulation.device_type == "npu" else 0


def _namespace() -> ModuleType:
    mirrored = {name: _by_index(getattr(torch.cuda, name)) for name in _MIRRORED.split()}
    return _module(
        "torch.npu",
        **mirrored,
        memory=_module("torch.npu.memory", **mirrored),
        graph=_graph,
        # These choose among CANN's kernels, whose own memory is not emulated.
        **dict.fromkeys(["set_compile_mode", "set_option"], lambda *args, **kwargs: None),
        config=SimpleNamespace(),
        is_available=lambda: _count() > 0,
        is_bf16_supported=lambda: True,
        device_count=_count,
        get_device_properties=_properties,
        get_device_name=lambda device_name=None: _properties(device_name).name,
        Stream=torch.cuda.Stream,
        Event=torch.cuda.Event,
        MemPool=torch.cuda.MemPool,
        NPUGraph=torch.cuda.CUDAGraph,
        OutOfMemoryError=torch.OutOfMemoryError,
        _initialized=True,
        amp=_module(
            "torch.npu.amp",
            autocast=lambda enabled=True, **more: torch.autocast("npu", enabled=enabled, **more),
            GradScaler=functools.partial(torch.amp.GradScaler, "npu"),
        ),
    )


def patches() -> dict[str, object]:
    def move_module(module: Any, device: Any = None) -> Any:
        return module._apply(lambda tensor: tensor.npu(device))

    return {
        "torch.npu": _namespace(),
        "torch._utils._get_current_device_index": lambda: current_emulation().session().ordinal,
        "torch.Tensor.npu": lambda *args, **kwargs: mode.move("npu", *args, **kwargs),
        "torch.Tensor.is_npu": property(lambda tensor: tensor.device.type == "npu"),
        "torch.nn.Module.npu": move_module,
    }


@contextmanager
def importable() -> Iterator[None]:
    """Let ``import torch_npu`` succeed."""
    modules = {
        "torch_npu": _module(
            "torch_npu", npu=torch.npu, __version__=torch.__version__, __getattr__=_fused_operator
        )
    }
    for package in "torch.npu", "torch_npu.npu":
        modules[package] = torch.npu
        modules |= {f"{package}.{name}": getattr(torch.npu, name) for name in ("amp", "memory")}
    originals = {name: sys.modules[name] for name in modules if name in sys.modules}
    sys.modules.update(modules)
    try:
        yield
    finally:
        for name in modules:
            sys.modules.pop(name, None)
        sys.modules.update(originals)
