"""What is known of the values in a storage: all of them, one value throughout, or nothing."""

import math
from typing import Any, NamedTuple

import torch

from kvbudget import KiB, MiB
from kvbudget_fake._emulation.layouts import Layout

LARGEST_BYTES = 4 * MiB
# Masks and indices decide the shapes of later tensors, so far larger ones are worth computing.
_INDEX_TYPES = torch.bool, torch.int32, torch.int64
_HOST_BUDGET_BYTES = 256 * MiB
_ALWAYS_KEPT_BYTES = 64 * KiB

# Zero bytes mean zero in every type.
ZERO = torch.zeros((), dtype=torch.uint8, device="cpu")
# New memory may hold anything. This byte makes a finite number in every type, and a large one.
_JUNK_BYTE = 0x47
JUNK = torch.full((), _JUNK_BYTE, dtype=torch.uint8, device="cpu")


class Policy(NamedTuple):
    """The largest values that are computed, and what new memory holds."""

    largest_bytes: int
    largest_index_bytes: int
    always_kept_bytes: int
    fresh: torch.Tensor

    def is_small(self, nbytes: int, dtype: torch.dtype) -> bool:
        return nbytes <= (self.largest_index_bytes if dtype in _INDEX_TYPES else self.largest_bytes)


POLICIES = {
    "exact": Policy(LARGEST_BYTES, 128 * MiB, _ALWAYS_KEPT_BYTES, JUNK),
    "assumed": Policy(4 * KiB, 8 * MiB, 4 * KiB, ZERO),
}


class Contents:
    """A storage's values. ``assumed`` marks those that follow from a policy, not from the data."""

    __slots__ = ("assumed", "data", "fill", "nbytes", "policy", "shared")
    shared: Any
    host_bytes = 0

    def __init__(self, nbytes: int, policy: Policy) -> None:
        self.nbytes, self.policy = nbytes, policy
        self.data: torch.Tensor | None = None
        self.fill: torch.Tensor | None = policy.fresh
        self.assumed = False

    @property
    def is_unknown(self) -> bool:
        """As bytes, whatever their type."""
        return self.data is None and (
            self.fill is None or (self.fill is JUNK and not self.can_hold_data(torch.uint8))
        )

    def __del__(self) -> None:
        self.become(None)

    def become(self, fill: torch.Tensor | None) -> None:
        """Hold one value throughout, or with None, unknown values."""
        if self.data is not None:
            type(self).host_bytes -= self.nbytes
        self.data, self.fill = None, fill

    def can_hold_data(self, dtype: torch.dtype) -> bool:
        if self.data is not None or self.nbytes <= self.policy.always_kept_bytes:
            return True
        # A model's many small weights must not use up the room that its masks and positions need.
        budget = _HOST_BUDGET_BYTES * (2 if dtype in _INDEX_TYPES else 1)
        return self.policy.is_small(self.nbytes, dtype) and self.host_bytes + self.nbytes <= budget

    def spell_out(self) -> torch.Tensor:
        """Return the bytes, which the caller may write to."""
        if self.data is None:
            byte = _JUNK_BYTE if self.fill is JUNK else 0
            data = torch.full((self.nbytes,), byte, dtype=torch.uint8, device="cpu")
            if self.fill is not None and self.fill is not ZERO and not byte:
                whole = self.nbytes - self.nbytes % self.fill.itemsize
                data[:whole].view(self.fill.dtype).copy_(self.fill)
            self.adopt(data)
        return self.data

    def adopt(self, data: torch.Tensor) -> None:
        """Hold these very bytes."""
        self.become(None)
        self.data = data
        Contents.host_bytes += self.nbytes

    def resize(self, nbytes: int) -> None:
        """What is added holds what new memory does."""
        old_bytes, fresh = self.nbytes, self.policy.fresh
        fill = self.fill if old_bytes and nbytes else fresh
        if self.data is None and (fill is None or fill is fresh or nbytes <= old_bytes):
            self.nbytes, self.fill = nbytes, fill
            return
        data = self.spell_out() if self.can_hold_data(torch.uint8) else None
        self.become(fresh)
        self.nbytes = nbytes
        if data is not None and self.can_hold_data(torch.uint8):
            self.spell_out()[:old_bytes] = data[:nbytes]
        else:
            self.become(None if nbytes else fresh)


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
    def small(self) -> bool:
        return self.contents.policy.is_small(self.nbytes, self.layout.dtype)

    @property
    def uniform(self) -> bool:
        fill = self.contents.fill
        if fill is None or fill is JUNK:
            return False
        return fill is ZERO or fill.dtype == self.layout.dtype

    @property
    def known(self) -> bool:
        """Small new memory counts as known, so that it can be filled in part by part."""
        contents = self.contents
        if contents.data is not None or 0 in self.layout.shape:
            return True
        if contents.fill is None:
            return False
        return self.uniform or contents.can_hold_data(self.layout.dtype)

    def forget(self) -> None:
        if 0 not in self.layout.shape:
            self.contents.become(None)

    def element(self) -> torch.Tensor:
        """The one value of a uniform operand."""
        fill = self.contents.fill
        if fill is ZERO or fill is None:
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
