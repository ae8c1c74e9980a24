"""CUDA's autocast rules (ATen/autocast_mode.h), which torch applies only to real CUDA tensors."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from kvbudget_fake._emulation.layouts import tensors_in
from kvbudget_fake._emulation.naming import names_npu
from kvbudget_fake._emulation.tensors import is_emulated

# A key above autograd that no build of torch has kernels for.
KEY = torch._C.DispatchKey.AutocastIPU

LOWERED = """
    _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input
    conv_transpose3d.input convolution prelu addmm addmv addr matmul einsum mm mv linalg_vecdot
    linear addbmm baddbmm bmm chain_matmul linalg_multi_dot lstm_cell gru_cell rnn_tanh_cell
    rnn_relu_cell scaled_dot_product_attention
"""
WIDENED = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar
    pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm rms_norm group_norm
    frobenius_norm.dim nuclear_norm nuclear_norm.dim cosine_similarity poisson_nll_loss
    cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss kl_div l1_loss smooth_l1_loss
    huber_loss mse_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss
    triplet_margin_loss multi_margin_loss binary_cross_entropy_with_logits dist pdist cdist renorm
    logsumexp upsample_nearest1d _upsample_nearest_exact1d upsample_nearest2d
    _upsample_nearest_exact2d upsample_nearest3d _upsample_nearest_exact3d upsample_linear1d
    upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d
    _upsample_bicubic2d_aa linalg_matrix_sqrth norm.Scalar norm.ScalarOpt_dim
"""
WIDE_RESULT = """
    prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm
    linalg_matrix_norm linalg_matrix_norm.str_ord sum sum.dim_IntList
"""
PROMOTED = (
    "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"
)
REFUSED = "binary_cross_entropy"

_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
_set_enabled, _clear_cache = torch.set_autocast_enabled, torch.clear_autocast_cache


class _Cache(threading.local):
    def __init__(self) -> None:
        self.weights: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}


_cache = _Cache()


def _eligible(tensor: torch.Tensor) -> bool:
    return is_emulated(tensor) and tensor.is_floating_point() and tensor.dtype != torch.float64


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if type(value) is list:
        return [_cast(item, dtype) for item in value]
    if not isinstance(value, torch.Tensor) or value.dtype == dtype or not _eligible(value):
        return value
    is_weight = value.requires_grad and value.is_leaf and not value._is_view()
    if not (is_weight and value.dtype == torch.float32 and torch.is_autocast_cache_enabled()):
        return value.to(dtype)
    if torch.is_inference_mode_enabled():
        return value.to(dtype)
    if id(value) not in _cache.weights:
        with torch.enable_grad():
            _cache.weights[id(value)] = value, value.to(dtype)
    return _cache.weights[id(value)][1]


def _apply(rule: str, overload: Any, /, *args: Any, **kwargs: Any) -> Any:
    with torch._C._SetExcludeDispatchKeyGuard(KEY, True):
        floats = [each for each in tensors_in(args) if _eligible(each)]
        if not floats:
            return overload(*args, **kwargs)
        if rule is REFUSED:
            raise RuntimeError(f"{rule} is unsafe to autocast; use {rule}_with_logits")
        if rule is WIDE_RESULT:
            names = [each.name for each in overload._schema.arguments]
            arguments = dict(zip(names, args, strict=False)) | kwargs
            return overload(**arguments | {"dtype": arguments.get("dtype") or torch.float32})
        dtype = torch.get_autocast_dtype("cuda")
        if rule is WIDENED or (rule is PROMOTED and any(each.itemsize == 4 for each in floats)):
            dtype = torch.float32
        # C++ casts the last argument first, which decides the blocks that the copies get.
        return overload(*reversed([_cast(each, dtype) for each in reversed(args)]), **kwargs)


def kernels() -> dict[str, Callable[..., Any]]:
    found: dict[str, Callable[..., Any]] = {}
    defined = set(torch._C._dispatch_get_all_op_names())  # Releases add and remove operators.
    for rule in LOWERED, WIDENED, WIDE_RESULT, PROMOTED, REFUSED:
        for name in rule.split():
            packet, _, variant = name.partition(".")
            if f"aten::{name}" in defined and _has_kernel(f"aten::{name}", "AutocastCUDA"):
                overload = getattr(getattr(torch.ops.aten, packet), variant or "default")
                found[name] = functools.partial(_apply, rule, overload)
    return found


def _as_cuda(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch has no autocast state for npu, so an emulated npu uses CUDA's."""

    def call(*args: Any) -> Any:
        return function(*("cuda" if names_npu(each) else each for each in args))

    return call


def _enable(*args: Any) -> None:
    _set_enabled(*args)
    enabled = torch.is_autocast_enabled("cuda")
    torch._C._dispatch_tls_set_dispatch_key_included(KEY, enabled)
    torch._C._dispatch_tls_set_dispatch_key_excluded(KEY, not enabled)


def _clear() -> None:
    _cache.weights.clear()
    _clear_cache()


def patches() -> dict[str, Any]:
    return {"torch.set_autocast_enabled": _as_cuda(_enable), "torch.clear_autocast_cache": _clear}


def patches_for_npu() -> dict[str, Any]:
    renamed = "is_autocast_enabled", "get_autocast_dtype", "set_autocast_dtype"
    return {
        "torch._C._is_autocast_available": _as_cuda(torch._C._is_autocast_available),
        **{f"torch.{name}": _as_cuda(getattr(torch, name)) for name in renamed},
    }
