"""A stage's matrices one by one, for the features that move or copy some of them."""

from typing import NamedTuple

from kvbudget.models import Experts, Matrix, Split, Weights, shards


class Stored(NamedTuple):
    """One rank's share of a matrix of a ``layer``. A ``routed`` one has a copy for each expert."""

    layer: int
    matrix: Matrix
    routed: bool
    nbytes: int


def stored_matrices(weights: Weights, split: Split, layers: range) -> list[Stored]:
    shares, quantization = shards(weights.model, split), weights.quantization
    found = []
    for index in layers:
        for part in weights.model.layers[index]:
            for matrix in shares[part].matrices:
                chosen = quantization and quantization.format_of(index, matrix.name)
                plain = matrix.outputs * matrix.inputs * matrix.copies * weights.element_bytes
                nbytes = chosen.nbytes(matrix) if chosen else plain
                found.append(Stored(index, matrix, isinstance(part, Experts), nbytes))
    return found
