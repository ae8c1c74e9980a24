"""Finding code on the stack that would catch running out of memory, before it has done so."""

import ast
import builtins
import functools
from types import FrameType

from kvbudget_fake._recording.sources import line_of, module_of, package_of, syntax_tree

# These catch every error only to report it.
_RUNNERS = frozenset(
    {
        *("_pytest", "pytest", "pluggy", "xdist", "execnet", "unittest", "hypothesis", "doctest"),
        *("runpy", "importlib", "threading", "multiprocessing", "concurrent", "asyncio", "click"),
        *("contextlib", "site", "torch", "kvbudget", "kvbudget_fake"),
    }
)
_BACKGROUND = "threading", "asyncio.events", "concurrent.futures", "multiprocessing.pool"
_SWALLOWING_BLOCKS = frozenset({"suppress", "raises", "assertRaises", "assertRaisesRegex"})


def catching_line(frame: FrameType | None) -> str | None:
    """Name the innermost line on the stack that a handler covers. It errs towards finding one."""
    while frame is not None:
        if frame.f_code.co_exceptiontable and package_of(frame) not in _RUNNERS:
            covered = _covered_lines(frame.f_code.co_filename)
            if covered is None or frame.f_lineno in covered:
                return line_of(frame)
        frame = frame.f_back
    return None


def in_background(frame: FrameType | None) -> bool:
    """Say whether an error here would end only a thread, a task or a pool's job."""
    while frame is not None:
        if module_of(frame).startswith(_BACKGROUND):
            return True
        frame = frame.f_back
    return False


@functools.cache
def _covered_lines(filename: str) -> frozenset[int] | None:
    """List the lines of a file that are under a handler, or None where there is no source."""
    tree = syntax_tree(filename)
    if tree is None:
        return None
    lines: set[int] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Try | ast.TryStar):
            catches = any(map(_handler_catches, node.handlers))
        elif isinstance(node, ast.With):
            catches = any(_block_catches(item.context_expr) for item in node.items)
        else:
            continue
        if catches:
            lines.update(range(node.lineno, (node.body[-1].end_lineno or 0) + 1))
    return frozenset(lines)


def _handler_catches(handler: ast.ExceptHandler) -> bool:
    leaves = ast.Return | ast.Continue | ast.Break
    if isinstance(handler.body[-1], ast.Raise) and not any(
        isinstance(node, leaves) for node in ast.walk(handler)
    ):
        return False
    return handler.type is None or _may_match(handler.type)


def _block_catches(manager: ast.expr) -> bool:
    return (
        isinstance(manager, ast.Call)
        and ast.unparse(manager.func).rpartition(".")[2] in _SWALLOWING_BLOCKS
        and any(map(_may_match, manager.args))
    )


def _may_match(classes: ast.expr) -> bool:
    if isinstance(classes, ast.Tuple):
        return any(map(_may_match, classes.elts))
    builtin = getattr(builtins, ast.unparse(classes), None)
    # torch's error is a RuntimeError. A name that is not built in could stand for anything.
    return not isinstance(builtin, type) or issubclass(RuntimeError, builtin)
