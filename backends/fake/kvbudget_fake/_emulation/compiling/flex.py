"""Compiled ``flex_attention``, which is one kernel and never holds the matrix of scores."""

import functools
import math
from typing import Any

import attrs
import torch
from torch.overrides import TorchFunctionMode

from kvbudget import MiB
from kvbudget_fake._emulation.evaluation import with_autograd
from kvbudget_fake._emulation.launching import submit
from kvbudget_fake._emulation.operators import Operator
from kvbudget_fake._emulation.session import current_emulation, session_of

_MOST_SCORE_BYTES = 64 * MiB  # The host does hold it, where it works out the values.


class _OnTheHost(TorchFunctionMode):  # type: ignore[misc]
    """The functions for scores and masks were traced for the card."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs and current_emulation().session_for(kwargs.get("device")):
            kwargs = kwargs | {"device": "cpu"}
        return function(*args, **kwargs or {})


@attrs.frozen
class _Attention:
    """``score_count`` of the tensors after the query, key and value are the score function's."""

    score_function: Any
    mask_function: Any
    scale: float
    score_count: int

    def outputs(self, tensors: list[Any]) -> Any:
        from torch._higher_order_ops.flex_attention import math_attention

        inputs, captured = [each.float() for each in tensors[:3]], tensors[3:]
        buffers = tuple(captured[: self.score_count]), tuple(captured[self.score_count :])
        functions = self.score_function, (self.mask_function,)
        with torch._C._EnableTorchFunction(), _OnTheHost():
            return math_attention(*inputs, *functions, self.scale, {}, *buffers)

    def gradients(self, tensors: list[Any], gradients: list[Any], wanted: list[bool]) -> Any:
        with with_autograd():
            pairs = zip(tensors, wanted, strict=True)
            leaves = [each.clone().requires_grad_() if want else each for each, want in pairs]
            output, sums, *_ = self.outputs(leaves)
            chosen = [leaf for leaf, want in zip(leaves, wanted, strict=True) if want]
            seeds = [each.float() for each in gradients]
            found = iter(torch.autograd.grad([output, sums], chosen, seeds, materialize_grads=True))
        return [next(found) if want else None for want in wanted]


def _operator(function: Any, query: torch.Tensor, key: torch.Tensor) -> Operator:
    is_small = 4 * math.prod(query.shape[:3]) * key.shape[2] <= _MOST_SCORE_BYTES
    return Operator(name="flex_attention", function=function, computable=is_small)


class _Fused(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, attention: _Attention, *tensors: Any) -> Any:
        query, key, value = tensors[:3]
        with torch._C.DisableTorchFunction():
            is_alike = value.shape[-1] == query.shape[-1]
            shape = *query.shape[:3], value.shape[-1]
            output = torch.empty_like(query) if is_alike else query.new_empty(shape)
            rows = [query.new_empty(shape[:3], dtype=torch.float32) for _ in ("sums", "greatest")]
            operator = _operator(attention.outputs, query, key)
            submit(session_of(query), operator, {"tensors": list(tensors)}, [output, *rows])
        ctx.attention = attention
        ctx.others = [None if isinstance(each, torch.Tensor) else each for each in tensors]
        ctx.save_for_backward(output, rows[0], *filter(torch.is_tensor, tensors))
        ctx.mark_non_differentiable(rows[1])
        return output, *rows

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        _, sums, *saved = ctx.saved_tensors
        tensors = [saved.pop(0) if each is None else each for each in ctx.others]
        wanted, session = list(ctx.needs_input_grad[1:]), session_of(sums)
        with torch._C.DisableTorchFunction():
            pairs = zip(tensors, wanted, strict=True)
            results = [torch.empty_like(each) if want else None for each, want in pairs]
            session.hold([sums.nbytes])  # A sum for each row.
            function = functools.partial(ctx.attention.gradients, wanted=wanted)
            arguments = {"tensors": tensors, "gradients": list(gradients[:2])}
            submit(session, _operator(function, *tensors[:2]), arguments, results)
        return None, *results


def fused_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    score_function: Any,
    block_mask: tuple[Any, ...],
    scale: float,
    _options: Any,
    score_buffers: tuple[Any, ...] = (),
    mask_buffers: tuple[Any, ...] = (),
) -> Any:
    attention = _Attention(score_function, block_mask[-1], scale, len(score_buffers))
    return _Fused.apply(attention, query, key, value, *score_buffers, *mask_buffers)
