"""Telling the user where the fake departs from a real card."""

import sys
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
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in _GO_BETWEENS:
        level, frame = level + 1, frame.f_back
    warnings.warn(f"kvbudget: {message}", RuntimeWarning, stacklevel=level)


def unsupported(message: str) -> UnsupportedError:
    """Make the error for a kernel that cannot run. A library may catch it and choose another."""
    for listener in listeners:
        listener(message)
    return UnsupportedError(message)
