"""DeepGEMM's settings, and those of its kernels that allocate their own results."""

from collections.abc import Callable
from typing import Any

import torch

from kvbudget.planning.emulated import Remark, Simulation
from kvbudget_fake._driver.ledger import round_up

_ALIGNMENT = 128
_TMA_BYTES = 16
_MOST_SCALE_ROWS_PER_TOKEN = 16  # A block of 8 tokens is padded to 128 rows.
_SETTERS = """
    init shutdown _ensure_jit set_block_size_multiple_of set_ignore_compile_dims set_num_sms
    set_mk_alignment_for_contiguous_layout set_pdl set_tc_util use_deterministic_algorithms
    locality_domain_release_mlopart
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


def _mega_moe_buffer(
    ranks: int,
    experts: int,
    tokens: int,
    top_k: int,
    hidden: int,
    width: int,
    mma_type: str,
    activation: str,
    shared: int = 0,
) -> tuple[int, Callable[[torch.Tensor], tuple[Any, ...]]]:
    """It holds a batch's inputs, a ring of routed rows, and each row's result in 16 bits.

    Compiled code chooses the ring's length, which is taken for one batch's rows.
    """
    dtype = torch.bfloat16 if mma_type.startswith("bf16") else torch.float8_e4m3fn
    scale_rows = _MOST_SCALE_ROWS_PER_TOKEN * tokens
    values = tokens * (1 + top_k) * (hidden + width) * dtype.itemsize
    results = 2 * tokens * (top_k + bool(shared)) * hidden

    def inputs(buffer: torch.Tensor) -> tuple[Any, ...]:
        def view(rows: int, columns: int, kind: torch.dtype) -> torch.Tensor:
            return buffer[: rows * columns * kind.itemsize].view(kind).view(rows, columns)

        states, words = view(tokens, hidden, dtype), hidden // _ALIGNMENT
        routing = view(tokens, top_k, torch.int64), view(tokens, top_k, torch.float32)
        for_shared = states, view(words, scale_rows, torch.int32).T
        return states, view(tokens, words, torch.int32), *routing, *for_shared, *[None] * 6

    return values + values // 32 + results, inputs


def install(simulation: Simulation) -> None:
    def size_mega_moe(*args: Any) -> Any:
        simulation.remark(Remark("workspace", "deep_gemm.mega_moe"))
        return _mega_moe_buffer(*args)

    def replace_sizing(module: Any) -> None:
        module.get_symm_buffer_size_for_mega_moe = size_mega_moe
        module.get_block_m_for_mega_moe = lambda *_: _ALIGNMENT

    for package in "deep_gemm", "vllm.third_party.deep_gemm":
        simulation.on_import(f"{package}._C", replace_sizing)
    for name, rule in _RULES.items():
        simulation.add_rule(f"deep_gemm::{name}", rule)
