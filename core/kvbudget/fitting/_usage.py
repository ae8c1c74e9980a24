"""How much memory a run used: recorded on a simulated card, or sampled on a real one."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, Literal

import attrs

from kvbudget._capabilities import supports
from kvbudget._measuring.readings import snapshot
from kvbudget.protocols import Capability, Device

_MOST_POINTS = 512


class Timeline:
    """Levels in order, in bounded memory. Points merge to their maximum, so no spike is lost."""

    def __init__(self, levels: Iterable[int] = ()) -> None:
        self.points: list[int] = []
        self.last = 0
        self._count = 0
        self._stride = 1
        for level in levels:
            self.add(level)

    def add(self, level: int) -> None:
        self.last = level
        if self._count % self._stride:
            self.points[-1] = max(self.points[-1], level)
        else:
            if len(self.points) == _MOST_POINTS:
                self.points = list(map(max, self.points[::2], self.points[1::2]))
                self._stride *= 2
            self.points.append(level)
        self._count += 1


@attrs.frozen(kw_only=True)
class Usage:
    """``scope`` is every allocation of a recording, samples of the processes, or of the card."""

    scope: Literal["recording", "processes", "card"]
    timeline: tuple[int, ...] = attrs.field(converter=tuple[int, ...])
    left_bytes: int
    context_bytes: int | None = None
    card_peak_bytes: Sequence[int] = ()
    guarded_bytes: int | None = None

    @property
    def peak_bytes(self) -> int:
        return max(self.timeline)


class Sampler:
    """Reads a real device while another process uses it."""

    def __init__(self, device: Device) -> None:
        self._device: Any = device
        idle = snapshot(device, settle=False)
        self._idle_bytes = idle.used_bytes
        # This process holds a context and nothing else, which shows what the command's costs.
        self._context_bytes = idle.process_bytes
        self._tells_processes_apart = supports(device, Capability.PROCESS_ACCOUNTING)
        self._card = Timeline([0])
        self._processes = Timeline([0])

    def sample(self, pids: Collection[int]) -> None:
        free, total = self._device.mem_get_info()
        self._card.add(max(0, total - free - self._idle_bytes))
        if self._tells_processes_apart:
            self._processes.add((self._device.process_bytes(pids) if pids else None) or 0)

    def usage(self) -> Usage | None:
        """Prefer the processes' own figures, which a driver in a container may never give."""
        own = any(self._processes.points)
        timeline = self._processes if own else self._card
        if not any(timeline.points):
            return None
        scope: Literal["processes", "card"] = "processes" if own else "card"
        return Usage(
            scope=scope,
            timeline=timeline.points,
            left_bytes=timeline.last,
            context_bytes=self._context_bytes,
        )
