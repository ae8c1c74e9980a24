"""The shapes of an operator's results, which torch's meta kernels know without any data."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

META = torch.device("meta")


class Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @classmethod
    def contiguous(cls, shape: tuple[int, ...], dtype: torch.dtype) -> "Layout":
        return cls.of(torch.empty(shape, dtype=dtype, device=META))

    def span_bytes(self, offset: int = 0) -> int:
        """The size of the smallest storage that holds such a tensor."""
        if 0 in self.shape:
            return 0
        last = sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        return int((offset + last + 1) * self.dtype.itemsize)


class _Number(NamedTuple):
    """1, 1.0 and True are one dictionary key, but give results of different types."""

    kind: type
    value: Any


class _HostScalar(NamedTuple):
    dtype: torch.dtype


def tensors_in(value: object) -> list[torch.Tensor]:
    """List the tensors of one argument or result."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, (list, tuple)):
        found = []
        for item in value:  # Most items are tensors or numbers, and every launch comes here.
            if isinstance(item, torch.Tensor):
                found.append(item)
            elif isinstance(item, (list, tuple)):
                found += tensors_in(item)
        return found
    return []


def infer(function: Any, arguments: Mapping[str, Any], written: tuple[str, ...]) -> tuple[Any, Any]:
    """Return the results with layouts for tensors, and the new layouts of the written tensors."""
    signature = tuple([(name, _describe(value)) for name, value in arguments.items()])
    return _infer(function, signature, written, torch.get_default_dtype())


# Most meta kernels are Python and take far longer than the rest of an emulated call.
@functools.lru_cache(maxsize=4096)
def _infer(
    function: Any, signature: Any, written: tuple[str, ...], _default_dtype: torch.dtype
) -> tuple[Any, Any]:
    arguments = {name: _rebuild(value) for name, value in signature}
    results = function(**arguments)
    after = [Layout.of(each) for name in written for each in tensors_in(arguments.get(name))]
    return _layouts(results), after


def _describe(value: Any) -> Any:
    kind = type(value)
    if kind is int or value is None:
        return value
    if isinstance(value, torch.Tensor):
        return _HostScalar(value.dtype) if value.is_cpu and not value.dim() else Layout.of(value)
    if kind is list:
        return tuple([_describe(item) for item in value])
    if kind in (float, bool, complex):
        return _Number(kind, value)
    if kind is torch.device:
        return META
    return None if isinstance(value, torch._C.Generator) else value


def _rebuild(value: Any) -> Any:
    if isinstance(value, Layout):
        return torch.empty_strided(value.shape, value.stride, dtype=value.dtype, device=META)
    if isinstance(value, _HostScalar):
        return torch.ones((), dtype=value.dtype)
    if isinstance(value, _Number):
        return value.value
    return [_rebuild(item) for item in value] if isinstance(value, tuple) else value


def _layouts(result: Any) -> Any:
    if isinstance(result, torch.Tensor):
        return Layout.of(result)
    if isinstance(result, (list, tuple)):
        return [_layouts(item) for item in result]
    return result
