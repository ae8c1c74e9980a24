"""A backend for any device whose torch module mirrors ``torch.cuda``.

Subclass ``TorchDevice``, set its ``device_type``, and register ``TorchBackend(YourDevice)``.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from kvbudget.torch_backend._backend import TorchBackend

if TYPE_CHECKING:
    from kvbudget.torch_backend._device import TorchDevice
    from kvbudget.torch_backend._driver import RawDriver

__all__ = ["RawDriver", "TorchBackend", "TorchDevice"]

# Every plan imports each backend for its cards, and needs neither of these.
_LOADED_ON_USE = {"RawDriver": "_driver", "TorchDevice": "_device"}


def __getattr__(name: str) -> object:
    if name not in _LOADED_ON_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LOADED_ON_USE[name]}"), name)
