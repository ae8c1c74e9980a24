"""Showing the cards by their own names to code that torch calls from inside an operator.

That is the ``__torch_dispatch__`` of tensor subclasses, such as DTensor, and of dispatch modes.
"""

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kvbudget_fake._emulation.mode import with_translation
from kvbudget_fake._emulation.session import carrier_for
from kvbudget_fake._emulation.tensors import make_wrapper
from kvbudget_fake._imports import patched

_METHOD = "__torch_dispatch__"
# Tracers make likenesses of tensors, which must be on the device that C++ knows.
_TRACERS = "torch._", "torch.fx.", "torch.export.", "torch.utils._", "kvbudget_fake."


def _descendants(root: type) -> Iterator[type]:
    children: list[type] = type.__subclasses__(root)
    for child in children:
        yield child
        yield from _descendants(child)


def _make_wrapper(*args: Any, **kwargs: Any) -> Any:
    """No mode sees this call, and autograd aborts the process on a real CUDA device."""
    args = tuple(carrier_for(each) if isinstance(each, torch.device) else each for each in args)
    if "device" in kwargs:
        kwargs["device"] = carrier_for(kwargs["device"])
    return make_wrapper(*args, **kwargs)


@contextmanager
def installed() -> Iterator[None]:
    wrapper = {"torch.Tensor._make_wrapper_subclass": staticmethod(_make_wrapper)}
    with patched(wrapper), ExitStack() as undo:

        def translate(cls: type) -> None:
            method = vars(cls).get(_METHOD)
            function = getattr(method, "__func__", method)
            if inspect.isfunction(function) and not cls.__module__.startswith(_TRACERS):
                kind: Any = type(method)
                wrapped = with_translation(function)
                setattr(cls, _METHOD, wrapped if function is method else kind(wrapped))
                undo.callback(setattr, cls, _METHOD, method)

        for root in torch.Tensor, TorchDispatchMode:
            for cls in set(_descendants(root)):
                translate(cls)
            undo.enter_context(_on_new_subclass(root, translate))
        yield


def _on_new_subclass(root: Any, action: Any) -> AbstractContextManager[None]:
    own = vars(root).get("__init_subclass__")

    def prepare(cls: Any, /, **options: Any) -> None:
        inherited = super(root, cls).__init_subclass__
        (inherited if own is None else own.__get__(None, cls))(**options)
        action(cls)

    return patched({f"{root.__module__}.{root.__name__}.__init_subclass__": classmethod(prepare)})


def for_dtensor() -> AbstractContextManager[None]:
    """DTensor is dispatched in C++, which calls these."""
    from torch.distributed.tensor._dispatch import OpDispatcher

    return patched(
        {
            f"{OpDispatcher.__module__}.OpDispatcher.{name}": with_translation(method)
            for name, method in vars(OpDispatcher).items()
            if "dispatch" in name and inspect.isfunction(method)
        }
    )
