"""The exact least capacity of a recording, although running out is not monotonic in capacity.

A roomy card keeps a cached segment that a tight one gives back, and a small block that then lands
in it pins it. So nothing is bisected: each replay settles a whole range of capacities, and the
ranges are walked from either end.
"""

import time
from collections.abc import Callable, Iterator

from kvbudget._units import LARGEST_SIZE, format_size
from kvbudget.fitting._rehearsal import Recording

_PROGRESS_SECONDS = 10


class OutOfTime(Exception):
    """``capacity`` is how far the walk had come."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity


def least_capacity(recording: Recording, seconds: float, progress: Callable[[str], None]) -> int:
    """Return the least capacity that fits."""
    return _last(_rising(recording), seconds, "nothing fits below", progress)


def safe_capacity(
    recording: Recording, fitting_bytes: int, seconds: float, progress: Callable[[str], None]
) -> int:
    """Return the least capacity from which every card fits, given one that does."""
    return _last(_falling(recording, fitting_bytes), seconds, "cards fit from", progress)


def _rising(recording: Recording) -> Iterator[int]:
    capacity = recording.floor_bytes
    while True:
        yield capacity
        fits, alike = recording.replay(capacity)
        if fits:
            return
        capacity = alike.stop


def _falling(recording: Recording, fitting_bytes: int) -> Iterator[int]:
    """Cards larger than the one that was tried come last: they matter least, and take longest."""
    safe_from = larger = fitting_bytes
    for safe_from in _fitting_below(recording, fitting_bytes):
        yield safe_from
    for larger in _fitting_below(recording, LARGEST_SIZE):
        if larger <= fitting_bytes:
            return
        yield safe_from
    yield larger


def _fitting_below(recording: Recording, capacity: int) -> Iterator[int]:
    while capacity >= recording.floor_bytes:
        fits, alike = recording.replay(capacity)
        if not fits:
            return
        yield alike.start
        capacity = alike.start - 1


def _last(walk: Iterator[int], seconds: float, claim: str, progress: Callable[[str], None]) -> int:
    started = reported = time.monotonic()
    for capacity in walk:
        now = time.monotonic()
        if now > started + seconds:
            raise OutOfTime(capacity)
        if now > reported + _PROGRESS_SECONDS:
            reported = now
            progress(f"replaying: {claim} {format_size(capacity)}\n")
    return capacity
