"""The steps of an engine's profile run, as allocations on a device. Sizes are bytes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from kvbudget.protocols import CachedAllocation

_FLOAT32_BYTES = 4


@contextmanager
def held(device: CachedAllocation, *sizes: int) -> Iterator[None]:
    """Keep tensors of these sizes for the length of a block."""
    handles = [device.allocate(size) for size in sizes if size]
    yield
    for handle in handles:
        device.release(handle)


def spike(device: CachedAllocation, *sizes: int) -> None:
    """Have tensors of these sizes alive together for a moment."""
    with held(device, *sizes):
        pass


class Logits(NamedTuple):
    """A batch's scores over the padded vocabulary, whose columns are split over ``ranks``."""

    rows: int
    columns: int
    ranks: int
    element_bytes: int

    @property
    def nbytes(self) -> int:
        return self.rows * self.columns * self.element_bytes


Sampler = Callable[[CachedAllocation, Logits], None]


def plain_sampler(device: CachedAllocation, logits: Logits) -> None:
    """Compute logits and read them in place. Gathering copies the ranks' shards twice."""
    if logits.ranks > 1:
        spike(device, logits.nbytes // logits.ranks, logits.nbytes, logits.nbytes)
    else:
        spike(device, logits.nbytes)


def widening_sampler(device: CachedAllocation, logits: Logits) -> None:
    """Sample a second time with penalties and top-p, which work on a float32 copy."""
    plain_sampler(device, logits)
    spike(device, logits.nbytes, logits.rows * logits.columns * _FLOAT32_BYTES)
