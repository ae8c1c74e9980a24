"""The staging buffer of a CUDA reduction whose outputs each need several thread blocks.

It follows setReduceConfig in ATen's Reduce.cuh. Down the columns of a matrix, as in the gradient
of a bias, the buffer can be larger than the input.
"""

import math

import torch

from kvbudget_fake._emulation.session import Session

_BLOCK_THREADS, _WARP_THREADS = 512, 32
_FEWEST_VALUES_A_THREAD, _MOST_VALUES_A_THREAD = 16, 256


def _parts(number: int, size: int) -> int:
    return -(-number // size)


def _power_of_two_within(number: int, limit: int) -> int:
    return min(limit, 1 << max(number, 1).bit_length() - 1)


def buffer_sizes(session: Session, tensor: torch.Tensor, dims: list[int], width: int) -> list[int]:
    """Return the buffer's bytes and its semaphores', for accumulators of ``width`` bytes."""
    reduced = {dim % tensor.dim() for dim in dims} or set(range(tensor.dim()))
    inputs = math.prod(tensor.shape[dim] for dim in reduced)
    if inputs < _MOST_VALUES_A_THREAD or not tensor.numel():
        return []
    outputs = tensor.numel() // inputs
    innermost = min((d for d in range(tensor.dim()) if tensor.shape[d] > 1), key=tensor.stride)
    along_rows, dense = innermost in reduced, tensor.stride(innermost) == 1
    if along_rows:
        vector, extents = 1, (inputs // 4 if dense else inputs, outputs)
    else:
        vector = math.gcd(4, tensor.shape[innermost]) if dense else 1
        extents = outputs // vector, inputs
    limit = _BLOCK_THREADS // vector
    across, down = (_power_of_two_within(extent, limit) for extent in extents)
    down = min(down, limit // min(across, _WARP_THREADS))
    across = min(across, limit // down)

    values = _parts(inputs, across * down if along_rows else down)
    grid = outputs if along_rows else _parts(outputs // vector, across)
    card = session.card
    full_grid = card.multi_processor_count * (
        card.max_threads_per_multi_processor // (across * down)
    )
    if values < _MOST_VALUES_A_THREAD or grid > full_grid:
        return []
    blocks = max(
        min(_parts(full_grid, grid), _parts(values, _FEWEST_VALUES_A_THREAD)),
        _parts(values, _MOST_VALUES_A_THREAD),
    )
    if blocks == 1:
        return []
    return [width * outputs * blocks * (1 if along_rows else across * vector), 4 * grid]
