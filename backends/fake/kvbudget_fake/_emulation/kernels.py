"""The carrier device's kernels: a general one, and those that handle storage or reach the host."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from kvbudget_fake._emulation import (
    attention,
    autocast,
    batch_norm,
    composites,
    custom,
    scratch,
    sparse,
)
from kvbudget_fake._emulation.contents import Operand
from kvbudget_fake._emulation.distributed import collectives
from kvbudget_fake._emulation.launching import check_no_overlap, launch, submit
from kvbudget_fake._emulation.layouts import META, Layout, infer
from kvbudget_fake._emulation.operators import describe
from kvbudget_fake._emulation.reading import host_values, require_values
from kvbudget_fake._emulation.session import current_emulation, session_of
from kvbudget_fake._emulation.tensors import is_plain, new_tensor, operand, place

aten = torch.ops.aten
Kernel = Callable[..., Any]

# A GPU has one kernel for each of these, where other devices get a composite of smaller ones.
_FUSED_ON_A_GPU = (
    *("native_layer_norm", "native_group_norm", "convolution", "convolution_backward"),
    *("silu_backward", "mish_backward", "all.dims", "any.dims", "addr"),
)


def _general(overload: Any, /, *args: Any, **kwargs: Any) -> Any:
    if overload.namespace != "aten":
        other = collectives.launch if overload.namespace == "c10d" else custom.launch
        return other(overload, *args, **kwargs)
    operator = describe(overload)
    if operator.neutral_kernel is not None:
        return overload._op_dk(operator.neutral_kernel, *args, **kwargs)
    return launch(operator, dict(zip(operator.parameters, args, strict=False)) | kwargs)


def _empty(overload: Any, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    arguments = dict(zip(describe(overload).parameters, args, strict=False)) | kwargs
    session = current_emulation().session(arguments["device"].index)
    return new_tensor(session, infer(overload, arguments, ())[0])


def _resize(tensor: torch.Tensor, size: list[int], *, memory_format: Any = None) -> torch.Tensor:
    if list(tensor.shape) == size and memory_format is None:
        return tensor
    model = torch.empty(size, dtype=tensor.dtype, device=META, memory_format=memory_format)
    return place(tensor, tensor.untyped_storage(), tensor.storage_offset(), Layout.of(model))


def _set_window(
    tensor: torch.Tensor, storage: Any, offset: int, size: list[int], stride: Any = ()
) -> torch.Tensor:
    layout = Layout.contiguous(tuple(size), tensor.dtype)
    return place(tensor, storage, offset, layout._replace(stride=tuple(stride) or layout.stride))


def _set_storage(tensor: torch.Tensor, storage: Any) -> torch.Tensor:
    return _set_window(tensor, storage, 0, [storage.nbytes() // tensor.itemsize])


def _set_tensor(tensor: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    return place(tensor, source.untyped_storage(), source.storage_offset(), Layout.of(source))


def _copy(target: torch.Tensor, source: Any, non_blocking: bool = False) -> torch.Tensor:
    if not isinstance(source, torch.Tensor):
        source = torch.tensor(source, dtype=target.dtype)
    source = source.detach()  # A subclass may guard its shape.
    source.expand(target.shape)  # Raises torch's own error if the shapes do not fit.
    check_no_overlap(target)
    scratch.stage_copy(target, source)
    if target.is_cpu:
        download = functools.partial(_download, target, operand(source))
        if non_blocking and (capture := current_emulation().thread.capture):
            capture.steps.append(download)
        else:
            download()
        return target
    session = session_of(target)
    if (
        source.is_cpu
        and source.numel()
        and not session.emulation.policy.is_small(source.nbytes, source.dtype)
    ):
        source = _single_value(source)
    submit(session, describe(aten.copy_.default), {"self": target, "src": source}, ())
    return target


def _download(target: torch.Tensor, source: Operand) -> None:
    if not (target.is_floating_point() or target.is_complex()):  # It could not hold a NaN.
        require_values([source], "a copy to the host")
    target.detach().copy_(host_values(source, "a copy to the host"))


def _single_value(source: torch.Tensor) -> torch.Tensor:
    """Shrink a large host tensor to its one value, if it has only one."""
    if not any(source.stride()):
        return source[(0,) * source.dim()]
    first, last = (source[(position,) * source.dim()] for position in (0, -1))
    uniform = torch.equal(first, last) and torch.equal(source, first.expand(source.shape))
    return first if uniform else source


def _item(tensor: torch.Tensor) -> Any:
    return host_values(operand(tensor), "reading a value").item()


def _is_nonzero(tensor: torch.Tensor) -> bool:
    if tensor.numel() != 1:
        return bool(torch.empty(tensor.shape, device=META))  # Raises torch's own error.
    if not is_plain(tensor):  # A GPU has no kernel for this, so subclasses expect to see ``item``.
        return bool(tensor.item())
    require_values([operand(tensor)], "a branch on a tensor")
    return bool(_item(tensor))


def _equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.shape == second.shape and bool(first.eq(second).all())


_SPECIAL: dict[str, Kernel] = {
    "empty.memory_format": functools.partial(_empty, aten.empty.memory_format),
    "empty_strided": functools.partial(_empty, aten.empty_strided.default),
    "resize_": _resize,
    "set_": lambda tensor: _set_tensor(tensor, tensor.new_empty(0)),
    "set_.source_Storage": _set_storage,
    "set_.source_Storage_storage_offset": _set_window,
    "set_.source_Tensor": _set_tensor,
    "is_set_to": functools.partial(aten.is_set_to.default._op_dk, torch._C.DispatchKey.CPU),
    "copy_": _copy,
    "_local_scalar_dense": _item,
    "equal": _equal,
    "record_stream": lambda tensor, stream: None,
}


def as_kernel(function: Kernel) -> Kernel:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        try:
            with torch._C.DisableTorchFunction():
                return function(*args, **kwargs)
        except torch.OutOfMemoryError as error:
            # On a GPU these frames are C++, so the error keeps no temporary tensor alive.
            del args, kwargs
            error.__context__ = None
            raise error.with_traceback(None) from None

    return kernel


@functools.cache
def register() -> list[Any]:
    """Register the kernels, once. They stay, so that tensors may outlive their block."""
    everything, named = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(as_kernel(_general), "Lazy")
    for name in _FUSED_ON_A_GPU:
        packet, _, overload = name.partition(".")
        kernel = functools.partial(_general, getattr(getattr(aten, packet), overload or "default"))
        named.impl(name, as_kernel(kernel), "Lazy")
    for name, function in (
        _SPECIAL | composites.KERNELS | attention.KERNELS | batch_norm.KERNELS
    ).items():
        named.impl(name, as_kernel(function), "Lazy")
    early = composites.ABOVE_AUTOGRAD | attention.ABOVE_AUTOGRAD | {"is_nonzero": _is_nonzero}
    for name, function in early.items():
        for key in "Lazy", "AutogradLazy":
            named.impl(name, as_kernel(function), key)
    for key in sparse.KEYS:
        everything.m.fallback(key, as_kernel(sparse.launch))  # torch cannot parse its name.
    for name, function in sparse.kernels().items():
        named.m.impl(name, sparse.KEYS[0], as_kernel(function))
    for name, function in sparse.DENSE_KERNELS.items():
        named.impl(name, as_kernel(function), "Lazy")
    everything.fallback(torch.library.fallthrough_kernel, autocast.KEY.name)
    for name, function in autocast.kernels().items():
        named.impl(name, as_kernel(function), autocast.KEY.name)
    return [everything, named]
