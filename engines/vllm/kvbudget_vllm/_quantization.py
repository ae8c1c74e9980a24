"""Quantized weights: which method loads a checkpoint, and what its kernels take."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from kvbudget import InputError, UnsupportedError
from kvbudget.cards import Card
from kvbudget.models import Format, Matrix, ModelFiles, Quantization, Split, Weights
from kvbudget_vllm._expert_kernels import MXFP4, expert_format
from kvbudget_vllm._hardware import cuda_generation
from kvbudget_vllm._settings import Settings

ONLINE_FP8 = Quantization(name="fp8", method="online fp8", default=Format(8))
# vLLM gives these formats' experts finer groups, to suit a rank's share.
_REFINABLE = ("fp8", "awq", "gptq", "auto-round")
_FINEST_GROUP = 32


class Method(NamedTuple):
    """How a checkpoint's method is loaded. ``flags`` are the values of --quantization for it.

    With ``overrules_flag`` any value does. ``bits`` are the widths that its kernels take. A method
    that loads ``cache_scales`` has none for an E5M2 cache.
    """

    flags: Collection[str]
    least_capability: tuple[int, int] = (7, 5)
    dtypes: Collection[str] = ("bfloat16", "float16")
    overrules_flag: bool = False
    bits: Collection[int] | None = None
    cache_scales: bool = False
    deprecated: bool = False


_MODELOPT_FP8 = Method(["modelopt"], (8, 0), cache_scales=True)
_MODELOPT_FP4 = Method(["modelopt_fp4"], overrules_flag=True, cache_scales=True)
METHODS = {
    "auto-round": Method(["inc"], overrules_flag=True),
    "awq": Method(["awq", "awq_marlin", "auto_awq", "moe_wna16", "humming"], bits=[4]),
    "compressed-tensors": Method(["compressed-tensors", "humming"]),
    "deepseek-v4-fp8": Method(["deepseek_v4_fp8"], overrules_flag=True, cache_scales=True),
    "experts-int8": Method(["experts_int8"], (8, 0)),
    "fbgemm-fp8": Method(["fbgemm_fp8"], (8, 0), deprecated=True),
    "fp8": Method(["fp8", "humming"], cache_scales=True),
    "gptq": Method(["gptq", "gptq_marlin", "auto_gptq", "moe_wna16", "humming"], bits=[4, 8]),
    "humming": Method(["humming"]),
    "modelopt": Method(["modelopt_mixed"], overrules_flag=True, cache_scales=True),
    "modelopt FP8": _MODELOPT_FP8._replace(overrules_flag=True),
    "modelopt FP8_PB_WO": _MODELOPT_FP8,
    "modelopt FP8_PER_CHANNEL_PER_TOKEN": _MODELOPT_FP8,
    "modelopt MXFP4": _MODELOPT_FP4,
    "modelopt MXFP8": Method(["modelopt_mxfp8"], (8, 0), ["bfloat16"], overrules_flag=True),
    "modelopt NVFP4": _MODELOPT_FP4,
    "modelopt W4A16_NVFP4": _MODELOPT_FP4,
    "mxfp4": Method(["mxfp4"], (8, 0), ["bfloat16"], overrules_flag=True),
    "mxfp8": Method(["mxfp8"], (8, 0), ["bfloat16"]),
    "online fp8": Method(["fp8"]),
    "quark": Method(["quark"], cache_scales=True),
    "torchao": Method(["torchao"], dtypes=("bfloat16", "float16", "float32")),
}


def on_rocm(methods: Mapping[str, Method]) -> dict[str, Method]:
    absent = {"humming", "moe_wna16"}
    return {
        name: method._replace(flags=[flag for flag in method.flags if flag not in absent])
        for name, method in methods.items()
        if name not in absent
    }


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


def method_refusal(
    quantization: Quantization,
    methods: Mapping[str, Method],
    settings: Settings,
    card: Card,
    dtype: str,
) -> str | None:
    """Why the engine would not load these weights, to follow its name in a sentence."""
    name, chosen = f"{quantization.method:.60}", settings.quantization
    method = methods.get(quantization.method)
    if method is None:
        return f"cannot load {name} weights on {card.name}; use another checkpoint"
    if chosen not in (None, "None", *method.flags) and not method.overrules_flag:
        return f"refuses --quantization {chosen!r:.40} for a checkpoint in {name}; drop the flag"
    if method.deprecated and not settings.allow_deprecated_quantization:
        return f"has deprecated {name} weights; pass --allow-deprecated-quantization"
    if (cuda_generation(card) or method.least_capability) < method.least_capability:
        least = "{}.{}".format(*method.least_capability)
        return f"needs compute capability {least} for {name} weights; use a newer card"
    if dtype not in method.dtypes:
        return f"cannot run {name} weights in {dtype}; pass --dtype {next(iter(method.dtypes))}"
    if settings.kv_cache_dtype == "fp8_e5m2" and (method.cache_scales or quantization.fp8_cache):
        return f"has no fp8_e5m2 cache for a checkpoint in {name}; pass --kv-cache-dtype fp8"
    if method.bits and quantization.default:
        bits = quantization.default.bits
        if bits not in method.bits:
            return f"has no kernel for {name} weights of {bits} bits; use another checkpoint"
        if quantization.method == "gptq" and not quantization.symmetric:
            return "has no kernel for asymmetric gptq weights; use another checkpoint"
    return None


def check_groups(weights: Weights, split: Split) -> None:
    """Refuse a rank's share of a matrix that ends inside a quantization group."""
    if not weights.quantization:
        return
    method = weights.quantization.name
    # Other methods leave a matrix that their groups do not divide unquantized, and may not say so.
    if split.ranks == 1 and method != "compressed-tensors":
        return
    if expert_format(weights.model, weights.quantization) != MXFP4:  # Others are padded later.
        split = split._replace(expert_tile=(1, 1))
    for matrix, stored in weights.quantized_matrices(split):
        if split.ranks == 1:
            _check_whole(matrix, stored)
        elif matrix.piece % stored.tile_outputs:
            raise _cut(split, matrix, f"{matrix.piece} outputs of a part", stored.tile_outputs)
        elif stored.grouped and matrix.splits_inputs:
            common = math.gcd(matrix.inputs, stored.tile_inputs)
            refined = method in _REFINABLE and matrix.copies > 1 and common >= _FINEST_GROUP
            if common < stored.tile_inputs and not refined:
                raise _cut(split, matrix, f"{matrix.inputs} inputs", stored.tile_inputs)


def _check_whole(matrix: Matrix, stored: Format) -> None:
    in_rows = stored.grouped and matrix.copies == stored.tile_outputs == 1
    if in_rows and matrix.inputs % stored.tile_inputs:
        raise InputError(
            f"groups of {stored.tile_inputs} do not divide the {matrix.inputs} inputs of "
            f"{matrix.name}, so vLLM cannot load it; use another checkpoint"
        )


def _cut(split: Split, matrix: Matrix, share: str, group: int) -> InputError:
    experts = ", or --enable-expert-parallel" * (matrix.copies > 1)
    return InputError(
        f"--tensor-parallel-size {split.ranks} leaves {share} of {matrix.name} on a rank, which "
        f"cuts its quantization groups of {group}; use fewer ranks with "
        f"--pipeline-parallel-size{experts}"
    )
