"""One kernel launch: allocate its results and scratch memory, then work out its values."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from kvbudget import UnsupportedError
from kvbudget_fake._device.notices import unsupported
from kvbudget_fake._emulation import scratch
from kvbudget_fake._emulation.dtypes import check_types
from kvbudget_fake._emulation.evaluation import Step, flattened
from kvbudget_fake._emulation.generators import DeviceGenerator, device_generator
from kvbudget_fake._emulation.layouts import Layout, infer, tensors_in
from kvbudget_fake._emulation.operators import Operator
from kvbudget_fake._emulation.reading import require_values
from kvbudget_fake._emulation.session import Session, current_emulation, shown_for
from kvbudget_fake._emulation.tensors import new_tensor, operand, place

# These write one value, so the order of the writes cannot matter.
_MAY_OVERLAP = "fill", "zero", "masked_fill"


def launch(operator: Operator, arguments: dict[str, Any]) -> Any:
    session = common_session(operator, arguments)
    try:
        layouts, resized = infer(operator.callable_for(arguments), arguments, operator.written)
    except (NotImplementedError, RuntimeError) as error:
        if operator.needs_values or isinstance(error, NotImplementedError):
            return _launch_by_value(session, operator, arguments)
        raise
    check_types(session, operator, arguments, [layouts, resized])
    written = [each for name in operator.written for each in tensors_in(arguments.get(name))]
    for tensor, layout in zip(written, resized, strict=True):
        if operator.pointwise and not operator.name.startswith(_MAY_OVERLAP):
            check_no_overlap(tensor)
        if tensor.shape != layout.shape:
            place(tensor, tensor.untyped_storage(), tensor.storage_offset(), layout)
    results = _allocate_results(session, operator, arguments, layouts)
    scratch.take(session, operator, arguments, results)
    submit(session, operator, arguments, _new_among(operator, results))
    return results[0] if len(results) == 1 else tuple(results) or None


def check_no_overlap(target: torch.Tensor) -> None:
    strides = target.stride() if target.numel() else ()
    if 0 in strides and any(n > 1 and not s for n, s in zip(target.shape, strides, strict=True)):
        raise RuntimeError(
            "unsupported operation: more than one element of the written-to tensor refers to a "
            "single memory location. Please clone() the tensor before performing the operation."
        )


def cannot_run(name: str) -> UnsupportedError:
    return unsupported(
        f"{name} cannot be emulated, as nothing says what it allocates; give it a fake with "
        "torch.library.register_fake, or a rule with kvbudget_fake.register_rule"
    )


def submit(
    session: Session, operator: Operator, arguments: Mapping[str, Any], results: Sequence[Any]
) -> None:
    """Work out values now, or during graph capture, at each replay."""
    session.emulation.queue(_step(session, operator, arguments, results).run)


def _step(
    session: Session, operator: Operator, arguments: Mapping[str, Any], results: Sequence[Any]
) -> Step:
    return Step(
        operator=operator,
        arguments={name: _detached(value) for name, value in arguments.items()},
        results=[operand(each) if isinstance(each, torch.Tensor) else None for each in results],
        generator=_generator(session, arguments),
    )


def _detached(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach() if value.is_cpu else operand(value)
    return [_detached(item) for item in value] if type(value) is list else value


def common_session(operator: Operator, arguments: Mapping[str, Any]) -> Session:
    """Give the one card that the arguments are on. Only a CPU scalar may be elsewhere."""
    ordinal, stray = None, None
    for name, value in arguments.items():
        for tensor in tensors_in(value):
            if (place := tensor.get_device()) >= 0:
                stray = stray if ordinal in (None, place) else (name, tensor)
                ordinal = place if ordinal is None else ordinal
            elif (tensor.dim() or name in operator.written) and not operator.takes_host_tensors:
                stray = name, tensor
    if ordinal is None and (device := arguments.get("device")) is not None:
        ordinal = device.index
    session = current_emulation().session(ordinal)
    if stray is not None:
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{session.torch_device} and {shown_for(stray[1].device)}! (argument {stray[0]} of "
            f"{operator.name})"
        )
    return session


def _generator(session: Session, arguments: Mapping[str, Any]) -> DeviceGenerator:
    if (given := arguments.get("generator")) is None:
        return session.generator
    if (generator := device_generator(given)) is None:
        raise RuntimeError(
            f"Expected a '{session.device_type}' device type for generator but found 'cpu'"
        )
    return generator


def _allocate_results(
    session: Session, operator: Operator, arguments: Mapping[str, Any], layouts: Any
) -> list[Any]:
    per_result = layouts if len(operator.returned) > 1 else [layouts]
    pairs = list(zip(operator.returned, per_result, strict=False))
    order = -1 if operator.name == "native_dropout" else 1  # Its mask is allocated first.
    results = [
        _allocated(session, each) if name is None else arguments[name]
        for name, each in pairs[::order]
    ]
    return results[::order]


def _allocated(session: Session, layout: Any) -> Any:
    if isinstance(layout, Layout):
        return new_tensor(session, layout)
    return [_allocated(session, item) for item in layout] if type(layout) is list else layout


def _new_among(operator: Operator, results: list[Any]) -> list[Any]:
    pairs = zip(operator.returned, results, strict=True)
    return list(flattened([result if name is None else None for name, result in pairs]))


def _launch_by_value(session: Session, operator: Operator, arguments: dict[str, Any]) -> Any:
    """Without a meta kernel, or where values decide shapes, only the CPU's kernel can tell."""
    if not operator.computable:
        raise cannot_run(operator.name)
    step = _step(session, operator, arguments, ())
    require_values(step.inputs, operator.name)
    outs: dict[Any, Any] = {name: arguments[name] for name in operator.overwritten}
    hosts = {name: torch.empty(0, dtype=out.dtype) for name, out in outs.items()}
    try:
        values = _step(session, operator, arguments | hosts, ()).call()
    except NotImplementedError:
        raise cannot_run(operator.name) from None
    per_result = values if len(operator.returned) > 1 else [values]
    assumed = any(each.contents.assumed for each in step.inputs)
    results = [
        _uploaded(session, value, assumed, outs.get(name))
        if name is None or name in outs
        else arguments[name]
        for name, value in zip(operator.returned, per_result, strict=False)
    ]
    scratch.take(session, operator, arguments, results)
    return results[0] if len(results) == 1 else tuple(results) or None


def _uploaded(session: Session, value: Any, assumed: bool, out: torch.Tensor | None = None) -> Any:
    if type(value) is list:
        return [_uploaded(session, item, assumed) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    if out is None:
        out = new_tensor(session, Layout.of(value))
    out.resize_(value.shape).copy_(value)
    operand(out).contents.assumed = assumed
    return out
