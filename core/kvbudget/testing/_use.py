"""Measuring what a block of code takes, and what it keeps."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Protocol, runtime_checkable

import attrs

from kvbudget._capabilities import supports
from kvbudget._errors import InputError, KVBudgetError
from kvbudget._measuring.peaks import watch_peaks
from kvbudget._measuring.readings import snapshot, without_collecting
from kvbudget._profile import Profile
from kvbudget._registry.devices import open_device
from kvbudget.protocols import Capability, Device
from kvbudget.testing._following import Line, follow, reports_events
from kvbudget.testing._watcher import Differ


class MemoryGuardError(KVBudgetError, AssertionError):
    """Guarded code took too much memory, leaked, or never ran."""


@attrs.frozen(kw_only=True)
class Use:
    used_bytes: int
    leaked_bytes: int
    whole_device: bool


class _HighWater:
    """The most that the process has held, above where it began, at the moments it was read."""

    def __init__(self, device: Device) -> None:
        self._differ = Differ(device)
        self._consumed = self._allocated = self.peak_bytes = 0

    def read(self, _line: Line) -> None:
        if change := self._differ.change():
            self._consumed += change.consumed_bytes
            self._allocated += change.weights_bytes or 0
            self.peak_bytes = max(self.peak_bytes, self._consumed, self._allocated)


@runtime_checkable
class _Machine(Protocol):
    """A simulated device that is one of several cards."""

    def observe_cards(self, callback: Callable[[Device], object]) -> AbstractContextManager[None]:
        """Give ``callback`` each card that this process uses, as soon as it has a context."""


@contextmanager
def measure_use(device: Device | Sequence[Device] | None, results: list[Use]) -> Iterator[None]:
    """Append the block's use of each card to ``results``, unless it raises."""
    cards = list(device) if isinstance(device, list | tuple) else [_or_default(device)]
    if not cards:
        raise InputError("the list of devices is empty, so there is nothing to measure")
    first: Any = cards[0]
    with ExitStack() as stack:
        gc.collect()
        if device is None and supports(first, Capability.SIMULATED) and isinstance(first, _Machine):
            count = len(results)
            with first.observe_cards(lambda card: stack.enter_context(_measure(card, results))):
                yield
            gc.collect()
            stack.close()
            if len(results) == count:
                results.append(Use(used_bytes=0, leaked_bytes=0, whole_device=False))
        else:
            for card in cards:
                stack.enter_context(_measure(card, results))
            yield
            gc.collect()


def _or_default(device: object) -> Any:
    return open_device() if device is None else device


@contextmanager
def _measure(device: Any, results: list[Use]) -> Iterator[None]:
    with without_collecting():
        before = snapshot(device)
    followed = reports_events(device) or not supports(device, Capability.PEAK_RESET)
    high_water = _HighWater(device)
    with ExitStack() as stack:
        peaks = stack.enter_context(watch_peaks(device))
        if followed:
            stack.enter_context(follow(device, high_water.read))
        yield
    with without_collecting():
        after = snapshot(device)
    kept = Profile(baseline=before, before=after, after=after)
    non_torch = max(0, kept.non_torch_bytes or 0)
    used = max(high_water.peak_bytes, kept.consumed_bytes)
    if not reports_events(device):
        # Tensors can grow inside segments that were already reserved, so both counters matter.
        reserved = _rise(peaks.reserved_bytes, before.reserved_bytes)
        allocated = _rise(peaks.allocated_bytes, before.allocated_bytes)
        counted = max(reserved, allocated) + non_torch
        used = max(used, counted) if followed else counted
    tensors = kept.weights_bytes
    leaked = kept.consumed_bytes if tensors is None else max(0, tensors) + non_torch
    results.append(
        Use(used_bytes=used, leaked_bytes=max(0, leaked), whole_device=kept.method == "device")
    )


def _rise(peak: int | None, start: int | None) -> int:
    return 0 if peak is None or start is None else peak - start
