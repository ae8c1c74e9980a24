"""The contract between `kvbudget fit` and a device that can stand in for a card."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Protocol

import attrs


@attrs.frozen(kw_only=True)
class Recording:
    """What one run did to a simulated card.

    ``levels`` is the memory in use after each event, of which ``context_bytes`` is there before
    the first. ``left_bytes`` was still allocated at exit, and ``refused`` says that an allocation
    failed. Runs that allocated alike have the same ``digest``. ``doubt`` says why the program
    might allocate otherwise on a card of another size.
    """

    levels: Iterable[int]
    context_bytes: int
    left_bytes: int
    refused: bool
    digest: str
    doubt: str | None


class Rehearsal(Protocol):
    """What a device's ``rehearsal()`` method returns. Each run has an empty folder of its own."""

    def environment(self, folder: Path, total_bytes: int) -> Mapping[str, str]:
        """Give the variables that make a command use such a card, recording into ``folder``."""

    def recording(self, folder: Path) -> Recording | None:
        """Read the finished run, or return None if it allocated nothing."""

    def replay(self, folder: Path) -> Iterator[tuple[int, bool]]:
        """Yield ``(capacity, fits)`` from the largest card down, until nothing lower can fit.

        ``fits`` holds from that capacity up to, but not including, the one yielded before it.
        """
