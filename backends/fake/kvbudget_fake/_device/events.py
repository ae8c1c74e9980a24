"""What a fake device tells its observers."""

from typing import Any, Literal

import attrs

Kind = Literal[
    "open",
    "allocate",
    "release",
    "malloc",
    "free",
    "empty_cache",
    "create_pool",
    "release_pool",
    "configure",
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
