"""The contract between `kvbudget fit` or `run` and a device that can stand in for cards."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Protocol, runtime_checkable

import attrs


@attrs.frozen(kw_only=True)
class TestMemory:
    """``used_bytes`` is what the guard measures of a test's body.

    ``peak_bytes`` is the most on any one card meanwhile, fixtures and other processes included.
    """

    __test__ = False

    name: str
    used_bytes: int
    peak_bytes: int | None = None


@attrs.frozen(kw_only=True)
class Recording:
    """What one run did to a simulated card or, of several cards, to the fullest."""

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
    unhandled_refusal: bool = False
    """An allocation failed with no handler above it, so its thread or process left work undone."""
    card_peak_bytes: Sequence[int] = ()
    """The peak of each card."""
    guarded_bytes: int | None = None
    """The most that one process held on one card, besides its context."""
    tests: Sequence[TestMemory] | None = None
    """The pytest tests that ran, or None if they were not followed."""
    process_ids: Collection[int] | None = None
    """The processes that were shown the simulated cards, or None if that is not known."""
    unmeasured: str | None = None
    """Why some of the command's work is known to be missing from the recording."""


class Rehearsal(Protocol):
    """What a device's ``rehearsal()`` method returns. Each run has an empty folder of its own."""

    def environment(self, folder: Path, total_bytes: int) -> Mapping[str, str]:
        """Give the variables that make a command use such a card, recording into ``folder``."""

    def recording(self, folder: Path, total_bytes: int) -> Recording | None:
        """Read the finished run, or return None if it asked for no memory."""


@attrs.frozen(kw_only=True)
class LaunchReport:
    """Each card's peak, the processes that were shown the cards, and a pickled memory snapshot."""

    peak_bytes: Sequence[int]
    process_ids: Collection[int]
    notes: Sequence[str] = ()
    snapshot: bytes | None = None


@runtime_checkable
class Launcher(Protocol):
    """A rehearsal that also serves `kvbudget run`, which needs no record of each allocation."""

    def launch(self, folder: Path, *, snapshot: bool) -> Mapping[str, str]:
        """Give the variables that make a command use the cards. The folder is empty."""

    def report(self, folder: Path, *, snapshot: bool) -> LaunchReport:
        """Read the finished run."""
