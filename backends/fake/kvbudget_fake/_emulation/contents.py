"""What is known of the values in a storage: all of them, one value throughout, or nothing."""

import math
from typing import NamedTuple

import torch

from kvbudget import KiB, MiB
from kvbudget_fake._emulation.layouts import Layout

LARGEST_BYTES = 4 * MiB
# Masks and indices decide the shapes of later tensors, so far larger ones are worth computing.
_INDEX_TYPES = torch.bool, torch.int32, torch.int64
_LARGEST_INDEX_BYTES = 128 * MiB
_HOST_BUDGET_BYTES = 256 * MiB
_ALWAYS_KEPT_BYTES = 64 * KiB

# Zero bytes mean zero in every type. New memory may hold anything, and here it holds this.
_ZERO = torch.zeros((), dtype=torch.uint8, device="cpu")


def is_small(nbytes: int, dtype: torch.dtype) -> bool:
    return nbytes <= (_LARGEST_INDEX_BYTES if dtype in _INDEX_TYPES else LARGEST_BYTES)


class Contents:
    """A storage's values. ``assumed`` marks those that follow from a policy, not from the data."""

    __slots__ = ("assumed", "data", "fill", "nbytes")
    host_bytes = 0

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.data: torch.Tensor | None = None
        self.fill: torch.Tensor | None = _ZERO
        self.assumed = False

    def __del__(self) -> None:
        self.become(None)

    def become(self, fill: torch.Tensor | None) -> None:
        """Hold one value throughout, or with None, unknown values."""
        if self.data is not None:
            type(self).host_bytes -= self.nbytes
        self.data, self.fill = None, fill

    def can_hold_data(self, dtype: torch.dtype) -> bool:
        if self.data is not None or self.nbytes <= _ALWAYS_KEPT_BYTES:
            return True
        # A model's many small weights must not use up the room that its masks and positions need.
        budget = _HOST_BUDGET_BYTES * (2 if dtype in _INDEX_TYPES else 1)
        return is_small(self.nbytes, dtype) and self.host_bytes + self.nbytes <= budget

    def spell_out(self) -> torch.Tensor:
        """Return the bytes, which the caller may write to."""
        if self.data is None:
            data = torch.zeros(self.nbytes, dtype=torch.uint8, device="cpu")
            if self.fill is not None and self.fill is not _ZERO:
                whole = self.nbytes - self.nbytes % self.fill.itemsize
                data[:whole].view(self.fill.dtype).copy_(self.fill)
            self.data, self.fill = data, None
            Contents.host_bytes += self.nbytes
        return self.data

    def resize(self, nbytes: int) -> None:
        data, fill = self.data, self.fill
        self.become(fill if self.nbytes and nbytes else _ZERO)
        self.nbytes = nbytes
        if data is not None and nbytes and self.can_hold_data(torch.uint8):
            self.spell_out()[: len(data)] = data[:nbytes]


class Operand(NamedTuple):
    """A tensor's window on some contents. Unlike the tensor, it keeps no device memory alive."""

    contents: Contents
    layout: Layout
    offset: int = 0
    conjugate: bool = False
    negative: bool = False

    @property
    def nbytes(self) -> int:
        return int(math.prod(self.layout.shape) * self.layout.dtype.itemsize)

    @property
    def whole(self) -> bool:
        return self.nbytes == self.contents.nbytes == self.layout.span_bytes()

    @property
    def uniform(self) -> bool:
        fill = self.contents.fill
        return fill is _ZERO or (fill is not None and fill.dtype == self.layout.dtype)

    @property
    def known(self) -> bool:
        contents = self.contents
        if contents.data is not None or 0 in self.layout.shape:
            return True
        return contents.fill is not None and (self.uniform or contents.can_hold_data(torch.uint8))

    def element(self) -> torch.Tensor:
        """The one value of a uniform operand."""
        fill = self.contents.fill
        if fill is _ZERO or fill is None:
            return torch.zeros((), dtype=self.layout.dtype, device="cpu")
        return self._signed(fill)

    def read(self) -> torch.Tensor:
        """The values of a known operand, as a host tensor that must not be written to."""
        if self.uniform or 0 in self.layout.shape:
            return self.element().to(self.layout.dtype).expand(self.layout.shape)
        return self.window()

    def window(self) -> torch.Tensor:
        """A host tensor through which the contents can be written."""
        shape, stride, dtype = self.layout
        storage = self.contents.spell_out().untyped_storage()
        view = torch.empty(0, dtype=dtype, device="cpu").set_(storage, self.offset, shape, stride)
        return self._signed(view)

    def _signed(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.conj() if self.conjugate else tensor
        return torch._neg_view(tensor) if self.negative else tensor
