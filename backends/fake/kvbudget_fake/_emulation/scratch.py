"""Memory that CUDA kernels take from the caching allocator besides their results."""

import math
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from kvbudget import KiB, MiB
from kvbudget_fake._emulation.operators import Operator
from kvbudget_fake._emulation.reduction_buffer import buffer_sizes
from kvbudget_fake._emulation.session import Session, current_session

Rule = Callable[[Mapping[str, Any], list[Any]], Iterable[int]]

_MATRIX_ARGUMENTS = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
    "addbmm": ("batch1", "batch2"),
    "addmv": ("mat",),
    "_scaled_mm": (),
    "_int_mm": (),
    "dot": (),
    "vdot": (),
}
_INDEX_BYTES = 8


def round_up(number: int, step: int) -> int:
    return -(-number // step) * step


def hold(session: Session, sizes: Iterable[int]) -> None:
    """Allocate the sizes together, and release them."""
    handles = []
    try:
        for nbytes in sizes:
            handles.append(session.allocate(nbytes))
    finally:
        for handle in reversed(handles):
            session.release(handle)


def take(operator: Operator, arguments: Mapping[str, Any], results: list[Any]) -> None:
    session, name = current_session(), operator.name.removesuffix("_")
    if session.device_type != "cuda":
        return
    if name in _MATRIX_ARGUMENTS:
        matrices = [arguments[each] for each in _MATRIX_ARGUMENTS[name]]
        take_blas_workspace(session)
        hold(session, [each.nbytes for each in matrices if not _suits_blas(each)])
    elif name in _RULES:
        hold(session, _RULES[name]({**operator.defaults, **arguments}, results))


def take_blas_workspace(session: Session) -> None:
    """cuBLAS keeps a workspace for each thread and stream. Backward has a thread of its own."""
    in_backward = torch._C._current_graph_task_id() != -1
    user = (None if in_backward else threading.get_ident(), session.thread.stream_id)
    if session.device_type == "cuda" and user not in session.workspaces:
        session.workspaces[user] = session.allocate(blas_workspace_bytes(session))


def blas_workspace_bytes(session: Session) -> int:
    if chosen := re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", "")):
        return sum(int(size) * KiB * int(count) for size, count in chosen)
    return 32 * MiB if session.card.major in (9, 10, 12) else 8 * MiB + 128 * KiB


def _suits_blas(matrix: torch.Tensor) -> bool:
    (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride()[-2:]
    return bool(
        ((across == 1 or columns == 1) and (down >= columns or rows == 1))
        or ((down == 1 or rows == 1) and (across >= rows or columns == 1))
    )


def stage_copy(target: torch.Tensor, source: torch.Tensor) -> None:
    """Only a plain run of bytes crosses the bus, so other layouts are packed on the device."""
    if target.is_cpu == source.is_cpu:
        return
    on_device = source if target.is_cpu else target
    same = source.shape == target.shape and source.stride() == target.stride()
    dense = torch.ops.aten.is_non_overlapping_and_dense(on_device)
    if not (same and dense) and not on_device.is_contiguous():
        hold(current_session(), [on_device.nbytes])


def _contiguous_copies(*names: str) -> Rule:
    return lambda call, _: [call[name].nbytes for name in names if not call[name].is_contiguous()]


def _sort(call: Mapping[str, Any], _results: list[Any]) -> Iterator[int]:
    tensor = call["self"]
    count, pair = tensor.numel(), _INDEX_BYTES + tensor.itemsize
    length = tensor.shape[call["dim"]] if tensor.dim() else 1
    if length <= 4096:  # Such a row is sorted in shared memory.
        return
    if tensor.stride(call["dim"]) != 1:
        yield from (tensor.nbytes, tensor.nbytes, count * _INDEX_BYTES)
    if count == length or length >= 1_000_000:
        yield from (length * _INDEX_BYTES, length * pair)
    elif count // length < 128:
        yield from (count * _INDEX_BYTES, count * _INDEX_BYTES, tensor.nbytes, count * pair)
    else:
        yield from (count * _INDEX_BYTES, count * pair)


def _reduction(accumulator_bytes: int = 4, *, converts: bool = False) -> Rule:
    def sizes(call: Mapping[str, Any], results: list[Any]) -> Iterator[int]:
        tensor, result, dims = call["self"], results[0], call.get("dim")
        # Only from half to single precision is the input converted as it is read.
        fused = tensor.itemsize == 2 and tensor.is_floating_point() and result.itemsize == 4
        if converts and tensor.dtype != result.dtype and not fused:
            yield tensor.numel() * result.itemsize
        if tensor.dim():
            dims = [dims] if isinstance(dims, int) else dims or []
            width = max(accumulator_bytes, result.itemsize)
            yield from buffer_sizes(current_session(), tensor, dims, width)

    return sizes


def _scan(call: Mapping[str, Any], results: list[Any]) -> Iterator[int]:
    if call["self"].dtype != results[0].dtype or not call["self"].is_contiguous():
        yield results[0].nbytes


def _multinomial(call: Mapping[str, Any], _results: list[Any]) -> Iterator[int]:
    yield call["self"].nbytes
    if call["replacement"] and call["num_samples"] > 1:
        yield call["self"].nbytes


def _unreduced_loss(call: Mapping[str, Any], results: list[Any]) -> Iterator[int]:
    if call["self"].dim() and not results[0].dim():
        yield math.prod(call["self"].shape) * results[0].itemsize


_RULES: dict[str, Rule] = {
    "sort": _sort,
    **dict.fromkeys(["sum", "nansum", "prod", "mean"], _reduction(converts=True)),
    **dict.fromkeys(["amax", "amin", "linalg_vector_norm"], _reduction()),
    **dict.fromkeys(["argmax", "argmin", "var", "std", "var_mean", "std_mean"], _reduction(16)),
    "cumsum": _scan,
    "cumprod": _scan,
    "multinomial": _multinomial,
    "mse_loss": _unreduced_loss,
    "smooth_l1_loss": _unreduced_loss,
    "huber_loss": _unreduced_loss,
    "topk": _contiguous_copies("self"),
    "_softmax": _contiguous_copies("self"),
    "_log_softmax": _contiguous_copies("self"),
    "_softmax_backward_data": _contiguous_copies("grad_output", "output"),
    "_log_softmax_backward_data": _contiguous_copies("grad_output", "output"),
    "native_layer_norm": _contiguous_copies("input"),
    "native_layer_norm_backward": _contiguous_copies("grad_out", "input"),
}
