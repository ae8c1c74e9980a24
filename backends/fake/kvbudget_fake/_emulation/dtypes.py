"""Refusing types for which a GPU has no kernel. Meta kernels let most of them through."""

from collections.abc import Mapping
from typing import Any

from kvbudget_fake._emulation.layouts import tensors_in
from kvbudget_fake._emulation.operators import Operator
from kvbudget_fake._emulation.session import Session

_TAKE_ONE_TYPE = {"mm", "addmm", "bmm", "baddbmm", "convolution", "native_layer_norm"}


def check_types(session: Session, operator: Operator, arguments: Mapping[str, Any]) -> None:
    if operator.name in _TAKE_ONE_TYPE:
        inputs = [value for name, value in arguments.items() if name not in operator.overwritten]
        if len(types := {str(each.dtype) for each in tensors_in(inputs)}) > 1:
            raise RuntimeError(
                f"{operator.name} expected its inputs to have the same dtype, but got "
                + " and ".join(sorted(types))
            )
        if not any("float" in name or "complex" in name for name in types):
            raise NotImplementedError(f"{operator.name} is not implemented for {types.pop()}")
