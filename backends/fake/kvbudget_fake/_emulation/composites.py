"""Operators that take another route on a GPU than on the carrier device."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from kvbudget_fake._emulation import blas
from kvbudget_fake._emulation.launching import common_session, launch, submit
from kvbudget_fake._emulation.operators import Operator, describe
from kvbudget_fake._emulation.session import session_of
from kvbudget_fake._emulation.tensors import operand

aten = torch.ops.aten
_MASKS = (torch.bool, torch.uint8)


def _composite(overload: Any, *args: Any) -> Any:
    return overload._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args)


def _positions(tensor: torch.Tensor, indices: list[Any]) -> list[Any]:
    """A GPU turns masks into positions, and copies indices from the host."""
    positions: list[Any] = []
    for index in indices:
        if index is not None and index.dtype in _MASKS:
            covered = tensor.shape[len(positions) :][: index.dim()]
            if index.shape != covered:
                raise IndexError(
                    f"The shape of the mask {list(index.shape)} does not match the shape of the "
                    f"indexed tensor {list(tensor.shape)}"
                )
            positions += index.nonzero().to(tensor.device).unbind(1)
        else:
            positions.append(index if index is None else index.to(tensor.device))
    return positions


def _index(tensor: torch.Tensor, indices: list[Any]) -> Any:
    if any(
        each is not None and each.get_device() not in (-1, tensor.get_device()) for each in indices
    ):
        raise RuntimeError(
            "indices should be either on cpu or on the same device as the indexed tensor "
            f"({tensor.device})"
        )
    arguments = {"self": tensor, "indices": _positions(tensor, indices)}
    return launch(describe(aten.index.Tensor), arguments)


def _masked_select(tensor: torch.Tensor, mask: torch.Tensor) -> Any:
    tensor, mask = torch.broadcast_tensors(*torch.atleast_1d(tensor, mask))
    return _index(tensor, [mask])


def _one_hot(classes: torch.Tensor, count: int = -1) -> torch.Tensor:
    """Other devices read the values back to check their range."""
    if count == -1:
        count = int(classes.max()) + 1
    return classes.new_zeros(*classes.shape, count).scatter_(-1, classes.unsqueeze(-1), 1)


def _softmax(public: Any, fused: Any, tensor: torch.Tensor, dim: int, dtype: Any = None) -> Any:
    if tensor.dtype == torch.float16 and dtype == torch.float32:
        return fused(tensor, dim, True)
    return _composite(public, tensor, dim, dtype)


def _host_rms_norm(**arguments: Any) -> Any:
    tensor, shape, weight = arguments["input"].float(), arguments["shape"], arguments["weight"]
    mean_square = tensor.pow(2).mean(list(range(-len(shape), 0)), keepdim=True)
    scale = (mean_square + arguments["eps"]).rsqrt()
    return tensor * scale * (1 if weight is None else weight), scale


def _host_rms_norm_backward(**arguments: Any) -> Any:
    gradient, scale, weight = arguments["gradient"].float(), arguments["scale"], arguments["weight"]
    normal, shape = arguments["input"] * scale, arguments["shape"]
    weighted = gradient if weight is None else gradient * weight
    along = (weighted * normal).mean(list(range(-len(shape), 0)), keepdim=True)
    return (weighted - normal * along) * scale, (gradient * normal).sum_to_size(shape)


_RMS_NORM = Operator(name="rms_norm", function=_host_rms_norm)
_RMS_NORM_BACKWARD = Operator(name="rms_norm_backward", function=_host_rms_norm_backward)


def _rms_norm(tensor: torch.Tensor, shape: list[int], weight: Any, eps: float | None) -> Any:
    session = common_session(_RMS_NORM, {"input": tensor, "weight": weight})
    tensor, wide = tensor.contiguous(), torch.promote_types(tensor.dtype, torch.float32)
    rows = (*tensor.shape[: -len(shape)], *[1] * len(shape))
    results = torch.empty_like(tensor), tensor.new_empty(rows, dtype=wide)
    eps = torch.finfo(wide).eps if eps is None else eps
    submit(
        session,
        _RMS_NORM,
        {"input": tensor, "shape": shape, "weight": weight, "eps": eps},
        results,
    )
    return results


def _rms_norm_backward(
    gradient: torch.Tensor, tensor: torch.Tensor, shape: Any, scale: Any, weight: Any, wanted: Any
) -> Any:
    gradient, tensor = gradient.contiguous(), tensor.contiguous()
    results = tuple(
        torch.empty_like(like) if want and like is not None else None
        for like, want in zip((tensor, weight), wanted, strict=True)
    )
    arguments = {"input": tensor, "shape": shape, "weight": weight, "scale": scale}
    submit(session_of(tensor), _RMS_NORM_BACKWARD, {"gradient": gradient, **arguments}, results)
    return results


_GROUPED_MM = Operator(name="_grouped_mm", function=aten._grouped_mm.default)


def _grouped_mm(first: torch.Tensor, second: torch.Tensor, offs: Any = None, *_: Any) -> Any:
    """torch's meta kernel takes only bfloat16, although a GPU takes every floating type."""
    groups = [len(offs)] if first.dim() == second.dim() == 2 else []
    if first.dim() == second.dim() == 3:
        groups = [len(first)]
    columns, aligned = second.shape[-1], 16 // first.itemsize
    padded = first.new_empty(*groups, first.shape[-2], -(-columns // aligned) * aligned)
    result = padded[..., :columns]
    session = common_session(_GROUPED_MM, {"self": first, "mat2": second, "offs": offs})
    if first.dtype != torch.bfloat16 or session.card.major not in (9, 10):
        blas.take_workspace(session)  # Without a grouped kernel, torch loops over the groups.
    submit(session, _GROUPED_MM, {"self": first, "mat2": second, "offs": offs}, [result])
    return result


def _unscale(gradients: list[torch.Tensor], found_inf: torch.Tensor, scale: torch.Tensor) -> None:
    """Unknown gradients count as finite. Otherwise a scaler would never let an optimizer step."""
    known = [each for each in gradients if operand(each).known and operand(scale).known]
    if known:
        overload = aten._amp_foreach_non_finite_check_and_unscale_.default
        before = found_inf.cpu()
        launch(describe(overload), {"self": known, "found_inf": found_inf, "inv_scale": scale})
        if not operand(found_inf).known:
            found_inf.copy_(before)


def _check_solution(codes: torch.Tensor, caller: str, *, is_matrix: bool) -> None:
    """A matrix of unknown values counts as one that can be factorized."""
    if operand(codes).known:
        aten._linalg_check_errors(codes.cpu(), caller, is_matrix=is_matrix)


KERNELS: dict[str, Callable[..., Any]] = {
    "index.Tensor": _index,
    "masked_select": _masked_select,
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
    "_grouped_mm": _grouped_mm,
    "_linalg_check_errors": _check_solution,
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
}
ABOVE_AUTOGRAD: dict[str, Callable[..., Any]] = {
    "one_hot": _one_hot,
    "softmax.int": functools.partial(_softmax, aten.softmax.int, aten._softmax.default),
    "log_softmax.int": functools.partial(_softmax, aten.log_softmax.int, aten._log_softmax.default),
}
