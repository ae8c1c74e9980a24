"""Hearing of calls that their owner does not announce."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def calling_first(owner: object, name: str, callback: Callable[..., object]) -> Iterator[None]:
    """Within the block, ``owner.name(*arguments)`` first calls ``callback(*arguments)``."""
    original, inherited = getattr(owner, name), name not in vars(owner)
    active = True

    @functools.wraps(original)
    def hooked(*arguments: Any, **options: Any) -> Any:
        if active:
            callback(*arguments)
        return original(*arguments, **options)

    vars(owner)[name] = hooked
    try:
        yield
    finally:
        # Blocks in two threads may end in either order, so a hook under a later one just idles.
        active = False
        if vars(owner).get(name) is hooked:
            vars(owner)[name] = original
            if inherited:
                del vars(owner)[name]
