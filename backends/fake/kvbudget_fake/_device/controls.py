"""What torch can ask of a device's allocator beyond the backend contract."""

from collections.abc import Callable
from typing import Any

import attrs

from kvbudget_fake._allocator.blocks import Block
from kvbudget_fake._allocator.config import Config
from kvbudget_fake._allocator.statistics import Statistics
from kvbudget_fake._device.context import Context
from kvbudget_fake._device.events import Event, Kind
from kvbudget_fake._device.history import History, segments


@attrs.define(eq=False)
class Allocation:
    """``nbytes`` is what was asked for. ``contents`` is for whoever keeps the values in it."""

    address: int
    nbytes: int
    contents: Any = attrs.field(default=None, repr=False)


class Controls:
    """A device's live allocations, observers and optional counters."""

    def __init__(self, context: Context) -> None:
        self.context, self.lock = context, context.ledger.lock
        self.raw: dict[Allocation, int] = {}
        self.cached: dict[Allocation, Block | None] = {}
        self.observers: tuple[Callable[[Event], object], ...] = ()
        self.statistics: Statistics | None = None
        self.history: History | None = None

    def tell(self, kind: Kind, **details: Any) -> None:
        for observer in self.observers:
            observer(Event(kind=kind, **details))

    def configure(self, config: Config) -> None:
        with self.lock:
            if config != self.context.allocator.config:
                self.context.allocator.configure(config)
                self.tell("configure")

    def set_fraction(self, fraction: float) -> None:
        self.configure(attrs.evolve(self.context.allocator.config, fraction=fraction))

    def start_statistics(self) -> Statistics:
        with self.lock:
            if self.statistics is None:
                live = [(block, each.nbytes) for each, block in self.cached.items() if block]
                self.statistics = Statistics(self.context.allocator, live)
            return self.statistics

    def reset_totals(self) -> None:
        with self.lock:
            self.start_statistics().reset_totals()

    def record_history(self, history: History | None) -> None:
        with self.lock:
            listeners = self.context.allocator.on_reserve
            if self.history:
                listeners.remove(self.history.reserved)
            self.history = history
            if history:
                listeners.append(history.reserved)

    def snapshot(self) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """Return the segments and the recorded events."""
        with self.lock:
            requested = {block: handle.nbytes for handle, block in self.cached.items()}
            found = list(segments(self.context.allocator, requested, self.history))
            return found, list(self.history.entries) if self.history else []

    def allocation_at(self, address: int) -> Allocation | None:
        with self.lock:
            live = (*self.cached, *self.raw)
        return next((each for each in live if 0 <= address - each.address < each.nbytes), None)
