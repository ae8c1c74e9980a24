"""The ``nccl`` and ``hccl`` backends, which are gloo on the loopback interface by other names."""

import copy
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
from torch.distributed import Backend, BarrierOptions, ProcessGroup, ProcessGroupGloo, ReduceOp

from kvbudget_fake._emulation.distributed import collectives, point_to_point
from kvbudget_fake._emulation.distributed.ranks import Rank, latest
from kvbudget_fake._emulation.libraries.nccl import VERSION
from kvbudget_fake._emulation.naming import CARRIER_TYPE, device_named, parse_device
from kvbudget_fake._emulation.session import current_emulation
from kvbudget_fake._imports import patched

_CPU = torch.device("cpu")
_FOR_NPU = "privateuseone"  # C++ has to be given a type that it knows.
_PREMULTIPLY = ReduceOp.RedOpType.PREMUL_SUM
_members = dict(vars(ProcessGroup))
# C++ keeps only its own half of a backend.
_backends: "weakref.WeakKeyDictionary[Any, list[Any]]" = weakref.WeakKeyDictionary()


class _Options(ProcessGroupGloo._Options):  # type: ignore[misc]
    def __init__(self, is_high_priority_stream: bool = False) -> None:
        super().__init__()
        self.is_high_priority_stream = is_high_priority_stream
        self.config = SimpleNamespace()
        self.hccl_config: dict[str, Any] = {}
        self._threads = 1

    def __deepcopy__(self, _memo: object) -> "_Options":
        twin = _Options(self.is_high_priority_stream)
        twin.config, twin._timeout = copy.copy(self.config), self._timeout
        return twin


class VendorBackend(ProcessGroupGloo):  # type: ignore[misc]
    Options = _Options
    NCCLConfig = SimpleNamespace
    supports_splitting = True

    def __init__(self, store: Any, rank: int, size: int, options: Any = None) -> None:
        self._options = options if isinstance(options, _Options) else _Options()
        self._options._devices = [ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        super().__init__(store, rank, size, self._options)

    @property
    def options(self) -> Any:
        return self._options

    def name(self) -> str:
        return "hccl" if current_emulation().device_type == "npu" else "nccl"

    def get_hccl_comm_name(self, *_: object, **__: object) -> str:
        return f"group {self._options.group_name}"

    def _is_initialized(self) -> bool:
        return True

    def perform_nocolor_split(self, device: Any) -> None:
        pass


class _BarrierOptions(BarrierOptions):  # type: ignore[misc]
    """C++ would make a tensor on the device that these name."""

    device = property(lambda _: _CPU, lambda *_: None)


def _for_cpp(device: Any) -> Any:
    if device is None:
        return None
    kind, ordinal = parse_device(device)
    if kind == CARRIER_TYPE:
        kind = current_emulation().device_type
    with torch._C.DisableTorchFunction():
        return torch.device(_FOR_NPU if kind == "npu" else kind, ordinal)


def _from_cpp(device: Any) -> Any:
    return device_named("npu", device.index) if device and device.type == _FOR_NPU else device


def _device_types(group: Any) -> list[Any]:
    return [_from_cpp(each) for each in _members["_device_types"].fget(group)]


def _register_backend(group: Any, device: Any, backend_type: Any, backend: Any = None) -> None:
    _members["_register_backend"](group, _for_cpp(device), backend_type, backend)
    _backends.setdefault(group, []).append(backend)


def _get_backend(group: Any, device: Any) -> Any:
    """gloo and torch's fake group were not registered for npu, but serve it as they do cuda."""
    device, types = _for_cpp(device), {each.type for each in _device_types(group)}
    if device.type == _FOR_NPU and "npu" not in types and "cuda" in types:
        device = _for_cpp("cuda")
    return _members["_get_backend"](group, device)


def _barrier(group: Any, opts: Any = None, **_: object) -> Any:
    types = [each.type for each in _device_types(group)]
    if "cpu" in types or not types:
        options = BarrierOptions()
        options.device = _CPU
        if opts is not None:
            options.timeout = getattr(opts, "timeout", opts)
        return _members["barrier"](group, options)
    emulation = current_emulation()
    emulation.refuse_while_capturing("a barrier")
    bound = group.bound_device_id
    ordinals = getattr(opts, "device_ids", None) or [bound.index if bound else None]
    rank = Rank(group, emulation.session(ordinals[0]))
    rank.is_vendors = False  # With no card given, NCCL guesses one from the rank.
    with torch._C.DisableTorchFunction():
        collectives.barrier(rank)
        return collectives.finished_work()


def _split_group(group: Any, *args: Any, **kwargs: Any) -> Any:
    """C++ makes the new backend, from the options alone."""
    if isinstance(options := kwargs.get("opts"), _Options):
        options._devices = [ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    return _members["split_group"](group, *args, **kwargs)


def _end_coalescing(group: Any, device: Any) -> Any:
    begun = list(point_to_point.unfinished)
    return point_to_point.Transfer(lambda: all(each.wait() for each in begun) and None)


def _noting_the_factor(method: Any) -> Any:
    def call(group: Any, *args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()):
            if isinstance(operation := getattr(value, "reduceOp", value), ReduceOp):
                latest.factor = operation.__getstate__()[1] if operation == _PREMULTIPLY else None
        return method(group, *args, **kwargs)

    return call


def _patches() -> dict[str, object]:
    bound = _members["bound_device_id"]
    members = {
        **{
            n: _noting_the_factor(getattr(ProcessGroup, n))
            for n in _members
            if "reduce" in n and "__" not in n
        },
        "_device_types": property(_device_types),
        "_register_backend": _register_backend,
        "_get_backend": _get_backend,
        "barrier": _barrier,
        "split_group": _split_group,
        "_start_coalescing": lambda group, device: None,
        "_end_coalescing": _end_coalescing,
        "bound_device_id": property(
            lambda group: _from_cpp(bound.fget(group)),
            lambda group, device: bound.fset(group, _for_cpp(device)),
        ),
    }
    return {
        **{f"torch.distributed.ProcessGroup.{name}": each for name, each in members.items()},
        "torch._C._distributed_c10d.Backend.eager_connect_single_device": lambda *_: None,
        "torch.distributed.distributed_c10d.BarrierOptions": _BarrierOptions,
    }


def _make_hccl(given: Any, options: Any) -> VendorBackend:
    options = options or _Options()
    options._timeout, options.group_name = given.timeout, given.group_id
    return VendorBackend(given.store, given.group_rank, given.group_size, options)


@contextmanager
def _hccl() -> Iterator[None]:
    with patched({"torch.distributed.is_hccl_available": lambda: True}), ExitStack() as undo:
        if "hccl" not in Backend.backend_list:
            Backend.register_backend("hccl", _make_hccl, extended_api=True, devices=["npu"])
            undo.callback(Backend.backend_list.remove, "hccl")
            undo.callback(delattr, Backend, "HCCL")
            undo.callback(Backend._plugins.pop, "HCCL")
            undo.callback(Backend.default_device_backend_map.pop, "npu")
            undo.callback(Backend.backend_capability.pop, "hccl")
            undo.callback(Backend.backend_type_map.pop, "hccl")
        yield


@contextmanager
def installed(device_type: str) -> Iterator[None]:
    modules = (
        "torch.distributed",
        "torch.distributed.distributed_c10d",
        "torch._C._distributed_c10d",
    )
    nccl = {
        **{f"{module}.ProcessGroupNCCL": VendorBackend for module in modules},
        "torch.distributed.distributed_c10d._NCCL_AVAILABLE": True,
        "torch.distributed.distributed_c10d.default_pg_nccl_timeout": timedelta(minutes=10),
        "torch.cuda.nccl.version": lambda: VERSION,
    }
    with patched(_patches()), _hccl() if device_type == "npu" else patched(nccl):
        yield
