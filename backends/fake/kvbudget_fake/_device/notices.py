"""Telling the user where the fake departs from a real card."""

import sys
import traceback
import warnings
from collections.abc import Callable
from types import FrameType

from kvbudget import UnsupportedError

_GO_BETWEENS = "torch", "triton", "kvbudget", "kvbudget_fake", "contextlib"

listeners: list[Callable[[str], object]] = []
"""Each is told every warning and refusal, which the program's filters and handlers may hide."""


def warn(message: str) -> None:
    """Point the warning at the first caller outside torch and the fake."""
    for listener in listeners:
        listener(message)
    level = next((level for level, frame in _frames() if _is_callers(frame)), 1)
    warnings.warn(f"kvbudget: {message}", RuntimeWarning, stacklevel=level)


def calling_line() -> str:
    lines = (f"{f.f_code.co_filename}:{f.f_lineno}" for _, f in _frames() if _is_callers(f))
    return next(lines, "an unknown line")


def _frames() -> list[tuple[int, FrameType]]:
    """List the caller's frames, each with its ``stacklevel``."""
    return list(enumerate((frame for frame, _ in traceback.walk_stack(sys._getframe(1))), 1))


def _is_callers(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in _GO_BETWEENS


def unsupported(message: str) -> UnsupportedError:
    """Make the error for a kernel that cannot run. A library may catch it and choose another."""
    for listener in listeners:
        listener(message)
    return UnsupportedError(message)
