"""Scaled dot-product attention: the kernel that a GPU would choose, and what that allocates."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from kvbudget_fake._driver.ledger import round_up
from kvbudget_fake._emulation.generators import drawing_from
from kvbudget_fake._emulation.launching import submit
from kvbudget_fake._emulation.operators import Operator
from kvbudget_fake._emulation.session import Session, session_of

aten = torch.ops.aten
FLASH, EFFICIENT = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION
CUDNN, MATH = SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH


def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    options |= {"dropout_p": dropout_p, "is_causal": is_causal}
    backend = _choose(session_of(query), query, key, value, attn_mask, options)
    if backend == MATH:
        return aten.scaled_dot_product_attention.default._op_dk(
            torch._C.DispatchKey.CompositeImplicitAutograd, query, key, value, attn_mask, **options
        )
    mask, width = attn_mask, value.shape[-1]
    if mask is not None:
        torch.broadcast_to(mask, (*query.shape[:-1], key.shape[-2]))
        if mask.dtype == torch.bool:
            mask = torch.where(mask, 0.0, query.new_full((), -torch.inf))
        if backend == EFFICIENT and mask.shape[-1] % 8:
            mask = _padded(mask)[..., : mask.shape[-1]]
    if backend == FLASH and width % 8:
        options["scale"] = options.get("scale") or width**-0.5
        query, key, value = _padded(query), _padded(key), _padded(value)
    output = _FusedAttention.apply(query, key, value, mask, backend, options)
    return output if output.shape[-1] == width else output[..., :width]


def _padded(tensor: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(tensor, (0, -tensor.shape[-1] % 8))


def _choose(
    session: Session, query: Any, key: Any, value: Any, mask: Any, options: dict[str, Any]
) -> SDPBackend:
    """Follow ATen's sdp_utils.cpp. Invalid calls go to the math kernel, which reports them."""
    tensors = query, key, value
    valid = (
        all(each.dim() == 4 and each.numel() and each.stride(-1) == 1 for each in tensors)
        and len({(each.dtype, each.device, len(each)) for each in tensors}) == 1
        and key.shape[1:3] == value.shape[1:3]
        and query.shape[-1] == key.shape[-1]
        and query.shape[1] % key.shape[1] == 0
        and (query.shape[1] == key.shape[1] or options.get("enable_gqa"))
        and (mask is None or (mask.device == query.device and not options["is_causal"]))
    )
    flags, major = torch.backends.cuda, session.card.major
    usable = {MATH: flags.math_sdp_enabled()}
    if valid and session.device_type == "npu":
        return CUDNN  # CANN's one fused kernel takes masks and shared heads, as cuDNN's does.
    if valid:
        half = query.itemsize == 2 and major >= 8
        widths = query.shape[-1], value.shape[-1]
        aligned = not any(width * query.itemsize % 16 for width in widths)
        usable[FLASH] = (
            flags.flash_sdp_enabled()
            and half
            and mask is None
            and widths[0] == widths[1] <= 256
            and (query.shape[2] == key.shape[2] or not options["is_causal"])
        )
        usable[EFFICIENT] = (
            flags.mem_efficient_sdp_enabled()
            and query.itemsize <= 4
            and aligned
            and query.shape[1] == key.shape[1]
        )
        usable[CUDNN] = (
            flags.cudnn_sdp_enabled()
            and half
            and aligned
            and max(widths) <= (256 if major == 9 else 128)
            and key.shape[2] > 1
            and (mask is None or not mask.requires_grad)
        )
    order = [CUDNN, FLASH, EFFICIENT, MATH] if major in (9, 10) else [FLASH, EFFICIENT, MATH, CUDNN]
    for backend in order:
        if usable.get(backend):
            return backend
    raise RuntimeError("No available kernel. Aborting execution.")


def _host_attention(*, seed: int | None, **arguments: Any) -> Any:
    tensors = {name: _single(value) for name, value in arguments.items()}
    with nullcontext() if seed is None else drawing_from(seed):
        return torch.nn.functional.scaled_dot_product_attention(**tensors)


def _host_gradients(*, gradient: torch.Tensor, **arguments: Any) -> Any:
    names = [name for name in ("query", "key", "value", "attn_mask") if arguments[name] is not None]
    with torch.enable_grad():
        leaves = {name: _single(arguments[name]).detach().requires_grad_() for name in names}
        output = _host_attention(**arguments | leaves)
        return torch.autograd.grad(output, list(leaves.values()), gradient.float())


def _single(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) else value


_FORWARD = Operator(name="attention", function=_host_attention)
_BACKWARD = Operator(name="attention_backward", function=_host_gradients)


def _heads_inside_tokens(like: torch.Tensor, width: int) -> torch.Tensor:
    batch, heads, tokens, _ = like.shape
    return like.new_empty(batch, tokens, heads, width).transpose(1, 2)


def _result_like(backend: SDPBackend, like: torch.Tensor, width: int) -> torch.Tensor:
    if backend == EFFICIENT or (width != like.shape[-1] and not like.is_contiguous()):
        return _heads_inside_tokens(like, width)
    return (
        torch.empty_like(like)
        if width == like.shape[-1]
        else like.new_empty(*like.shape[:3], width)
    )


class _FusedAttention(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, query: Any, key: Any, value: Any, mask: Any, backend: SDPBackend, options: Any
    ) -> Any:
        session, (batch, heads, tokens, _) = session_of(query), query.shape
        output = _result_like(backend, query, value.shape[-1])
        kept = []
        if backend == FLASH or any(ctx.needs_input_grad):
            rows = round_up(tokens, 32) if backend == EFFICIENT else tokens
            kept.append(query.new_empty(batch, heads, rows, dtype=torch.float32))  # Log-sum-exp.
        if backend != EFFICIENT:
            kept += [query.new_empty(2, dtype=torch.int64) for _ in ("seed", "offset")]
        if backend == EFFICIENT and query.itemsize == 2 and value.shape[-1] > 128:
            session.hold([output.numel() * 4])  # Too wide to add up in registers.
        seed = None
        if options["dropout_p"]:
            seed = session.generator.take_seed()
        ctx.backend, ctx.options = backend, options | {"seed": seed}
        ctx.save_for_backward(query, key, value, mask, output, *kept)
        tensors = {"query": query, "key": key, "value": value, "attn_mask": mask}
        submit(session, _FORWARD, tensors | ctx.options, [output])
        return output

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        query, key, value, mask, output, *_ = ctx.saved_tensors
        backend, (batch, heads, tokens, width) = ctx.backend, query.shape
        with torch._C.DisableTorchFunction():
            if backend != CUDNN:
                gradient = gradient.transpose(1, 2).contiguous().transpose(1, 2)
            if backend == FLASH:
                output = output.transpose(1, 2).contiguous()
            results = [_result_like(backend, each, each.shape[-1]) for each in (query, key, value)]
            results.append(torch.empty_like(mask) if ctx.needs_input_grad[3] else None)
            # Each kernel adds up the query's gradient in single precision, beside a sum for each
            # row, and works out shared keys' and values' gradients once for each query head.
            rows = batch * heads * round_up(tokens, 128)
            sizes = [rows * 4, rows * round_up(width, 32) * 4]
            if backend == EFFICIENT and query.itemsize == 2 and width > 128:
                sizes += [key.numel() * 4, value.numel() * 4]  # Too wide for registers.
            if heads != key.shape[1]:
                sizes += [each.nbytes * heads // key.shape[1] for each in (key, value)]
            session_of(query).hold(sizes)
            tensors = {"query": query, "key": key, "value": value, "attn_mask": mask}
            submit(
                session_of(query),
                _BACKWARD,
                {"gradient": gradient, **tensors, **ctx.options},
                results,
            )
        return *results, None, None


ABOVE_AUTOGRAD: dict[str, Callable[..., Any]] = {"scaled_dot_product_attention": _attend}
