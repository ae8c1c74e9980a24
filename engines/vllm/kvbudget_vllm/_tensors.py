"""The steps of an engine's profile run, as allocations on a device. Sizes are bytes."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from kvbudget import MiB
from kvbudget.protocols import CachedAllocation

_FLOAT32_BYTES = 4
_SHARED_SEGMENT_BYTES = 20 * MiB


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


def load(device: Any, sizes: Iterable[int]) -> None:
    """Allocate tensors for good.

    One that is too large for a shared segment, and that fills its own, neither takes nor leaves a
    remainder. So its later copies can be allocated together.
    """
    whole_segments: dict[int, int] = {}
    together = 0
    for size in filter(None, sizes):
        if size not in whole_segments:
            before = device.allocator_stats()
            device.allocate(size)
            after = device.allocator_stats()
            taken = after.allocated_bytes - before.allocated_bytes
            filled = taken == after.reserved_bytes - before.reserved_bytes
            whole_segments[size] = taken if filled and size >= _SHARED_SEGMENT_BYTES else 0
        elif whole_segments[size]:
            together += whole_segments[size]
        else:
            device.allocate(size)
    device.allocate(together)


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


def flashinfer_sampler(device: CachedAllocation, logits: Logits) -> None:
    """FlashInfer masks that copy for top-k into a second, and takes its softmax into a third."""
    plain_sampler(device, logits)
    spike(device, logits.nbytes, *[logits.rows * logits.columns * _FLOAT32_BYTES] * 3)


def sorting_sampler(device: CachedAllocation, logits: Logits) -> None:
    """torch.sort numbers the elements, and its radix sort needs a second copy of the pairs."""
    plain_sampler(device, logits)
    floats = logits.rows * logits.columns * _FLOAT32_BYTES
    indices = 2 * floats
    spike(device, logits.nbytes, floats, floats, indices, indices, floats + indices)
