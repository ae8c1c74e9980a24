"""Letting tracers make their fake likenesses of emulated tensors."""

import types
from collections.abc import Callable
from typing import Any

from torch._subclasses.fake_tensor import FakeTensorConverter
from torch._subclasses.meta_utils import MetaConverter

from kvbudget_fake._emulation.mode import untranslated
from kvbudget_fake._emulation.naming import CARRIER_TYPE

_from_real_tensor: Callable[..., Any] = FakeTensorConverter.from_real_tensor


def _as_the_carriers(*args: Any, **kwargs: Any) -> Any:
    """A likeness must not claim a real CUDA device, on which autograd aborts the process."""
    with untranslated():
        return _from_real_tensor(*args, **kwargs)


def _taking_the_carrier(function: Any) -> Any:
    """Copy a function that turns the carrier away by its name, with that name made harmless.

    torch's own lazy tensors have no storage, which is its reason. Emulated ones do.
    """
    code = function.__code__
    constants = tuple("no device" if each == CARRIER_TYPE else each for each in code.co_consts)
    twin = types.FunctionType(
        code.replace(co_consts=constants),
        function.__globals__,
        argdefs=function.__defaults__,
        closure=function.__closure__,
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def patches() -> dict[str, object]:
    return {
        "torch._subclasses.fake_tensor.FakeTensorConverter.from_real_tensor": _as_the_carriers,
        "torch._subclasses.meta_utils.MetaConverter.__call__": _taking_the_carrier(
            MetaConverter.__call__
        ),
    }
