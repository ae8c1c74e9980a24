"""Being told whenever a device's memory may have changed, and by which line."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any

from kvbudget._capabilities import supports
from kvbudget.protocols import Capability

Line = tuple[str, int]
"""A file name and a line number."""

_MACHINERY = sys.stdlib_module_names | {"torch", "torch_npu", "_pytest", "pluggy", "attr"}


def reports_events(device: object) -> bool:
    return supports(device, Capability.OBSERVATION)


def follow(device: Any, changed: Callable[[Line], None]) -> AbstractContextManager[None]:
    """Call ``changed`` after each event of a device that reports them, or else after each line."""
    return _follow_events(device, changed) if reports_events(device) else _follow_lines(changed)


def _is_callers(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package not in _MACHINERY and package.partition("_")[0] != "kvbudget"


def _callers_frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        if _is_callers(frame):
            yield frame
        frame = frame.f_back


def _callers_line(frame: FrameType | None) -> Line:
    caller = next(_callers_frames(frame), None)
    return ("<unknown>", 0) if caller is None else (caller.f_code.co_filename, caller.f_lineno)


@contextmanager
def _follow_events(device: Any, changed: Callable[[Line], None]) -> Iterator[None]:
    def notify(event: Any) -> None:
        if event.kind not in ("reading", "close"):
            changed(_callers_line(sys._getframe()))

    with device.observe(notify):
        yield


@contextmanager
def _follow_lines(changed: Callable[[Line], None]) -> Iterator[None]:
    running = _callers_line(sys._getframe())

    def trace(frame: FrameType, event: str, _argument: object) -> Any:
        nonlocal running
        if not _is_callers(frame):
            return None
        changed(running)
        running = _callers_line(frame.f_back if event == "return" else frame)
        return trace

    # A trace function reaches only new frames, unless it is also set on those already running.
    frames = {frame: frame.f_trace for frame in _callers_frames(sys._getframe())}
    previous = sys.gettrace()
    for frame in frames:
        frame.f_trace = trace
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)
        for frame, its_trace in frames.items():
            frame.f_trace = its_trace
        changed(running)
