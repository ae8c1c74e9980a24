"""Listing each change of memory with the line that caused it."""

import linecache
from collections.abc import Iterator
from contextlib import contextmanager

import attrs

from kvbudget._measuring.readings import snapshot
from kvbudget._profile import Profile
from kvbudget._registry.devices import open_device
from kvbudget._units import format_size
from kvbudget.protocols import Device
from kvbudget.testing._following import Line, follow


@attrs.frozen(kw_only=True)
class MemoryChange:
    """Signed changes, None where the device cannot measure one. ``str`` gives a line to print.

    ``consumed_bytes`` is the change in all that the process holds from the driver, and
    ``non_torch_bytes`` the part of it outside the allocator.
    """

    filename: str
    lineno: int
    source: str
    allocated_bytes: int | None
    consumed_bytes: int
    non_torch_bytes: int | None

    def __str__(self) -> str:
        sizes = {
            "allocated": self.allocated_bytes,
            "consumed": self.consumed_bytes,
            "non-torch": self.non_torch_bytes,
        }
        moved = (f"{name} {'+' * (n > 0)}{format_size(n)}" for name, n in sizes.items() if n)
        return f"{self.filename}:{self.lineno}: {', '.join(moved)}: {self.source}"


class Differ:
    """Tells how a device has changed since it was last asked, without disturbing it."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._glance = snapshot(device, settle=False, own_usage=False)
        self._last = snapshot(device, settle=False)

    def change(self) -> Profile | None:
        glance = snapshot(self._device, settle=False, own_usage=False)
        if glance == self._glance:
            return None  # Which spares most lines the driver's slow per-process query.
        earlier, self._last = self._last, snapshot(self._device, settle=False)
        self._glance = glance
        return Profile(baseline=earlier, before=self._last, after=self._last)


@contextmanager
def watch_memory(device: Device | None = None) -> Iterator[list[MemoryChange]]:
    """Yield a list that gains an entry for each change of memory in the block.

    The line is the innermost one outside torch, kvbudget and the standard library. A fake reports
    every allocation. A real device is read after each line of this thread, giving its net change.
    """
    device = open_device() if device is None else device
    differ = Differ(device)
    changes: list[MemoryChange] = []

    def note(line: Line) -> None:
        change = differ.change()
        if change and (change.weights_bytes or change.consumed_bytes or change.non_torch_bytes):
            changes.append(
                MemoryChange(
                    filename=line[0],
                    lineno=line[1],
                    source=linecache.getline(*line).strip(),
                    allocated_bytes=change.weights_bytes,
                    consumed_bytes=change.consumed_bytes,
                    non_torch_bytes=change.non_torch_bytes,
                )
            )

    with follow(device, note):
        yield changes
