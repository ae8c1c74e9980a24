"""``torch.cuda.FloatTensor`` and its kin, which older code builds tensors and tests types with."""

from typing import Any

import torch

_KINDS = "BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short"


class _LegacyType(type):
    is_cuda = True

    @property
    def dtype(cls) -> torch.dtype:
        return getattr(torch, cls.__name__).dtype

    def __call__(cls, *args: Any, device: Any = "cuda") -> Any:
        return torch.empty(0, dtype=cls.dtype, device=device).new(*args)

    def __instancecheck__(cls, instance: Any) -> bool:
        return (
            isinstance(instance, torch.Tensor) and instance.is_cuda and instance.dtype == cls.dtype
        )


TYPES = {
    f"{kind}Tensor": _LegacyType(f"{kind}Tensor", (), {"__module__": "torch.cuda"})
    for kind in _KINDS
}
