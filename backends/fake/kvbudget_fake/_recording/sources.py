"""The source of running code."""

import ast
import functools
import linecache
from types import FrameType


def package_of(frame: FrameType) -> str:
    return module_of(frame).partition(".")[0]


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def line_of(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


@functools.lru_cache(maxsize=16)
def syntax_tree(filename: str) -> ast.Module | None:
    """Parse a file, or return None where there is no source, as for ``python -c``."""
    try:
        tree = ast.parse("".join(linecache.getlines(filename)))
    except SyntaxError:
        return None
    return tree if tree.body else None
