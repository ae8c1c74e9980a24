"""Quantized weights: which format is loaded, and which splits its kernels take."""

import math

from kvbudget import InputError, UnsupportedError
from kvbudget.models import Format, ModelFiles, Quantization, Split, Weights

ONLINE_FP8 = Quantization(name="fp8", default=Format(8))
# vLLM gives these formats' experts finer groups, to suit a rank's share.
_REFINABLE = ("fp8", "awq", "gptq", "auto-round")
_FINEST_GROUP = 32


def choose_quantization(files: ModelFiles, chosen: str | None) -> Quantization | None:
    """For a quantized checkpoint, the flag only picks kernels."""
    if files.quantization or chosen in (None, "None"):
        return files.quantization
    if chosen != "fp8":
        raise UnsupportedError(
            f"--quantization {chosen!r:.40} is not modelled for an unquantized checkpoint; "
            "plan the quantized checkpoint, or use fp8"
        )
    return ONLINE_FP8


def expert_tile(quantization: Quantization | None) -> tuple[int, int]:
    """The MXFP4 kernels work on whole tiles."""
    return (256, 128) if quantization and quantization.name == "mxfp4" else (1, 1)


def check_groups(weights: Weights, split: Split) -> None:
    """Refuse a split that ends a rank's share of a matrix inside a quantization group."""
    if split.ranks == 1 or not weights.quantization:
        return
    refinable = weights.quantization.name in _REFINABLE
    for matrix, stored in weights.quantized_matrices(split):
        if not (stored.grouped and matrix.splits_inputs):
            continue
        common = math.gcd(matrix.inputs, stored.tile_inputs)
        refined = refinable and matrix.copies > 1 and common >= _FINEST_GROUP
        if common < stored.tile_inputs and not refined:
            experts = ", or --enable-expert-parallel" * (matrix.copies > 1)
            raise InputError(
                f"--tensor-parallel-size {split.ranks} leaves {matrix.inputs} inputs of "
                f"{matrix.name} on a rank, which cuts its quantization groups of "
                f"{stored.tile_inputs}; use fewer ranks with --pipeline-parallel-size{experts}"
            )
