"""Scaled dot-product attention: the kernel that a GPU would choose, and what that allocates."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from kvbudget_fake._driver.ledger import round_up
from kvbudget_fake._emulation.contents import LARGEST_BYTES
from kvbudget_fake._emulation.evaluation import with_autograd
from kvbudget_fake._emulation.generators import drawing_from
from kvbudget_fake._emulation.launching import common_session, submit
from kvbudget_fake._emulation.layouts import tensors_in
from kvbudget_fake._emulation.operators import Operator, describe
from kvbudget_fake._emulation.session import Session, current_emulation, session_of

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
    backend = _choose(
        current_emulation().session(query.device.index), query, key, value, attn_mask, options
    )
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
    output = _fused(backend, query, key, value, mask, options)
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


def _fused(
    backend: SDPBackend, query: Any, key: Any, value: Any, mask: Any, options: dict[str, Any]
) -> Any:
    """Call the operator that a GPU would, so that tensor subclasses and tracers see the same."""
    tensors, scale = (query, key, value), options.get("scale")
    rest = options["dropout_p"], options["is_causal"]
    if backend == FLASH:
        return aten._scaled_dot_product_flash_attention(*tensors, *rest, scale=scale)[0]
    trains = torch.is_grad_enabled() and any(
        each.requires_grad for each in tensors_in([*tensors, mask])
    )
    if backend == CUDNN:
        return aten._scaled_dot_product_cudnn_attention(*tensors, mask, trains, *rest, scale=scale)[
            0
        ]
    if mask is not None:
        mask = mask.expand(*query.shape[:-1], key.shape[-2])
    return aten._scaled_dot_product_efficient_attention(*tensors, mask, trains, *rest, scale=scale)[
        0
    ]


def _scores(query: Any, key: Any, mask: Any, is_causal: bool, scale: float | None) -> torch.Tensor:
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return scores if mask is None else scores + mask


def _host_attention(*, seed: Any, summed: int = 0, **arguments: Any) -> Any:
    """Return the output, and if rows are to be ``summed``, that many logarithms of their sums."""
    named = {name: _single(value) for name, value in arguments.items()}
    with drawing_from(int(seed.flatten()[0])) if named["dropout_p"] else nullcontext():
        output = torch.nn.functional.scaled_dot_product_attention(**named, enable_gqa=True)
    if not summed:
        return output, None
    wanted = "query", "key", "attn_mask", "is_causal", "scale"
    sums = _scores(*(named[name] for name in wanted)).logsumexp(-1)
    return output, torch.nn.functional.pad(sums, (0, summed - sums.shape[-1]))


def _host_gradients(*, gradient: torch.Tensor, **arguments: Any) -> Any:
    names = [name for name in ("query", "key", "value", "attn_mask") if arguments[name] is not None]
    with with_autograd():
        leaves = {name: _single(arguments[name]).clone().requires_grad_() for name in names}
        output, _ = _host_attention(**arguments | leaves)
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


def _forward(
    backend: SDPBackend, tensors: Any, mask: Any, summing: bool, options: dict[str, Any]
) -> tuple[Any, ...]:
    """Return the output, the logarithms of the rows' sums, and a seed and offset for dropout."""
    query, key, value = tensors
    named = {"query": query, "key": key, "value": value, "attn_mask": mask}
    session, (batch, heads, tokens, _) = common_session(_FORWARD, named), query.shape
    output = _result_like(backend, query, value.shape[-1])
    rows = summing * (round_up(tokens, 32) if backend == EFFICIENT else tokens)
    sums = query.new_empty(batch, heads, rows, dtype=torch.float32)
    place = "cpu" if backend == EFFICIENT else query.device
    shapes = (2,) if backend == FLASH else (), ()
    seed, offset = (torch.zeros(shape, dtype=torch.int64, device=place) for shape in shapes)
    if backend == EFFICIENT and query.itemsize == 2 and value.shape[-1] > 128:
        session.hold([output.numel() * 4])  # Too wide to add up in registers.
    if options["dropout_p"]:
        seed.fill_(session.generator.take_seed())
    # The host would need the whole matrix of scores for the sums.
    summed = rows if batch * heads * tokens * key.shape[2] * 4 <= LARGEST_BYTES else 0
    arguments = {**named, **options, "seed": seed if options["dropout_p"] else None}
    submit(session, _FORWARD, arguments | {"summed": summed}, [output, sums if rows else None])
    return output, sums, seed, offset


def _backward(
    backend: SDPBackend, gradient: Any, tensors: Any, mask: Any, options: dict[str, Any]
) -> list[Any]:
    """``tensors`` are the query, key, value and output. ``options`` hold the seed as well."""
    query, key, value, output = tensors
    session, (batch, heads, tokens, width) = session_of(query), query.shape
    if backend != CUDNN:
        gradient = gradient.transpose(1, 2).contiguous().transpose(1, 2)
    if backend == FLASH:
        output = output.transpose(1, 2).contiguous()
    results = [_result_like(backend, each, each.shape[-1]) for each in (query, key, value)]
    results.append(mask.new_empty(mask.shape) if options.pop("mask_gradient", False) else None)
    # Each kernel adds up the query's gradient in single precision, beside a sum for each
    # row, and works out shared keys' and values' gradients once for each query head.
    rows = batch * heads * round_up(tokens, 128)
    sizes = [rows * 4, rows * round_up(width, 32) * 4]
    if backend == EFFICIENT and query.itemsize == 2 and width > 128:
        sizes += [key.numel() * 4, value.numel() * 4]  # Too wide for registers.
    if heads != key.shape[1]:
        sizes += [each.nbytes * heads // key.shape[1] for each in (key, value)]
    session.hold(sizes)
    named = {"gradient": gradient, "query": query, "key": key, "value": value, "attn_mask": mask}
    submit(session, _BACKWARD, named | options, results)
    return results


def _forward_kernel(backend: SDPBackend, call: dict[str, Any]) -> tuple[Any, ...]:
    query, key, _ = tensors = call["query"], call["key"], call["value"]
    summing = call.get("compute_log_sumexp", True)
    options = {name: call[name] for name in _OPTIONS}
    output, sums, *state = _forward(backend, tensors, call.get("attn_bias"), summing, options)
    if backend == EFFICIENT:
        return output, sums, *state
    debug = query.new_empty(0) if backend == FLASH else None
    return output, sums, None, None, query.shape[2], key.shape[2], *state, debug


def _backward_kernel(backend: SDPBackend, call: dict[str, Any]) -> tuple[Any, ...]:
    options = {name: call[name] for name in _OPTIONS}
    options["seed"] = call["philox_seed"] if call["dropout_p"] else None
    options["mask_gradient"] = backend == EFFICIENT and call["grad_input_mask"][3]
    tensors = call["query"], call["key"], call["value"], call["out"]
    gradient = call["grad_out_" if backend == EFFICIENT else "grad_out"]
    results = _backward(backend, gradient, tensors, call.get("attn_bias"), options)
    return tuple(results[: 4 if backend == EFFICIENT else 3])


def _by_name(overload: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    operator = describe(overload)
    return kernel(
        {**operator.defaults, **dict(zip(operator.parameters, args, strict=False)), **kwargs}
    )


_OPTIONS = "dropout_p", "is_causal", "scale"
_NAMES = {
    f"_scaled_dot_product_{kind}_attention{direction}": partial(kernel, backend)
    for kind, backend in {"flash": FLASH, "efficient": EFFICIENT, "cudnn": CUDNN}.items()
    for direction, kernel in {"": _forward_kernel, "_backward": _backward_kernel}.items()
}
KERNELS = {
    name: partial(_by_name, getattr(aten, name).default, each) for name, each in _NAMES.items()
}
ABOVE_AUTOGRAD: dict[str, Callable[..., Any]] = {"scaled_dot_product_attention": _attend}
