"""DeepGEMM's settings, and those of its kernels that allocate their own results."""

from collections.abc import Callable
from typing import Any

import torch

from kvbudget.planning.emulated import Simulation
from kvbudget_fake._driver.ledger import round_up

_ALIGNMENT = 128
_TMA_BYTES = 16
_SETTERS = """
    init shutdown _ensure_jit set_block_size_multiple_of set_ignore_compile_dims set_num_sms
    set_mk_alignment_for_contiguous_layout set_pdl set_tc_util use_deterministic_algorithms
"""


def _empty(*shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cuda")


def _packed(scales: torch.Tensor, rows: int) -> torch.Tensor:
    """Four one-byte exponents share an int32, and rows vary fastest."""
    columns = round_up(scales.shape[-1], 4) // 4
    return _empty(*scales.shape[:-2], columns, round_up(rows, 4)).mT[..., :rows, :]


def _required_layout(call: Any) -> torch.Tensor:
    packs = torch.cuda.get_device_capability()[0] >= 10 and not call.disable_ue8m0_cast
    return _packed(call.sf, call.mn) if packs and call.sf.dtype != torch.int32 else call.sf


def _logits(call: Any, rows: int, columns: int) -> torch.Tensor:
    dtype = call.logits_dtype if isinstance(call.logits_dtype, torch.dtype) else torch.float32
    return _empty(rows, columns, dtype=dtype)


_RULES: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(_SETTERS.split(), lambda call: None),
    "get_num_sms": lambda call: torch.cuda.get_device_properties(0).multi_processor_count,
    "get_tc_util": lambda call: 100,
    "get_pdl": lambda call: False,
    "get_mk_alignment_for_contiguous_layout": lambda call: _ALIGNMENT,
    "get_theoretical_mk_alignment_for_contiguous_layout": lambda call: _ALIGNMENT,
    "get_tma_aligned_size": lambda call: round_up(call[0], _TMA_BYTES // call[1]),
    "locality_domain_is_localization_available": lambda call: False,
    "locality_domain_is_localized": lambda call: False,
    "locality_domain_get_num_locality_domains": lambda call: 1,
    "transform_sf_into_required_layout": _required_layout,
    "get_mn_major_tma_aligned_tensor": lambda call: call[0].mT.contiguous().mT,
    "get_mn_major_tma_aligned_packed_ue8m0_tensor": lambda call: _packed(call[0], call[0].size(-2)),
    "get_paged_mqa_logits_metadata": lambda call: _empty(call.num_sms + 1, 2),
    "fp8_fp4_mqa_logits": lambda call: _logits(
        call, len(call.q), call.max_seqlen_k or len(call.kv)
    ),
    "fp8_fp4_paged_mqa_logits": lambda call: _logits(
        call, call.q.shape[:2].numel(), call.max_context_len
    ),
}


def install(simulation: Simulation) -> None:
    for name, rule in _RULES.items():
        simulation.add_rule(f"deep_gemm::{name}", rule)
