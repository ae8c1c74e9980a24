"""Standing in for Inductor, which would write kernels for a card that is not there."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from kvbudget_fake._device.notices import warn
from kvbudget_fake._emulation.compiling.flex import fused_attention
from kvbudget_fake._emulation.layouts import tensors_in
from kvbudget_fake._emulation.tensors import is_emulated
from kvbudget_fake._imports import patched


def _uses_a_card(graph: Any) -> bool:
    values = [node.meta.get("example_value", node.meta.get("val")) for node in graph.graph.nodes]
    return any(map(is_emulated, tensors_in(values)))


def _unfused(graph: Any) -> Any:
    """Run the graph's operators one by one, apart from those that always become one kernel."""
    is_exact = True
    for module in (each for each in graph.modules() if isinstance(each, torch.fx.GraphModule)):
        for node in module.graph.nodes:
            if node.op == "call_function" and str(node.target) == "flex_attention":
                node.target = fused_attention
            elif module is graph and node.op.startswith("call"):
                is_exact = is_exact and not isinstance(node.meta.get("example_value"), torch.Tensor)
        module.recompile()
    if not is_exact:
        warn("compiled graphs run without fusion, so their temporaries are those of eager mode")
    return graph.forward


def _standing_in(compile_graph: Callable[..., Any], position: int) -> Callable[..., Any]:
    def compile_for_the_host(*args: Any, **kwargs: Any) -> Any:
        graph = args[position]
        return _unfused(graph) if _uses_a_card(graph) else compile_graph(*args, **kwargs)

    return compile_for_the_host


def as_default_backend() -> AbstractContextManager[None]:
    """This spares importing Inductor, which takes seconds."""
    call = _standing_in(torch._TorchCompileInductorWrapper.__call__, 1)
    return patched({"torch._TorchCompileInductorWrapper.__call__": call})


def when_called_directly() -> AbstractContextManager[None]:
    from torch._inductor.compile_fx import compile_fx

    return patched({"torch._inductor.compile_fx.compile_fx": _standing_in(compile_fx, 0)})
