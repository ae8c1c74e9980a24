"""The exact least capacity of a recording, although running out is not monotonic in capacity.

A roomy card keeps a cached segment that a tight one gives back, and a small block that then lands
in it pins it. So nothing is bisected: each replay settles a whole range of capacities, and the
ranges are walked from either end.
"""

from collections.abc import Iterator

from kvbudget._units import LARGEST_SIZE
from kvbudget.fitting._rehearsal import Recording


def safe_capacities(recording: Recording) -> Iterator[int]:
    """Yield ever smaller capacities from which every card fits; the last is the least such."""
    capacity = LARGEST_SIZE
    while capacity >= recording.floor_bytes:
        fits, alike = recording.replay(capacity)
        if not fits:
            return
        yield alike.start
        capacity = alike.start - 1


def possible_capacities(recording: Recording, safe_from: int) -> Iterator[int]:
    """Yield ever larger capacities below which no card fits; the last is the least that does."""
    capacity = recording.floor_bytes
    while capacity < safe_from:
        yield capacity
        fits, alike = recording.replay(capacity)
        if fits:
            return
        capacity = alike.stop
    yield safe_from
