"""One call at a time on a card, whether from threads or from finalizers."""

import threading
from collections import deque
from collections.abc import Callable


class CardLock:
    """A lock whose block is told whether it interrupts another on the same thread.

    The garbage collector can run a tensor's finalizer in the middle of an allocation. What that
    would change has to ``postpone`` itself until the interrupted call is over.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._depth = 0
        self._postponed: deque[Callable[[], object]] = deque()
        self._catching_up = False

    def __enter__(self) -> bool:
        self._lock.acquire()
        self._depth += 1
        return self._depth > 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        try:
            if self._postponed and not self._depth and not self._catching_up:
                self._catch_up()
        finally:
            self._lock.release()

    def postpone(self, call: Callable[[], object]) -> None:
        self._postponed.append(call)

    def _catch_up(self) -> None:
        self._catching_up = True
        try:
            while self._postponed:
                self._postponed.popleft()()
        finally:
            self._catching_up = False
