"""What a fake device tells its observers."""

from collections.abc import Callable
from typing import Any, Literal

import attrs

from kvbudget_fake._ledger import Ledger
from kvbudget_fake._settings import Settings

Kind = Literal[
    "allocate",
    "release",
    "malloc",
    "free",
    "empty_cache",
    "create_pool",
    "release_pool",
    "refusal",
    "reading",
    "close",
]


@attrs.frozen(kw_only=True, eq=False)
class Event:
    """One finished call. A ``reading`` is one that revealed the card's free or total memory."""

    kind: Kind
    nbytes: int = 0
    handle: Any = None
    stream: int = 0
    pool: Any = None


observer_makers: list[Callable[[Settings, Ledger], Callable[[Event], object]]] = []
"""Each is asked for an observer of every fake device that this process goes on to make."""

warning_listeners: list[Callable[[str], object]] = []
"""Each is told every warning of the emulation, which the program's own filters may hide."""
