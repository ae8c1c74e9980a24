"""What the attention libraries' compiled operators allocate. They ship no fakes."""

import math
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from kvbudget.planning.emulated import Remark, Simulation

_SCHEDULE_WIDTH, _TILE_HEADS = 8, 64


def _ints(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.int32, device="cuda")


def _floats(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cuda")


def _multiprocessors() -> int:
    return int(torch.cuda.get_device_properties(0).multi_processor_count)


def _output(given: torch.Tensor | None, queries: torch.Tensor, width: int) -> torch.Tensor:
    dtype = queries.dtype if queries.itemsize > 1 else torch.bfloat16
    return queries.new_empty(*queries.shape[:-1], width, dtype=dtype) if given is None else given


def _flash_attention(call: Any) -> list[torch.Tensor]:
    """Splitting the keys takes a float32 output for each split, which are then combined."""
    heads, rows, width = call.q.shape[-2], call.q.shape[:-2].numel(), call.v.shape[-1]
    splits = call.num_splits if (call.num_splits or 0) > 1 else 0
    results = [_output(call.out, call.q, width), _floats(heads, rows)]
    return [*results, _floats(splits, heads, rows, width), _floats(splits, heads, rows)]


def _sparse_prefill(call: Any) -> list[torch.Tensor]:
    rows = call.q.shape[:2]
    return [_output(call.out_, call.q, call.d_v), _floats(*rows), _floats(*rows)]


def _decode(call: Any) -> tuple[torch.Tensor, ...]:
    batch, queries, heads, _ = call.q.shape
    width = call.d_v or call.head_size_v
    # The multiprocessors go first to a request's tiles of heads, and only the rest split its keys.
    parts = max(1, _multiprocessors() // -(-queries * heads // _TILE_HEADS))
    results = _output(call.out_, call.q, width), _floats(batch, heads, queries)
    _floats(batch + parts, queries * heads, width)  # The splits' outputs.
    return *results, _ints(parts, _SCHEDULE_WIDTH), _ints(batch + 1)


def _schedule(call: Any) -> list[torch.Tensor]:
    return [_ints(_multiprocessors(), _SCHEDULE_WIDTH), _ints(len(call[0]) + 1)]


_RULES = {
    "_vllm_fa2_C::varlen_fwd": lambda call: _flash_attention(call)[:2],
    "_vllm_fa3_C::fwd": _flash_attention,
    "_vllm_fa3_C::get_scheduler_metadata": lambda call: _ints(call[0] + 1),
    "_flashmla_C::sparse_prefill_fwd": _sparse_prefill,
    "_flashmla_C::sparse_decode_fwd": _decode,
    "_flashmla_C::dense_decode_fwd": _decode,
    "_flashmla_extension_C::fwd_kvcache_mla_fp8": lambda call: list(_decode(call)[:2]),
    "_flashmla_extension_C::get_mla_decoding_metadata_dense_fp8": _schedule,
}


def _sparse_plans(simulation: Simulation, module: Any) -> None:
    """Compiled code plans FlashInfer's sparse kernel for SM120, within the caller's workspace."""

    def plan(tensors: Any, *_: object, **__: object) -> SimpleNamespace:
        simulation.remark(Remark("size", "the splits of flashinfer.sparse_mla_sm120"))
        rows = tuple(tensors[0].shape[:2])
        unsplit, sums = ((0,), torch.float32, 0, 16), (rows, torch.float32, 4 * math.prod(rows), 16)
        return SimpleNamespace(workspace=(unsplit, unsplit, sums), execute=lambda *_: None)

    module._functional_plan = plan


def install(simulation: Simulation) -> None:
    simulation.on_import(
        "flashinfer.mla._sparse_mla_sm120._prepared", partial(_sparse_plans, simulation)
    )
    for name, rule in _RULES.items():
        simulation.add_rule(name, rule)
