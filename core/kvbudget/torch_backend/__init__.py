"""A backend for any device whose torch module mirrors ``torch.cuda``.

Subclass ``TorchDevice``, set its ``device_type``, and register ``TorchBackend(YourDevice)``.
"""

from kvbudget.torch_backend._backend import TorchBackend
from kvbudget.torch_backend._device import TorchDevice
from kvbudget.torch_backend._driver import RawDriver

__all__ = ["RawDriver", "TorchBackend", "TorchDevice"]
