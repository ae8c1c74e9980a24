"""The workspaces that FlashInfer's fused expert kernels take from torch's allocator in C++."""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from kvbudget.planning.emulated import Remark, Simulation

_KERNELS = re.compile(r"cutlass_fused_moe|trtllm_(bf16|fp8|fp4|mxint4)\w*_moe")


def _cutlass_bytes(call: Mapping[str, Any]) -> int:
    """Each routed row has one buffer for both products' inputs, and one for their outputs."""
    if call.get("workspace_buffer") is not None:
        return 0
    weights = call["fc1_expert_weights"]
    hidden, gated_width = call["fc2_expert_weights"].shape[1], weights.shape[1]
    # FP4 weights come packed in int64, and take inputs of FP4 unless those are of MXFP8.
    is_fp4 = weights.dtype == torch.int64 and not call.get("use_mxfp8_act_scaling")
    is_fp8 = weights.dtype in (torch.int64, torch.float8_e4m3fn)
    element = 0.5 if is_fp4 else 1 if is_fp8 and not call.get("use_deepseek_fp8_block_scale") else 2
    row = element * max(hidden, gated_width // 2) + 2 * max(hidden, gated_width)
    return int(call["token_selected_experts"].numel() * row)


def _trtllm_bytes(name: str, call: Mapping[str, Any]) -> int:
    """Each routed row has the first product's output, and the second's in 16 bits."""
    states = call["hidden_states"]
    is_packed = states.dtype == torch.uint8
    # With block scales, the gate, the projection and their product are each kept in FP8.
    element = 0.5 if is_packed else 3 if "fp8_block" in name else states.itemsize
    row = element * call["intermediate_size"] + 2 * _hidden(states) * call.get("do_finalize", True)
    return int(len(states) * call["top_k"] * row)


def _hidden(states: torch.Tensor) -> int:
    return int(states.shape[-1] * (2 if states.dtype == torch.uint8 else 1))


def _unfinalized(call: Mapping[str, Any]) -> list[torch.Tensor]:
    """The caller gets the second product's output, with each row's weight and place."""
    states, top_k = call["hidden_states"], call["top_k"]
    return [
        states.new_empty(len(states) * top_k, _hidden(states), dtype=torch.bfloat16),
        states.new_empty(len(states), top_k, dtype=torch.bfloat16),
        states.new_empty(len(states) * top_k, dtype=torch.int32),
    ]


def install(simulation: Simulation) -> None:
    @functools.cache
    def with_workspace(name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(kernel)

        @functools.wraps(kernel)
        def run(*args: Any, **kwargs: Any) -> Any:
            call = signature.bind(*args, **kwargs).arguments
            result = (
                kernel(*args, **kwargs) if call.get("do_finalize", True) else _unfinalized(call)
            )
            nbytes = _cutlass_bytes(call) if "cutlass" in name else _trtllm_bytes(name, call)
            torch.empty(nbytes, dtype=torch.uint8, device="cuda")
            simulation.remark(Remark("workspace", f"flashinfer.{name}"))
            return result

        return run

    def wrap_kernels(_package: object) -> None:
        for holder in "flashinfer", "flashinfer.fused_moe", "flashinfer.fused_moe.core":
            names = vars(sys.modules[holder]) if holder in sys.modules else {}
            for name in list(filter(_KERNELS.fullmatch, names)):
                names[name] = with_workspace(name, names[name])

    simulation.on_import("flashinfer", wrap_kernels)
