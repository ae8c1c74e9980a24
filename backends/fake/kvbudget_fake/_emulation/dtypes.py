"""Refusing types for which a GPU has no kernel. Meta kernels let most of them through.

A GPU mostly lacks what the CPU lacks, so the CPU's kernel is tried once, on tiny tensors. The
tables hold the differences.
"""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from kvbudget_fake._emulation.generators import drawing_from
from kvbudget_fake._emulation.layouts import Layout, tensors_in
from kvbudget_fake._emulation.operators import Operator
from kvbudget_fake._emulation.session import Session

_HALVES = frozenset({torch.float16, torch.bfloat16, torch.complex32})
_INTEGERS = frozenset({torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.bool})
_EIGHT_BITS = frozenset(each for name, each in vars(torch).items() if name.startswith("float8_"))
_EVERY_KERNEL_HAS = frozenset({torch.float32, torch.float64})
_MOST_PROBED = 1 << 16

_TAKE_ONE_TYPE = {"mm", "addmm", "bmm", "baddbmm", "convolution", "native_layer_norm"}
_LACKED_BY_A_GPU = {
    name: dtypes
    for names, dtypes in [
        ("mm addmm bmm baddbmm addbmm addmv dot vdot convolution", _INTEGERS | _EIGHT_BITS),
        ("avg_pool2d avg_pool3d _adaptive_avg_pool2d", _INTEGERS | _EIGHT_BITS),
        ("max_pool2d_with_indices max_pool3d_with_indices", _INTEGERS),
        ("upsample_bilinear2d upsample_bicubic2d", _INTEGERS),
        ("all any std var linalg_vector_norm roll", _EIGHT_BITS),
        ("sort", frozenset({torch.complex64, torch.complex128})),
        ("igamma igammac gcd lcm", _HALVES),
    ]
    for name in names.split()
}
# A GPU moves or counts elements of types that the CPU's kernels for these do not take.
_FOR_EVERY_TYPE = {
    *("gather", "scatter", "flip", "index", "index_select", "_index_put_impl", "index_copy", "cat"),
    *("fill", "zero", "channel_shuffle", "pixel_shuffle", "pixel_unshuffle", "count_nonzero"),
    *("abs", "isin", "histc", "trace", "median", "nanmedian"),
}
_FOR_INTEGERS_ONLY = "bitwise", "__", "gcd", "lcm"
_WITHOUT_HALVES = (
    "linalg_",
    "_linalg_",
    "special_bessel",
    "special_modified",
    "cholesky",
    "_cdist",
    "_pdist",
)

_verdicts: dict[Any, str | None] = {}


def check_types(
    session: Session, operator: Operator, arguments: Mapping[str, Any], results: Any
) -> None:
    dtypes = tuple([each.dtype for each in tensors_in(list(arguments.values()))])
    if operator.name in _TAKE_ONE_TYPE:
        _check_one_type(operator, arguments)
    elif operator.name.startswith("nll_loss") and session.device_type == "cuda":
        if (index := arguments["target"].dtype) not in (torch.int64, torch.uint8):
            raise RuntimeError(f"{operator.name} expected targets of type Long, but got {index}")
    elif operator.name == "_scaled_mm" and not session.card.has("fp8"):
        raise RuntimeError(f"_scaled_mm needs fp8 kernels, which the {session.card.name} lacks")
    if _EVERY_KERNEL_HAS.issuperset(dtypes) and not operator.name.startswith(_FOR_INTEGERS_ONLY):
        return
    key = operator, dtypes, arguments.get("dtype")
    if key not in _verdicts:
        _verdicts[key] = _lacking(operator, arguments, dtypes, results)
    if (lacking := _verdicts[key]) and session.device_type == "cuda":
        raise NotImplementedError(f'"{operator.name}_cuda" not implemented for {lacking}')


def _check_one_type(operator: Operator, arguments: Mapping[str, Any]) -> None:
    inputs = [value for name, value in arguments.items() if name not in operator.overwritten]
    if len(types := {str(each.dtype) for each in tensors_in(inputs)}) > 1:
        raise RuntimeError(
            f"{operator.name} expected its inputs to have the same dtype, but got "
            + " and ".join(sorted(types))
        )


def _lacking(
    operator: Operator, arguments: Mapping[str, Any], dtypes: tuple[Any, ...], results: Any
) -> str | None:
    """Name the type for which there is no kernel, if that can be told."""
    name = operator.name.removesuffix("_")
    if not (dtypes and operator.computable) or "::" in name:
        return None
    if dtypes[0] in _LACKED_BY_A_GPU.get(name, ()):
        return repr(str(dtypes[0]))
    if name in _FOR_EVERY_TYPE:
        return None
    sizes = [each.numel() for each in tensors_in(list(arguments.values()))]
    is_small = max(sizes + [math.prod(each.shape) for each in _layouts(results)]) <= _MOST_PROBED
    if operator.takes_sizes and not is_small:
        return None
    hosts = {name: _stand_in(value, is_small) for name, value in arguments.items()}
    try:
        with drawing_from(0), torch._C._DisableAutocast(), warnings.catch_warnings(action="ignore"):
            operator.callable_for(hosts)(**hosts)
    except Exception as error:  # Most are about the tiny shapes, and tell nothing.
        _, found, lacking = str(error).partition(" not implemented for ")
        is_half = any(each in lacking for each in ("Half", "BFloat16"))
        if found and (not is_half or name.startswith(_WITHOUT_HALVES + _FOR_INTEGERS_ONLY)):
            return lacking
    return None


def _layouts(results: Any) -> list[Layout]:
    if isinstance(results, Layout):
        return [results]
    return [each for item in results for each in _layouts(item)] if type(results) is list else []


def _stand_in(value: Any, whole: bool) -> Any:
    if isinstance(value, torch.Tensor):
        shape = value.shape if whole else [min(size, 2) for size in value.shape]
        return torch.zeros(shape, dtype=value.dtype, device="cpu")
    if isinstance(value, list):
        return [_stand_in(item, whole) for item in value]
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return None if isinstance(value, torch._C.Generator) else value
