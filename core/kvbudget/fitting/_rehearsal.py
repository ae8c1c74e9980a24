"""The contract between `kvbudget fit` and a device that can stand in for a card."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import attrs


@attrs.frozen(kw_only=True)
class Recording:
    """What one run did to a simulated card."""

    levels: Iterable[int]
    """The memory in use after each event."""
    context_bytes: int
    """What a process takes before it allocates anything."""
    left_bytes: int
    """What was still allocated when the processes exited."""
    floor_bytes: int
    """No smaller card could hold what was allocated at one time."""
    refused: bool
    """An allocation failed."""
    ended_refused: bool
    """An allocation failed, and none succeeded after it."""
    skipped_tests: int
    """How many tests did not run, or failed as expected."""
    overflowed: bool
    """The processes would not have fitted on the card together, though each was given room."""
    own_card: bool
    """The program used a card of its own making, which a rerun cannot resize."""
    digest: int
    """The same for runs that allocated alike."""
    doubt: str | None
    """Why the program might allocate otherwise on a card of another size."""
    notes: Sequence[str]
    """Whatever else a reader of the figures should know."""
    replay: Callable[[int], tuple[bool, range]]
    """Tell whether the run fits a capacity, and on which capacities exactly the same happens."""


class Rehearsal(Protocol):
    """What a device's ``rehearsal()`` method returns. Each run has an empty folder of its own."""

    def environment(self, folder: Path, total_bytes: int) -> Mapping[str, str]:
        """Give the variables that make a command use such a card, recording into ``folder``."""

    def recording(self, folder: Path, total_bytes: int) -> Recording | None:
        """Read the finished run, or return None if it asked for no memory."""
