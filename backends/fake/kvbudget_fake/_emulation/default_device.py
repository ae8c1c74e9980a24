"""A default device, whose mode torch puts below all others, where nothing could translate it.

Dynamo traces through this file, unlike the rest of the package.
"""

from typing import Any

import torch
from torch.utils._device import DeviceContext, _device_constructors

from kvbudget_fake._emulation.session import carrier_for


def _with_default_device(
    context: DeviceContext, function: Any, _types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    kwargs = kwargs or {}
    if function in _device_constructors() and kwargs.get("device") is None:
        traced = torch.compiler.is_dynamo_compiling()
        kwargs["device"] = context.device if traced else carrier_for(context.device)
    return function(*args, **kwargs)


def current() -> Any:
    """``torch.get_default_device`` would make a tensor there."""
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return context and context.device


def patches() -> dict[str, object]:
    return {"torch.utils._device.DeviceContext.__torch_function__": _with_default_device}
