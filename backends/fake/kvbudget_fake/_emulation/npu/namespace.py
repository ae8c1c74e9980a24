"""``torch.npu``, which mirrors ``torch.cuda`` name for name."""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from kvbudget_fake._emulation import graphs, mode
from kvbudget_fake._emulation.allocator import Allocator
from kvbudget_fake._emulation.hardware import ASCEND_PROPERTIES
from kvbudget_fake._emulation.naming import NpuDevice, names_npu
from kvbudget_fake._emulation.session import current_emulation
from kvbudget_fake._emulation.streams import Event, Stream

CANN_VERSION = "9.1.0"
_CAPTURE_STREAM = 1 << 10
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
_HISTORY = "_record_memory_history", "_snapshot", "_dump_snapshot"
_TASK_GROUPS = "graph_task_group_begin", "graph_task_update_begin", "graph_task_update_end"


def _by_index(function: Callable[..., Any]) -> Callable[..., Any]:
    def index(value: Any) -> Any:
        return NpuDevice(value).index if names_npu(value) else value

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*map(index, args), **{name: index(each) for name, each in kwargs.items()})

    return call


def _module(name: str, **members: Any) -> ModuleType:
    made = ModuleType(name)
    vars(made).update(members, __spec__=ModuleSpec(name, None, is_package=True), __path__=[])
    return made


def nothing(*_: object, **__: object) -> None:
    pass


class _ExternalEvent(Event):
    reset = nothing


@contextmanager
def _graph(
    npu_graph: Any, pool: Any = None, stream: Any = None, *_: Any, **__: Any
) -> Iterator[None]:
    """Not through ``torch.cuda.graph``, which engines point back here."""
    emulation = current_emulation()
    session = emulation.session()
    Allocator(emulation).empty_cache()
    with stream or Stream(session.ordinal, stream_id=_CAPTURE_STREAM):
        npu_graph.capture_begin(pool=pool)
        try:
            yield
        finally:
            npu_graph.capture_end()


def _soc_version() -> int:
    settings = current_emulation().runtime.settings
    return int({**ASCEND_PROPERTIES, **settings.hardware.properties}["soc_version"])


def _properties(device: Any = None) -> Any:
    emulation = current_emulation()
    return (emulation.session_for(device) or emulation.session()).card


def _numbers(version: str) -> list[int]:
    return [int(each) for each in re.findall(r"\d+", version)[:2]]


def _count() -> int:
    emulation = current_emulation()
    return len(emulation.runtime.visible()) if emulation.device_type == "npu" else 0


def _namespace() -> ModuleType:
    mirrored = {name: _by_index(getattr(torch.cuda, name)) for name in _MIRRORED.split()}
    return _module(
        "torch.npu",
        **mirrored,
        memory=_module(
            "torch.npu.memory",
            **mirrored,
            **{name: getattr(torch.cuda.memory, name) for name in _HISTORY},
            _set_allocator_settings=current_emulation().runtime.process.change_settings,
            MemPool=graphs.MemPool,
            NPUPluggableAllocator=torch.cuda.CUDAPluggableAllocator,
        ),
        utils=_module(
            "torch.npu.utils",
            get_cann_version=lambda *_, **__: CANN_VERSION,
            _is_gte_cann_version=lambda version, *_, **__: (
                _numbers(CANN_VERSION) >= _numbers(version)
            ),
        ),
        _backends=_module("torch.npu._backends", get_soc_version=_soc_version),
        get_soc_version=_soc_version,
        ExternalEvent=_ExternalEvent,
        **dict.fromkeys(_TASK_GROUPS, nothing),
        graph_task_group_end=lambda stream: object(),
        _is_in_bad_fork=torch.cuda._is_in_bad_fork,
        _lazy_init=torch.cuda._lazy_init,
        default_generators=torch.cuda.default_generators,
        _exchange_device=torch.cuda._exchange_device,
        _maybe_exchange_device=torch.cuda._maybe_exchange_device,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16, torch.float32],
        graph=_graph,
        # These choose among CANN's kernels, whose own memory is not emulated.
        **dict.fromkeys(["set_compile_mode", "set_option"], nothing),
        config=SimpleNamespace(),
        is_available=lambda: _count() > 0,
        is_bf16_supported=lambda: _properties().has("bfloat16"),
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

    key_for = torch._C._dispatch_key_for_device
    return {
        "torch.npu": _namespace(),
        "torch.version.cann": CANN_VERSION,
        "torch._C._dispatch_key_for_device": lambda t: "PrivateUse1" if t == "npu" else key_for(t),
        "torch._utils._get_current_device_index": lambda: current_emulation().session().ordinal,
        "torch.Tensor.npu": lambda *args, **kwargs: mode.move("npu", *args, **kwargs),
        "torch.Tensor.is_npu": property(lambda tensor: tensor.device.type == "npu"),
        "torch.nn.Module.npu": move_module,
    }
