"""vLLM's own compiled operators that return something, and for which a release has no fake."""

from collections.abc import Callable
from typing import Any

import torch

from kvbudget.planning.emulated import Remark, Simulation

_MULTIPROCESSORS = 16  # cudaDevAttrMultiProcessorCount
_SORT_BYTES_PER_ROW = 16
_MLA_WORKSPACE = "_C::sm100_cutlass_mla_get_workspace_size"


def _card() -> Any:
    return torch.cuda.get_device_properties(0)


def _marlin(call: Any) -> torch.Tensor:
    dtype = call[0].dtype if call[0].itemsize > 1 else call.b_scales.dtype
    rows = call.size_m * (call.top_k or 1)
    given = call.c_or_none
    return call[0].new_empty(rows, call.size_n, dtype=dtype) if given is None else given


def _grouped_topk(call: Any) -> tuple[torch.Tensor, ...]:
    shape = len(call[0]), call.topk
    return tuple(call[0].new_empty(shape, dtype=each) for each in (torch.float32, torch.int32))


_RULES: dict[str, Callable[[Any], Any]] = {
    "_C::marlin_gemm": _marlin,
    "_C::fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert": lambda call: call[0].new_empty(
        len(call[0]), call.q_head_padded, call[0].shape[-1]
    ),
    "_C_cuda_utils::get_max_shared_memory_per_block_device_attribute": lambda call: (
        _card().shared_memory_per_block_optin
    ),
    "_C_cuda_utils::get_device_attribute": lambda call: (
        _card().multi_processor_count * (call[0] == _MULTIPROCESSORS)
    ),
    "_moe_C::moe_wna16_gemm": lambda call: call.output,
    "_moe_C::moe_wna16_marlin_gemm": _marlin,
    "_moe_C::grouped_topk": _grouped_topk,
    "_moe_C::moe_permute_sort_workspace_size": lambda call: _SORT_BYTES_PER_ROW * call[0],
}


def add_rules(simulation: Simulation) -> None:
    def unknown_size(_call: Any) -> int:
        simulation.remark(Remark("size", _MLA_WORKSPACE))
        return 0

    for name, rule in _RULES.items():
        simulation.add_rule(name, rule)
    for name in "_C::get_cuda_view_from_cpu_tensor", "_C::weak_ref_tensor":
        simulation.add_rule(name, lambda call: simulation.borrow(call[0]))
    simulation.add_rule(_MLA_WORKSPACE, unknown_size)
