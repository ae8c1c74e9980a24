"""Finding, in a Triton kernel's source, the arguments that it may write through.

It follows pointers through assignments and calls, in any order, so it errs towards finding one.
"""

import ast
import builtins
import functools
import inspect
import re
import textwrap
from collections.abc import Iterable
from typing import Any

MADE_POINTER = "*"
"""Stands among the arguments for a pointer that the kernel makes from an integer."""

_WRITES = re.compile(r"store|atomic|scatter")
_OPAQUE = re.compile(r"asm|extern|copy|tma")
_READS = re.compile(r"load|atomic|gather")
_TYPES = {"dtype", "type", "element_ty", "shape"}

Names = frozenset[str]


def is_kernel(value: object) -> bool:
    return hasattr(value, "arg_names") and hasattr(value, "src")


@functools.cache
def written_arguments(kernel: Any) -> Names:
    return _Analysis(kernel, ()).written


class _Analysis:
    def __init__(self, kernel: Any, callers: tuple[Any, ...]) -> None:
        function = inspect.unwrap(kernel.fn)
        cells = (cell.cell_contents for cell in function.__closure__ or ())
        closure = dict(zip(function.__code__.co_freevars, cells, strict=True))
        self._scope = {**vars(builtins), **function.__globals__, **closure}
        self._callers = (*callers, kernel)
        self._roots: dict[str, Names] = {name: frozenset({name}) for name in kernel.arg_names}
        nodes = list(ast.walk(_body(kernel)))
        while any([self._assign(node) for node in nodes]):  # noqa: C419 (each must be tried)
            pass
        self.written = _union(self._writes(node) for node in nodes if isinstance(node, ast.Call))
        returns = (node.value for node in nodes if isinstance(node, ast.Return) and node.value)
        self.returned = _union(map(self._roots_of, returns))

    def _assign(self, node: ast.AST) -> bool:
        """Let the names that a statement binds inherit its value's roots. Say if any gained one."""
        match node:
            case ast.Assign(targets=targets, value=value):
                pass
            case (
                ast.AugAssign(target=target, value=value)
                | ast.AnnAssign(target=target, value=ast.expr() as value)
                | ast.NamedExpr(target=target, value=value)
                | ast.For(target=target, iter=value)
                | ast.comprehension(target=target, iter=value)
            ):
                targets = [target]
            case _:
                return False
        roots, changed = self._roots_of(value), False
        for name in (n.id for each in targets for n in ast.walk(each) if isinstance(n, ast.Name)):
            changed |= name not in self._roots or not roots <= self._roots[name]
            self._roots[name] = roots | self._roots.get(name, frozenset())
        return changed

    def _roots_of(self, node: ast.AST) -> Names:
        """Name the arguments that an expression may point into."""
        if isinstance(node, ast.Name):
            return self._roots.get(node.id, frozenset())
        if isinstance(node, ast.Attribute) and node.attr in _TYPES:
            return frozenset()
        if isinstance(node, ast.Call):
            if callee := self._callee(node):
                return self._through(node, callee[0], callee[1].returned)
            if _READS.search(_last_name(node)):
                return frozenset()
            if _last_name(node) in ("to", "cast") and any(map(self._is_pointer_type, _given(node))):
                return frozenset({MADE_POINTER}) | self._roots_of(node.func)
        return _union(map(self._roots_of, ast.iter_child_nodes(node)))

    def _is_pointer_type(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Attribute) and node.attr in ("dtype", "type"):
            return bool(self._roots_of(node.value))
        if isinstance(node, ast.Name):  # A type that was given a name, or passed in.
            return "pointer" in type(getattr(self._scope.get(node.id), "value", 0)).__name__ or (
                bool(re.search("ptr|pointer", node.id))
            )
        return bool(re.search(r"pointer_type|\bpi32_t", ast.unparse(node)))

    def _writes(self, call: ast.Call) -> Names:
        if callee := self._callee(call):
            return self._through(call, callee[0], callee[1].written)
        name, target = _last_name(call), self._resolve(call.func)
        receiver = self._roots_of(call.func)
        if _WRITES.search(name):
            pointers = [
                *call.args[:1],
                *(k.value for k in call.keywords if k.arg in ("pointer", "desc")),
            ]
            return receiver or _union(map(self._roots_of, pointers))
        is_method = isinstance(call.func, ast.Attribute) and target is None
        module = str(getattr(target, "__module__", None))
        if (is_method or module.startswith(("triton", "builtins"))) and not _OPAQUE.search(name):
            return frozenset()
        return _union(map(self._roots_of, _given(call)))

    def _resolve(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute):
            return getattr(self._resolve(node.value), node.attr, None)
        is_global = isinstance(node, ast.Name) and node.id not in self._roots
        return self._scope.get(node.id) if isinstance(node, ast.Name) and is_global else None

    def _callee(self, call: ast.Call) -> "tuple[Any, _Analysis] | None":
        target = self._resolve(call.func)
        spreads = any(isinstance(each, ast.Starred) for each in call.args)
        if not is_kernel(target) or target in self._callers or spreads:
            return None
        return target, _analysed(target, self._callers)

    def _through(self, call: ast.Call, kernel: Any, names: Names) -> Names:
        given = dict(zip(kernel.arg_names, call.args, strict=False))
        given |= {each.arg: each.value for each in call.keywords}
        passed = (self._roots_of(given[name]) for name in names if name in given)
        return _union(passed) | (names & {MADE_POINTER})


_analysed = functools.cache(_Analysis)


def _body(kernel: Any) -> ast.Module:
    """Leave out the decorators and the parameters' annotations."""
    (definition,) = ast.parse(textwrap.dedent(kernel.src)).body
    assert isinstance(definition, ast.FunctionDef)
    return ast.Module(definition.body, [])


def _given(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(each.value for each in call.keywords)]


def _last_name(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", getattr(call.func, "id", "")))


def _union(sets: Iterable[Names]) -> Names:
    return frozenset().union(*sets)
