"""Telling a program that may act on the card's size from one that only prints it."""

import ast
import functools
import itertools
import sys
from types import CodeType, FrameType

from kvbudget_fake._recording.sources import line_of, module_of, package_of, syntax_tree

_GO_BETWEENS = sys.stdlib_module_names | {"torch", "kvbudget", "kvbudget_fake", "attr"}
# The guard and the watcher read the card for their own measurements.
_BYSTANDERS = ("kvbudget.testing.",)
_READERS = frozenset({"mem_get_info", "get_memory_info", "total_memory", "describe", "snapshot"})
_PRINTERS = frozenset({"print", "debug", "info", "warning", "error", "critical"})
_CONVERTERS = frozenset({"int", "float", "round", "str", "format", "format_size"})
_CARRIERS = (
    *(ast.BinOp, ast.UnaryOp, ast.Attribute, ast.Tuple, ast.List, ast.Starred, ast.keyword),
    *(ast.JoinedStr, ast.FormattedValue),
)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Module)


def acting_line(frame: FrameType | None) -> str | None:
    """Name the line that is reading the card, unless it is plain that the figure is only shown."""
    while frame is not None and package_of(frame) in _GO_BETWEENS:
        if module_of(frame).startswith(_BYSTANDERS):
            return None
        frame = frame.f_back
    if frame is None:
        return "an unknown line"
    shown = _only_shown(frame.f_code, frame.f_lasti, is_script=module_of(frame) == "__main__")
    return None if shown else line_of(frame)


@functools.cache
def _only_shown(code: CodeType, offset: int, *, is_script: bool) -> bool:
    tree = syntax_tree(code.co_filename)
    if tree is None:
        return False
    _, end_line, _, end_column = next(itertools.islice(code.co_positions(), offset // 2, None))
    # The first in this order is the outermost, so a call comes before the name that it calls.
    for node in ast.walk(tree):
        if (
            isinstance(node, ast.Call | ast.Attribute)
            and (node.end_lineno, node.end_col_offset) == (end_line, end_column)
            and _last_name(node)
            in _READERS | _PRINTERS  # A card's properties read it as they print.
        ):
            return _Flow(tree, is_script=is_script).ends_in_print(node)
    return False


def _last_name(node: ast.expr) -> str:
    return ast.unparse(node.func if isinstance(node, ast.Call) else node).rpartition(".")[2]


class _Flow:
    """Follows a value through arithmetic and variables. Any other use may change the program."""

    def __init__(self, tree: ast.Module, *, is_script: bool) -> None:
        self._parents = {
            child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)
        }
        self._is_script = is_script
        self._followed: set[tuple[ast.AST, str]] = set()

    def ends_in_print(self, node: ast.AST) -> bool:
        match parent := self._parents[node]:
            case ast.Expr():
                return True
            case ast.Call() if node is not parent.func:
                name = _last_name(parent)
                return name in _PRINTERS or (name in _CONVERTERS and self.ends_in_print(parent))
            case ast.Subscript() if node is parent.value:
                return self.ends_in_print(parent)
            case ast.Assign():
                return all(map(self._holder_is_only_printed, parent.targets))
        return isinstance(parent, _CARRIERS) and self.ends_in_print(parent)

    def _holder_is_only_printed(self, target: ast.expr) -> bool:
        if isinstance(target, ast.Tuple):
            return all(map(self._holder_is_only_printed, target.elts))
        if not isinstance(target, ast.Name):
            return False
        scope: ast.AST = target
        while not isinstance(scope, _SCOPES):
            scope = self._parents[scope]
        if isinstance(scope, ast.ClassDef) or (
            isinstance(scope, ast.Module) and not self._is_script
        ):
            return False  # Code elsewhere can reach it.
        if (scope, target.id) in self._followed:
            return True
        self._followed.add((scope, target.id))
        for node in ast.walk(scope):
            match node:
                case ast.Global(names) | ast.Nonlocal(names) if target.id in names:
                    return False
                case ast.Name(target.id, ast.Load()) if not self.ends_in_print(node):
                    return False
        return True
