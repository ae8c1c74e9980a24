"""The steps of ``SyncBatchNorm``, for which torch has kernels only on a GPU."""

from collections.abc import Callable
from typing import Any

import torch

from kvbudget_fake._emulation.launching import common_session, submit
from kvbudget_fake._emulation.operators import Operator


def _others(images: torch.Tensor) -> list[int]:
    return [0, *range(2, images.dim())]


def _spread(images: torch.Tensor, values: Any, absent: float = 0) -> Any:
    """Shape one value for each channel so that it broadcasts."""
    return absent if values is None else values.view(-1, *[1] * (images.dim() - 2))


def _statistics(images: Any, eps: float) -> Any:
    variance, mean = torch.var_mean(images.double(), _others(images), correction=0)
    return mean, (variance + eps).rsqrt()


def _gathered(
    means: Any,
    inverse: Any,
    running_mean: Any,
    running_var: Any,
    momentum: Any,
    eps: Any,
    counts: Any,
) -> Any:
    shares = counts.double().unsqueeze(1) / counts.sum()
    variances = torch.where(shares > 0, inverse.double() ** -2 - eps, 0)
    mean = (shares * means).sum(0)
    variance = (shares * (variances + (means - mean) ** 2)).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean.to(running_mean.dtype), momentum)
    if running_var is not None:
        unbiased = variance * counts.sum() / (counts.sum() - 1)
        running_var.lerp_(unbiased.to(running_var.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def _normalized(images: Any, weight: Any, bias: Any, mean: Any, inverse: Any) -> Any:
    normal = (images - _spread(images, mean)) * _spread(images, inverse)
    return normal * _spread(images, weight, 1) + _spread(images, bias)


def _gradient_sums(gradient: Any, images: Any, mean: Any, inverse: Any) -> Any:
    total = gradient.double().sum(_others(images))
    weighted = (gradient * (images - _spread(images, mean))).double().sum(_others(images))
    return total, weighted, weighted * inverse, total


def _image_gradient(
    gradient: Any,
    images: Any,
    mean: Any,
    inverse: Any,
    weight: Any,
    total: Any,
    weighted: Any,
    counts: Any,
) -> Any:
    along = (images - _spread(images, mean)) * _spread(images, inverse**2 * weighted)
    centred = gradient - (_spread(images, total) + along) / counts.sum()
    return centred * _spread(images, inverse) * _spread(images, weight, 1)


def _launch(function: Any, arguments: Any, results: list[Any]) -> Any:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    written = tuple(name for name in names if name.startswith("running"))
    operator = Operator(name="batch_norm", function=function, written=written)
    named = dict(zip(names, arguments, strict=True))
    submit(common_session(operator, named), operator, named, results)
    return results[0] if len(results) == 1 else tuple(results)


def _for_each_channel(images: torch.Tensor) -> list[torch.Tensor]:
    dtype = torch.promote_types(images.dtype, torch.float32)
    return [images.new_empty(images.shape[1], dtype=dtype) for _ in range(2)]


def _backward_reduce(
    gradient: Any, images: Any, mean: Any, inverse: Any, weight: Any, *wanted: bool
) -> Any:
    sums: list[Any] = _for_each_channel(images) if wanted[0] else [None, None]
    own = [torch.empty_like(weight) if each else None for each in wanted[1:]]
    return _launch(_gradient_sums, (gradient, images, mean, inverse), [*sums, *own])


KERNELS: dict[str, Callable[..., Any]] = {
    "batch_norm_stats": lambda *args: _launch(_statistics, args, _for_each_channel(args[0])),
    "batch_norm_gather_stats_with_counts": lambda images, *args: _launch(
        _gathered, args, _for_each_channel(images)
    ),
    "batch_norm_elemt": lambda *args: _launch(_normalized, args[:5], [torch.empty_like(args[0])]),
    "batch_norm_backward_reduce": _backward_reduce,
    "batch_norm_backward_elemt": lambda *args: _launch(
        _image_gradient, args, [torch.empty_like(args[1])]
    ),
}
