"""The torch function mode that translates between the device's two names.

torch switches a mode off while it handles a call, so its own Python sees only the carrier.
"""

import copy
import functools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.overrides import (
    TorchFunctionMode,
    _get_current_function_mode_stack,
    _pop_mode,
    _push_mode,
)

from kvbudget import UnsupportedError
from kvbudget_fake._emulation import foreign
from kvbudget_fake._emulation.generators import DeviceGenerator
from kvbudget_fake._emulation.naming import CARRIER_TYPE, device_named, names_npu
from kvbudget_fake._emulation.session import (
    carrier_for,
    current_emulation,
    open_emulations,
    shown_for,
)
from kvbudget_fake._emulation.tensors import is_emulated, is_plain, operand

Handler = Callable[..., Any]
_OPERATORS = torch._ops.OpOverload, torch._ops.OpOverloadPacket

operator_hooks: list[Callable[[Any, Any, Any], Handler]] = []
"""Given an operator of ``torch.ops`` and its arguments, the one entry says what to call."""


def _shown_device(function: Handler, tensor: Tensor) -> Any:
    """A tracer's likenesses all keep to the carrier, as its fake tensors must."""
    is_likeness = type(tensor) is FunctionalTensor or torch._is_functional_tensor(tensor)
    return function(tensor) if is_likeness else shown_for(function(tensor))


def _is_cuda(function: Handler, tensor: Tensor) -> Any:
    return function(tensor) or (is_emulated(tensor) and current_emulation().device_type == "cuda")


def _device(function: Handler, *args: Any, **kwargs: Any) -> Any:
    name: Any = args[0] if args else kwargs.get("type", kwargs.get("device"))
    if type(name) is int:
        return device_named(current_emulation().device_type, name)
    if names_npu(name) and current_emulation().device_type == "npu":
        return device_named(name, args[1] if len(args) > 1 else kwargs.get("index"))
    return function(*args, **kwargs)


def _parse_to(function: Handler, *args: Any, **kwargs: Any) -> Any:
    device, *rest = _to(lambda _, *a, **k: function(*a, **k), None, *args, **kwargs)
    return shown_for(device), *rest


def _to(function: Handler, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
    if "device" in kwargs:
        kwargs["device"] = carrier_for(kwargs["device"])
    return function(tensor, *map(carrier_for, args[:1]), *args[1:], **kwargs)


def move(
    kind: str, tensor: Tensor, device: Any = None, non_blocking: bool = False, **options: Any
) -> Any:
    """``Tensor.cuda`` and ``Tensor.npu``."""
    carrier_for(kind)
    target = carrier_for(kind if device is None else device)
    if getattr(target, "type", None) != CARRIER_TYPE:
        raise RuntimeError(f"Invalid device, must be {kind} device")
    return tensor.to(target, non_blocking=non_blocking, **options)


def _type(function: Handler, tensor: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    prefix = f"torch.{current_emulation().device_type}."
    if dtype is None:
        return function(tensor).replace("torch.lazy.", prefix)
    name = f"{dtype.__module__}.{dtype.__name__}" if isinstance(dtype, type) else str(dtype)
    if name.startswith(prefix):
        target = tensor.device if is_emulated(tensor) else carrier_for(CARRIER_TYPE)
        return tensor.to(target, getattr(torch, name.removeprefix(prefix)).dtype)
    return function(tensor, dtype, *args, **kwargs)


def _with_same_keys(value: Any, like: Tensor) -> Any:
    """Only on torch's listed devices may one tensor be from inference mode and the other not."""
    if not (isinstance(value, Tensor) and is_plain(value) and is_plain(like)):
        return value
    with torch._C.DisableTorchFunction(), torch.inference_mode(like.is_inference()):
        same = value.is_inference() == like.is_inference()
        return value if same else value.new_empty(0).set_(value)


def _set_data(function: Handler, tensor: Tensor, value: Tensor) -> None:
    """torch moves a parameter in place only between devices on its list, so swap its insides."""
    if not isinstance(value, Tensor) or is_emulated(tensor) == is_emulated(value):
        function(tensor, _with_same_keys(value, tensor))
        return
    with torch._C.DisableTorchFunctionSubclass():  # A lazy module's parameters refuse all this.
        gradient = tensor.grad if tensor.is_leaf else None
        torch._C._swap_tensor_impl(tensor, value.detach().requires_grad_(tensor.requires_grad))
        for hooks in "_backward_hooks", "_post_accumulate_grad_hooks":
            if getattr(tensor, hooks) is not None:
                setattr(tensor, hooks, getattr(tensor, hooks))
    if gradient is not None:
        _set_data(function, gradient, gradient.to(value.device, value.dtype))
        tensor.grad = gradient


def _can_set_data(function: Handler, tensor: Tensor, value: Tensor) -> bool:
    return {tensor.device.type, value.device.type} == {"cpu", CARRIER_TYPE} or function(
        tensor, value
    )


def _set_item(function: Handler, tensor: Tensor, index: Any, value: Any) -> None:
    if isinstance(value, (int, float)) and is_emulated(tensor):
        value = torch.scalar_tensor(value, dtype=tensor.dtype, device="cpu")  # As it is for CUDA.
    function(tensor, index, value)


def _repr(function: Handler, tensor: Tensor, *, tensor_contents: str | None = None) -> Any:
    if not is_plain(tensor):
        return function(tensor, tensor_contents=tensor_contents)
    if tensor_contents is None:
        with torch._C.DisableTorchFunction():
            values = operand(tensor) if tensor.untyped_storage().nbytes() else None
            shown = values and values.known and not values.contents.assumed
            host = values.read() if values and shown else None
            tensor_contents = "..." if host is None else torch._tensor_str._tensor_str(host, 7)
        if host is None:
            tensor_contents += f", size={tuple(tensor.shape)}"
    with DeviceNames():
        return torch._tensor_str._str(tensor, tensor_contents=tensor_contents)


def _format(function: Handler, tensor: Tensor, spec: str) -> Any:
    if is_plain(tensor) and tensor.dim() and not spec:
        return _repr(function, tensor)
    return function(tensor, spec)


def _deep_copy(function: Handler, tensor: Tensor, memo: dict[Any, Any]) -> Any:
    """A GPU copies the whole storage, once for all its views. The carrier would clone the view."""
    if type(tensor) is not Tensor or not tensor.is_leaf or not is_plain(tensor):
        return function(tensor, memo)
    storage = copy.deepcopy(tensor.untyped_storage(), memo)
    twin = tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    twin = twin.conj_physical() if tensor.is_conj() else twin.neg() if tensor.is_neg() else twin
    twin.requires_grad_(tensor.requires_grad)
    if tensor.grad is not None:
        twin.grad = _deep_copy(function, tensor.grad, memo)
    vars(twin).update(copy.deepcopy(vars(tensor), memo))
    return twin


def _pinned(tensor: Tensor) -> Tensor:
    tensor.untyped_storage().emulated_as_pinned = True
    return tensor


def _is_pinned(tensor: Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), "emulated_as_pinned")


def _pin(tensor: Tensor) -> Tensor:
    if not tensor.is_cpu:
        raise RuntimeError("only dense CPU tensors can be pinned")
    return tensor if _is_pinned(tensor) else _pinned(tensor.clone())


def _drawn_on_the_device(result: Any) -> Any:
    if isinstance(result, Tensor) and result.is_cpu:
        kind = current_emulation().device_type
        raise RuntimeError(f"Expected a 'cpu' device type for generator but found '{kind}'")
    return result


_HANDLERS: dict[Any, Handler] = {
    torch.device: _device,
    torch._C._nn._parse_to: _parse_to,
    torch._has_compatible_shallow_copy_type: _can_set_data,
    Tensor.device.__get__: _shown_device,
    Tensor.is_cuda.__get__: _is_cuda,
    Tensor.data.__set__: _set_data,
    Tensor.to: _to,
    Tensor.__dlpack_device__: foreign.dlpack_device,
    Tensor.cuda: lambda _, *args, **kwargs: move("cuda", *args, **kwargs),
    Tensor.type: _type,
    Tensor.pin_memory: lambda _, tensor, *args, **kwargs: _pin(tensor),
    Tensor.is_pinned: lambda _, tensor, *args, **kwargs: _is_pinned(tensor),
    Tensor.__setitem__: _set_item,
    Tensor.__deepcopy__: _deep_copy,
    Tensor.__repr__: _repr,
    Tensor.__format__: _format,
}


class DeviceNames(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(
        self, function: Handler, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not open_emulations:  # A thread may outlive the block that it started in.
            return function(*args, **kwargs)
        try:
            if handler := _HANDLERS.get(function):
                return handler(function, *args, **kwargs)
            if isinstance(function, _OPERATORS):
                function = operator_hooks[0](function, args, kwargs)
            if not kwargs:
                return function(*args)
            if "device" in kwargs:
                kwargs = {**kwargs, "device": carrier_for(kwargs["device"])}
            if isinstance(kwargs.get("generator"), DeviceGenerator):
                return _drawn_on_the_device(function(*args, **kwargs))
            if kwargs.get("pin_memory"):
                return _pinned(function(*args, **{**kwargs, "pin_memory": False}))
            return function(*args, **kwargs)
        except (RuntimeError, TypeError) as error:
            if error.args and isinstance(message := error.args[0], str):
                if re.search("'(Quantized|NestedTensor).*Lazy' backend", message):
                    raise UnsupportedError(
                        "quantized and nested tensors are not emulated"
                    ) from None
                shown = re.sub(
                    rf"\b{CARRIER_TYPE}(?=:\d)", current_emulation().device_type, message
                )
                error.args = shown, *error.args[1:]
            raise


def _is_on() -> bool:
    stack = range(torch._C._len_torch_function_stack())
    return any(type(torch._C._get_function_stack_at(at)) is DeviceNames for at in stack)


def _set_stack(modes: list[Any]) -> None:
    while torch._C._len_torch_function_stack():
        _pop_mode()
    for each in modes:
        _push_mode(each)


@contextmanager
def translated() -> Iterator[None]:
    """Switch the mode on in this thread, unless it is on. Others may outlast the block."""
    entered = None if _is_on() else DeviceNames()
    if entered:
        _push_mode(entered)
    try:
        yield
    finally:
        if entered:
            _set_stack([each for each in _get_current_function_mode_stack() if each is not entered])


@contextmanager
def untranslated() -> Iterator[None]:
    modes = _get_current_function_mode_stack()
    _set_stack([each for each in modes if type(each) is not DeviceNames])
    try:
        yield
    finally:
        _set_stack(modes)


def with_translation(function: Handler) -> Handler:
    @functools.wraps(function)
    def translating(*args: Any, **kwargs: Any) -> Any:
        with torch._C._EnableTorchFunction(), translated():
            return function(*args, **kwargs)

    return translating
