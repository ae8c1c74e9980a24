"""Operators that are not ATen's. A Python body runs, and compiled code never does.

In order, an operator is emulated by its rule, its Python body, its fake, or its CPU kernel.
"""

import dis
import functools
import traceback
from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch.overrides import TorchFunctionMode

from kvbudget_fake._device.notices import warn
from kvbudget_fake._emulation import launching
from kvbudget_fake._emulation.layouts import META, tensors_in
from kvbudget_fake._emulation.mode import with_translation
from kvbudget_fake._emulation.operators import Operator, describe
from kvbudget_fake._emulation.rules import replaces_cpu_kernel, rule_for
from kvbudget_fake._emulation.session import current_emulation
from kvbudget_fake._emulation.tensors import forget, is_emulated, is_plain

_EXPLICIT = "CompositeExplicitAutogradNonFunctional", "CompositeExplicitAutograd"
_IMPLICIT = "CompositeImplicitAutograd"
# The compiled composites of torch's own libraries only call other operators.
_TORCHS_OWN = {
    *("aten", "c10d", "prims", "prim", "profiler", "inductor", "quantized", "sparse", "_dtensor"),
    *("_c10d_functional", "_c10d_functional_autograd", "c10d_functional", "quantization"),
}

_libraries: dict[str, Any] = {}


def _has(overload: Any, key: str) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), key))


def _is_python(overload: Any, key: str) -> bool:
    return f"{overload.name().replace('::', '/')}/{key}" in torch.library._impls


def _device_key() -> str:
    return "PrivateUse1" if current_emulation().device_type == "npu" else "CUDA"


def _body_key(overload: Any) -> str | None:
    """Name the kernel that a card would run."""
    keys = _device_key(), *_EXPLICIT, _IMPLICIT
    return next((key for key in keys if _has(overload, key)), None)


def _run_body(overload: Any, key: str, /, *args: Any, **kwargs: Any) -> Any:
    """A call by dispatch key would pass through the mode, and so have it switched off."""
    chosen = getattr(torch._C.DispatchKey, key if key.startswith("Autograd") else _device_key())
    kernel = torch._C._dispatch_get_computed_kernel_for_dispatch_key(overload.name(), chosen)
    return with_translation(kernel.call_boxed)(torch._C.DispatchKeySet(chosen), *args, **kwargs)


def prepare(function: Any, args: Any, kwargs: Any) -> Callable[..., Any]:
    """Get ready for a call through ``torch.ops``, and return what to call."""
    name = _adopt(function)
    if name and (rule := rule_for(name)):
        on_card = any(map(_is_traced_or_emulated, tensors_in([*args, *kwargs.values()])))
        has_cpu_kernel = any(_has(each, "CPU") for each in _overloads(function))
        if not on_card and (replaces_cpu_kernel(name) or not has_cpu_kernel):
            return with_translation(rule)  # No argument would lead to the card's kernel.
    result: Callable[..., Any] = function
    return result


def _is_traced_or_emulated(tensor: torch.Tensor) -> bool:
    return tensor.is_meta or is_emulated(tensor)


def _overloads(function: Any) -> list[Any]:
    if isinstance(function, torch._ops.OpOverload):
        return [function]
    return [getattr(function, name) for name in function.overloads()]


@functools.cache
def _adopt(function: Any) -> str | None:
    """Come between the dispatcher and the kernels that serve every device. Return the name."""
    overloads = _overloads(function)
    if overloads[0].namespace in _TORCHS_OWN:
        return None
    for overload in overloads:
        name = overload.name()
        if name in _libraries:
            _libraries.pop(name)._destroy()  # The operator may have been defined anew.
        if not _is_dispatched(overload) or _has(overload, "Lazy"):
            continue
        library = _libraries[name] = torch.library.Library(overload.namespace, "FRAGMENT")
        library.impl(name, functools.partial(_kernel, overload), "Lazy")
        if _has(overload, _IMPLICIT) or _is_python(overload, f"Autograd{_device_key()}"):
            library.impl(name, functools.partial(_above_autograd, overload), "AutogradLazy")
    return str(overloads[0].name() if function is overloads[0] else function._qualified_op_name)


def _is_dispatched(overload: Any) -> bool:
    return bool(torch._C._dispatch_has_kernel(overload.name()))


def _kernel(overload: Any, /, *args: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunction():
        return launch(overload, *args, **kwargs)


def _above_autograd(overload: Any, /, *args: Any, **kwargs: Any) -> Any:
    own = f"Autograd{_device_key()}"
    if _is_python(overload, own):
        return _run_body(overload, own, *args, **kwargs)
    is_composite = _body_key(overload) == _IMPLICIT and _is_python(overload, _IMPLICIT)
    if is_composite and not rule_for(overload.name()):
        return _run_body(overload, _IMPLICIT, *args, **kwargs)
    with torch._C._AutoDispatchBelowAutograd():
        return torch._C._dispatch_call_boxed(overload._handle, *args, **kwargs)


def launch(overload: Any, /, *args: Any, **kwargs: Any) -> Any:
    operator = _describe(overload)
    arguments = dict(zip(operator.parameters, args, strict=False)) | kwargs
    if rule := rule_for(overload.name()):
        _forget_written(operator, arguments)
        # The dispatcher leaves out trailing arguments that have their default values.
        rest = [each for each in overload._schema.arguments if each.name not in arguments]
        args += tuple(each.default_value for each in rest if not each.kwarg_only)
        kwargs |= {each.name: each.default_value for each in rest if each.kwarg_only}
        return with_translation(rule)(*args, **kwargs)
    key = _body_key(overload)
    if key and _is_python(overload, key):
        try:
            return _run_body(overload, key, *args, **kwargs)
        except RuntimeError as error:
            if not (_has(overload, "Meta") and _came_from_an_extension(error)):
                raise
        warn(f"{operator.name} calls compiled code, so only its fake's results are counted")
        operator = attrs.evolve(operator, computable=False)
    if _has(overload, "Meta") or (operator.computable and operator.returned):
        return launching.launch(operator, arguments)
    # torch_npu takes several results in one list.
    outs = arguments.get("out") if "out" in operator.written else None
    if type(outs) is list and len(outs) == len(operator.returned) > 1:
        _forget_written(operator, arguments)
        return tuple(outs)
    if not all(operator.returned):
        raise launching.cannot_run(operator.name)
    launching.common_session(operator, arguments)
    _forget_written(operator, arguments)
    results = [arguments[name] for name in operator.returned if name]
    return results[0] if len(results) == 1 else tuple(results) or None


def _forget_written(operator: Operator, arguments: dict[str, Any]) -> None:
    """An operator that returns nothing and declares no write must be writing undeclared."""
    names = operator.written or (() if operator.returned else operator.parameters)
    for tensor in tensors_in([arguments.get(name) for name in names]):
        if is_plain(tensor):
            forget(tensor)


def _came_from_an_extension(error: BaseException) -> bool:
    """Say whether a call to native code raised the error, and that code was not torch's."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    instruction = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    return package not in ("torch", "kvbudget_fake") and "RAISE" not in instruction


class _OnMeta(TorchFunctionMode):  # type: ignore[misc]
    """A fake may name the card where it means its arguments' device."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs and current_emulation().session_for(kwargs.get("device")):
            kwargs = kwargs | {"device": META}
        return function(*args, **kwargs or {})


@functools.cache
def _positional(overload: Any) -> Callable[..., Any]:
    """Libraries' own rules may name their parameters otherwise than the schema does."""
    names = [each.name for each in overload._schema.arguments if not each.kwarg_only]

    def call(**named: Any) -> Any:
        args = [named.pop(name) for name in names if name in named]
        with torch._C._EnableTorchFunction(), _OnMeta():
            return torch._C._dispatch_call_boxed(overload._handle, *args, **named)

    return call


def _describe(overload: Any) -> Operator:
    return _as_custom(overload, _has(overload, "CPU"))


@functools.cache
def _as_custom(overload: Any, has_cpu_kernel: bool) -> Operator:
    """A compiled kernel may take its lengths and tables from the host."""
    return attrs.evolve(
        describe(overload),
        function=_positional(overload),
        by_overload_name=None,
        computable=has_cpu_kernel,
        takes_host_tensors=True,
    )
