"""Ascend operators whose vendor gives no shape rule, or one that is wrong for memory."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any

import torch

from kvbudget.planning.emulated import Remark, Simulation
from kvbudget_fake._emulation.launching import cannot_run
from kvbudget_fake._emulation.rules import rule_for
from kvbudget_fake._emulation.tensors import operand

# These write into an argument. Their schemas are inferred in C++, so the wheel has no text of them.
_IN_PLACE = """
    matmul_add_fp32 flash_attention flash_attention_unpad group_topk paged_attention
    paged_attention_splitfuse reshape_and_cache rotary_embedding flash_attention_v3
    flash_attention_unpad_v2 paged_attention_splitfuse_v2
"""
_WORKSPACES = (
    "npu::_npu_fused_infer_attention_score_get_max_workspace",
    "npu::_npu_fused_infer_attention_score_v2_get_max_workspace",
    "atb::_npu_paged_attention_get_workspace",
)


def _norm_and_cache(call: Any) -> tuple[torch.Tensor, ...]:
    """It updates the caches in place, but the vendor's rule returns new ones of their size."""
    tokens = call.kv.shape[:-1]
    parts = [call.kv.new_empty(*tokens, width) for width in (call.cos.shape[-1], len(call.gamma))]
    return call.k_cache, call.ckv_cache, *parts


def _convolution(call: Any) -> torch.Tensor:
    tokens = call[0]
    if heads := call.head_num:
        return tokens.new_empty(heads, len(tokens), tokens.shape[1] // heads)
    return torch.empty_like(tokens) if call.out is None else call.out


def _chunked_delta_rule(call: Any) -> tuple[torch.Tensor, ...]:
    by_token = call[2].transpose(1, 2) if call.layout == "BNSD" else call[2]
    return by_token.new_empty(by_token.shape), torch.empty_like(call.initial_state)


# fla_npu is on no index, so these shapes follow from how its callers use the results.
_LINEAR_ATTENTION: dict[str, Callable[[Any], Any]] = {
    "causal_conv1d_fn": _convolution,
    "causal_conv1d_update": _convolution,
    "recurrent_gated_delta_rule": lambda call: torch.empty_like(call[2]),
    "chunk_gated_delta_rule_fwd": _chunked_delta_rule,
}


def _add_linear_attention(simulation: Simulation) -> None:
    def find(name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)

        def call(*args: Any, **kwargs: Any) -> Any:
            if (rule := rule_for(f"fla_npu::{name}")) is None:
                raise cannot_run(f"fla_npu::{name}")
            simulation.remark(Remark("scratch", f"fla_npu::{name}"))
            return rule(*args, **kwargs)

        return call

    for name, rule in _LINEAR_ATTENTION.items():
        simulation.add_rule(f"fla_npu::{name}", rule)
    for name in "fla_npu", "fla_npu.ops", "fla_npu.ops.ascendc":
        parent, _, last = name.rpartition(".")
        sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
        if parent:
            setattr(sys.modules[parent], last, sys.modules[name])
    vars(sys.modules["fla_npu.ops.ascendc"])["__getattr__"] = find


def _spread_unknown_routes(simulation: Simulation) -> None:
    """Engines count the tokens of each expert, and size an all-to-all by those counts."""
    count = torch.histc

    def histc(values: torch.Tensor, bins: int = 100, *args: Any, **kwargs: Any) -> Any:
        if values.is_floating_point() or values.is_cpu or operand(values).known:
            return count(values, bins, *args, **kwargs)
        simulation.remark(Remark("other", "Tokens were taken to spread evenly over the experts"))
        share, rest = divmod(values.numel(), bins)
        counts = [share + (each < rest) for each in range(bins)]
        return torch.tensor(counts, dtype=values.dtype, device=values.device)

    torch.histc = histc


def install(simulation: Simulation) -> None:
    def workspace(call: Any) -> torch.Tensor:
        simulation.remark(Remark("size", "attention's workspace, which CANN sizes"))
        return torch.empty(0, dtype=torch.uint8, device="npu")

    for name in _IN_PLACE.split():
        simulation.add_rule(f"atb::_npu_{name}", lambda call: None)
    for name in _WORKSPACES:
        simulation.add_rule(name, workspace)
    simulation.add_rule("npu::npu_kv_rmsnorm_rope_cache", _norm_and_cache)
    _add_linear_attention(simulation)
    _spread_unknown_routes(simulation)
