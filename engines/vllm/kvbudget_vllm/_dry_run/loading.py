"""Importing vLLM, with the few changes that let one process stand for many."""

import importlib
import sys
from contextlib import suppress
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from kvbudget.planning.emulated import Host
from kvbudget_vllm._dry_run import operators, topology

# What most start-ups go on to import. A release may lack any of these.
_USUAL_ON_CUDA = """
    vllm.v1.worker.gpu_worker vllm.v1.worker.gpu.model_runner vllm.entrypoints.cli.serve flashinfer
    vllm.model_executor.models.transformers vllm.v1.attention.backends.flash_attn
"""
# Nothing is compiled, and importing these takes a tenth of the time.
_ONLY_FOR_COMPILING = """
    vllm.compilation.caching vllm.compilation.compiler_interface
    vllm.compilation.passes.pass_manager vllm.compilation.passes.ir.inplace_functionalization
"""


def _nothing(*_: object, **__: object) -> None:
    pass


def _placeholder(name: str) -> type:
    if name.startswith("__"):
        raise AttributeError(name)
    return type(name, (), {})


def load_vllm(host: Host, *, for_many: bool) -> None:
    """vLLM copies names with ``from x import y``, so each is replaced as its module appears."""
    operators.add_rules(host.simulation)
    topology.describe_hosts(host)
    all_reduce = dist.all_reduce

    def fill_table(tensor: torch.Tensor, *args: Any, group: Any = None, **kwargs: Any) -> Any:
        """Data-parallel ranks each fill one column of a table. Here all say the same."""
        if tensor.dtype == torch.int32 and tensor.shape[1:] == (dist.get_world_size(group),):
            tensor[:] = tensor[:, dist.get_rank(group), None].clone()
        return all_reduce(tensor, *args, **{"group": group} if group else {}, **kwargs)

    def reduce_on_host(coordinator: Any, tensor: torch.Tensor) -> torch.Tensor:
        fill_table(tensor, group=coordinator.cpu_group)
        return tensor

    def join_ranks(state: Any) -> None:
        state.in_the_same_node_as = topology.in_the_same_node_as
        state.GroupCoordinator.cpu_all_reduce_ = reduce_on_host

    def skip_queue(module: Any) -> None:
        module.MessageQueue.create_from_process_group = staticmethod(_nothing)

    def inspect_here(registry: Any) -> None:
        registry._run_in_subprocess = lambda function: function()

    dist.all_reduce = fill_table
    on_import = host.simulation.on_import
    on_import("vllm.distributed.parallel_state", join_ranks)
    on_import("vllm.distributed.device_communicators.shm_broadcast", skip_queue)
    on_import("vllm.model_executor.models.registry", inspect_here)
    on_import("vllm.utils.jit_monitor", lambda module: setattr(module, "activate", _nothing))
    if host.card.platform == "cuda":
        for name in _ONLY_FOR_COMPILING.split():
            sys.modules[name] = module = ModuleType(name)
            vars(module)["__getattr__"] = _placeholder
    for name in "vllm.engine.arg_utils", "vllm.v1.engine.core":
        importlib.import_module(name)
    for name in _USUAL_ON_CUDA.split() if for_many and host.card.platform == "cuda" else ():
        with suppress(ImportError):
            importlib.import_module(name)
