"""Memory that CUDA kernels take from the caching allocator besides their results.

The rules follow ATen's CUDA sources, and the allocations that they made on an H100.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch

from kvbudget_fake._emulation import blas
from kvbudget_fake._emulation.operators import Operator
from kvbudget_fake._emulation.reduction_buffer import buffer_sizes
from kvbudget_fake._emulation.session import Session, session_of

Call = Mapping[str, Any]
Sizes = Callable[[Call, list[Any]], Iterable[int]]

_INDEX_BYTES = 8


def take(session: Session, operator: Operator, arguments: Call, results: list[Any]) -> None:
    name = operator.name.removesuffix("_")
    if session.device_type != "cuda":
        return
    if name in blas.MATRIX_ARGUMENTS:
        blas.multiply(session, name, arguments)
    elif name in ("convolution", "convolution_backward"):
        with suppress(torch.OutOfMemoryError):  # cuDNN then takes a slower, leaner algorithm.
            session.hold(_convolution(arguments, arguments.get("grad_output"), results))
    elif name in _SIZES:
        call = {**operator.defaults, **arguments}
        if name in _SHRINK_THEIR_RESULT and "out" not in arguments:
            nbytes = call["self"].numel() * results[0].itemsize
            if nbytes > results[0].nbytes:
                results[0].untyped_storage().resize_(nbytes)
        session.hold(_SIZES[name](call, results))


def stage_copy(target: torch.Tensor, source: torch.Tensor) -> None:
    """Only a plain run of bytes crosses the bus, so other layouts are packed on the device."""
    if target.is_cpu == source.is_cpu:
        return
    on_device = source if target.is_cpu else target
    same = source.shape == target.shape and source.stride() == target.stride()
    dense = torch.ops.aten.is_non_overlapping_and_dense(on_device)
    if not (same and dense) and not on_device.is_contiguous():
        session_of(on_device).hold([on_device.nbytes])


def _convolution(call: Call, gradient: Any, results: list[Any]) -> Iterator[int]:
    """Tensor cores want channels last, so cuDNN converts. Its choice varies: this is a guide."""
    images, weight = call["input"], call["weight"]
    plain = call["groups"] > 1 or weight.shape[1] < 8 or math.prod(weight.shape[2:]) == 1
    if plain or images.stride(1) == 1:
        return
    if gradient is not None:
        yield images.nbytes + weight.nbytes + gradient.nbytes
    else:
        writes_directly = images.itemsize == 4 and images.dim() == 4
        yield images.nbytes + weight.nbytes + (0 if writes_directly else results[0].nbytes)


def _contiguous_copies(*names: str) -> Sizes:
    return lambda call, _: [call[name].nbytes for name in names if not call[name].is_contiguous()]


def _radix_sort_bytes(count: int, pair_bytes: int) -> int:
    """CUB sorts into second buffers, and its tiles' counters add about a fifth of a byte a key."""
    return count * pair_bytes + count // 5


def _sort(call: Call, _results: list[Any]) -> Iterator[int]:
    tensor = call["self"]
    count, pair = tensor.numel(), _INDEX_BYTES + tensor.itemsize
    length = tensor.shape[call["dim"]] if tensor.dim() else 1
    if length <= 4096:  # Such a row is sorted in shared memory.
        return
    if tensor.stride(call["dim"]) != 1:
        yield from (tensor.nbytes, tensor.nbytes, count * _INDEX_BYTES)
    if count == length or length >= 1_000_000:
        yield from (length * _INDEX_BYTES, _radix_sort_bytes(length, pair))
    elif count // length < 128:
        yield from (count * _INDEX_BYTES, count * _INDEX_BYTES, tensor.nbytes)
        yield _radix_sort_bytes(count, pair)
    else:
        yield from (count * _INDEX_BYTES, count * pair)


def _median(call: Call, _results: list[Any]) -> Iterator[int]:
    """Along a dimension it selects in place; over a whole tensor it sorts."""
    tensor, count = call["self"], call["self"].numel()
    if "dim" not in call:
        yield from (tensor.nbytes, count * _INDEX_BYTES, count * _INDEX_BYTES)
        yield _radix_sort_bytes(count, _INDEX_BYTES + tensor.itemsize)


def _permutation(call: Call, _results: list[Any]) -> Iterator[int]:
    yield from [call["n"] * _INDEX_BYTES] * 3
    yield _radix_sort_bytes(call["n"], 2 * _INDEX_BYTES)


def _top(call: Call, _results: list[Any]) -> Iterator[int]:
    """Long rows are split among thread blocks, each of which counts 256 digits."""
    tensor = call["self"]
    if tensor.numel() >= 400_000 and (length := tensor.shape[call["dim"]]) >= 400:
        rows = tensor.numel() // length
        yield from (max(rows, 1024) * 256 * 2, rows * 256 * 4)


def _reduction(accumulator_bytes: int = 4, *, converts: bool = False) -> Sizes:
    def sizes(call: Call, results: list[Any]) -> Iterator[int]:
        tensor, result, dims = call["self"], results[0], call.get("dim")
        # Only from half to single precision is the input converted as it is read.
        fused = tensor.itemsize == 2 and tensor.is_floating_point() and result.itemsize == 4
        if converts and tensor.dtype != result.dtype and not fused:
            yield tensor.numel() * result.itemsize
        if tensor.dim() and "other" not in call:
            dims = [dims] if isinstance(dims, int) else dims or []
            width = max(accumulator_bytes, result.itemsize)
            yield from buffer_sizes(session_of(tensor), tensor, dims, width)

    return sizes


def _scan(call: Call, results: list[Any]) -> Iterator[int]:
    if call["self"].dtype != results[0].dtype or not call["self"].is_contiguous():
        yield results[0].nbytes


def _multinomial(call: Call, _results: list[Any]) -> list[int]:
    copies = 3 if call["replacement"] and call["num_samples"] > 1 else 1
    return [call["self"].nbytes] * copies


def _membership(call: Call, _results: list[Any]) -> Iterator[int]:
    """Against a few candidates, every pair is compared."""
    if "elements" in call and "test_elements" in call:
        count, candidates = call["elements"].numel(), call["test_elements"].numel()
        if candidates < 10 * count**0.145:
            yield from (count * candidates, count)


def _unreduced_loss(call: Call, results: list[Any]) -> Iterator[int]:
    if call["self"].dim() and not results[0].dim():
        yield math.prod(call["self"].shape) * results[0].itemsize


def _embedding_gradient(call: Call, results: list[Any]) -> Iterator[int]:
    """Above 3,072 indices, runs of up to ten equal ones are added up apart, in single precision."""
    count, (rows, width) = call["indices"].numel(), results[0].shape
    if count > 3072:
        yield (count // 10 + min(count, rows)) * width * max(4, results[0].itemsize)


# These results keep a storage with room for every element of the input.
_SHRINK_THEIR_RESULT = {"mse_loss", "smooth_l1_loss", "_unique2"}
_SIZES: dict[str, Sizes] = {
    "sort": _sort,
    "median": _median,
    "randperm": _permutation,
    "topk": _top,
    "_unique2": lambda call, _: [call["self"].nbytes],
    **dict.fromkeys(["sum", "nansum", "prod", "mean"], _reduction(converts=True)),
    **dict.fromkeys(["amax", "amin", "linalg_vector_norm"], _reduction()),
    **dict.fromkeys(["argmax", "argmin", "max", "min"], _reduction(16)),
    **dict.fromkeys(["var", "std", "var_mean", "std_mean"], _reduction(16)),
    "count_nonzero": lambda call, _: [call["self"].numel(), call["self"].numel() * _INDEX_BYTES],
    "cumsum": _scan,
    "cumprod": _scan,
    "multinomial": _multinomial,
    "isin": _membership,
    **dict.fromkeys(["mse_loss", "smooth_l1_loss", "huber_loss"], _unreduced_loss),
    "embedding_dense_backward": _embedding_gradient,
    "_softmax": _contiguous_copies("self"),
    "_log_softmax": _contiguous_copies("self"),
    "_softmax_backward_data": lambda call, _: [call["grad_output"].nbytes],
    "_log_softmax_backward_data": _contiguous_copies("grad_output", "output"),
    "native_layer_norm": _contiguous_copies("input"),
    "native_layer_norm_backward": _contiguous_copies("grad_out", "input"),
}
