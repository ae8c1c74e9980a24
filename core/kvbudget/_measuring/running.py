"""Running a workload to its end, so that none of it goes unmeasured."""

import sys
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from kvbudget._errors import InputError
from kvbudget._measuring.hooks import calling_first

_THREAD_WAIT_SECONDS = 1


def call(workload: Callable[[], object]) -> object:
    """Call the workload, and wait for any futures that it returns."""
    if not callable(workload):
        raise InputError(f"pass the function that runs the workload, not its result, {workload!r}")
    earlier = _tasks()
    result = workload()
    if left := _tasks() - earlier:
        raise InputError(
            f"the workload left {len(left)} asyncio tasks, so their work did not run; profile it "
            "in a thread, as lambda: asyncio.run(work())"
        )
    future_type: Any = getattr(sys.modules.get("concurrent.futures"), "Future", ())
    parts = list(result.values()) if isinstance(result, dict) else result
    for each in parts if isinstance(parts, list | tuple | set) else [parts]:
        if isinstance(each, future_type):
            each.result()
        elif isinstance(each, Awaitable | AsyncGeneratorType | GeneratorType | map):
            if isinstance(each, CoroutineType):
                each.close()
            raise InputError(
                "the workload is a coroutine or a generator, so it did not run; pass a plain "
                "function, such as lambda: asyncio.run(work())"
            )
    return result


def _tasks() -> set[object]:
    """Those of this thread's running loop, which cannot start before the workload returns."""
    with suppress(KeyError, RuntimeError):
        return set(sys.modules["asyncio"].all_tasks())
    return set()


def call_with_threads(workload: Callable[[], object]) -> list[str]:
    """Also raise what a thread of its making raised. Return notes on threads that outlast it."""
    earlier = set(threading.enumerate())
    failures: list[BaseException] = []

    def note_failure(failure: Any) -> None:
        if failure.thread not in earlier and isinstance(failure.exc_value, Exception):
            failures.append(failure.exc_value)

    with calling_first(threading, "excepthook", note_failure):
        call(workload)
        started = [each for each in threading.enumerate() if each not in earlier]
        # Daemons and a pool's idle workers are meant to stay.
        workers = [each for each in started if not (each.daemon or "ThreadPool" in each.name)]
        deadline = time.monotonic() + _THREAD_WAIT_SECONDS
        for thread in filter(threading.Thread.is_alive, workers):
            thread.join(max(0, deadline - time.monotonic()))
    if failures:
        raise failures[0]
    return [
        f"the workload left the thread {thread.name!r} running, and what it does later is not "
        "measured; join it inside the workload"
        for thread in workers
        if thread.is_alive()
    ]
