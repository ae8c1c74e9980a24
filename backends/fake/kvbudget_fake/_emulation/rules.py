"""Rules that stand for compiled operators. Registering one needs no torch."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

from kvbudget import InputError

F = TypeVar("F", bound=Callable[..., Any])

_rules: dict[str, Callable[..., Any]] = {}
_for_the_host: set[str] = set()


def register_rule(*names: str, on_the_host: bool = False) -> Callable[[F], F]:
    """Have the decorated function stand for operators, such as ``"mylib::fused_moe"``.

    It gets the operator's arguments, and allocates with torch what the kernel would: its results,
    and any scratch memory. Arguments that the schema says are written are unknown when it starts.
    A name without an overload covers them all. A later rule replaces an earlier one. A call
    with only CPU tensors keeps the operator's CPU kernel, if it has one, unless ``on_the_host``.
    """
    for name in names or [None]:
        if not (isinstance(name, str) and re.fullmatch(r"\w+::\w+(\.\w+)?", name)):
            raise InputError(f"name an operator as in 'library::operator', not {name!r}")
        if name.startswith(("aten::", "c10d::")):
            raise InputError(f"{name} is torch's own, and takes no rule")

    def register(function: F) -> F:
        _rules.update(dict.fromkeys(names, function))
        (_for_the_host.update if on_the_host else _for_the_host.difference_update)(names)
        return function

    return register


def rule_for(name: str) -> Callable[..., Any] | None:
    return _rules.get(name) or _rules.get(name.partition(".")[0])


def replaces_cpu_kernel(name: str) -> bool:
    return not _for_the_host.isdisjoint({name, name.partition(".")[0]})
