"""Putting variables' values into text, as a shell or compose would."""

import re
from collections.abc import Mapping

from kvbudget._errors import InputError
from kvbudget.launches._launch import unresolved, unresolved_in
from kvbudget.launches._text import LARGEST_SOURCE

_BRACED = r"\$\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+\}"
_COMMAND = r"\$\((?:[^()]|\((?:[^()]|\([^()]*+\))*+\))*+\)|`[^`]*+`"
EXPANSION = rf"{_BRACED}|{_COMMAND}|\$(?:[A-Za-z_]\w*+|[\d@*#?!])"
_PARAMETER = re.compile(r"(\w+|[@*])(?:\[[@*]\])?(?:(:?)([-=+?])(.*))?", re.DOTALL)
_DEEPEST = 16


def expand(
    text: str, values: Mapping[str, str], escape: str = r"\\[$`\"\\]", depth: int = 0
) -> str:
    """Expand text that stands as if in double quotes. ``escape`` matches a literal's two marks."""

    size = 0

    def replace(found: re.Match[str]) -> str:
        nonlocal size
        text = found[0][1] if found[1] else value_of(found[0], values, depth)
        size += len(text)
        if size > LARGEST_SOURCE or depth > _DEEPEST:
            raise InputError(
                "the variables expand past the limits of size and depth; simplify them"
            )
        return text

    return re.sub(rf"({escape})|{EXPANSION}", replace, text)


def value_of(expansion: str, values: Mapping[str, str], depth: int = 0) -> str:
    """What is computed stays unknown, and is not quoted, as it may hold a secret."""
    if expansion.startswith(("$(", "`")):
        return unresolved("a $(...) in the command")
    inner = expansion[2:-1] if expansion.startswith("${") else expansion[1:]
    found = _PARAMETER.fullmatch(inner)
    if not found:
        return unresolved("$" + "".join(re.findall(r"\w+", inner)[:1]))
    name, colon, operator, other = found.groups()
    if name in ("@", "*"):
        return values.get("@", "")  # A script's own arguments are those given to kvbudget.
    value = values.get(name)
    if value and unresolved_in(value):
        return value
    is_set = bool(value) if colon else value is not None
    if operator == "+" and not is_set:
        return ""
    if operator == "+" or (operator in ("-", "=") and not is_set):
        quoted = re.fullmatch(r"\"([^\"]*)\"|'([^']*)'", other)
        return (
            quoted[2]
            if quoted and quoted[2]
            else expand((quoted[1] or "") if quoted else other, values, depth=depth + 1)
        )
    return unresolved(f"${name}") if value is None else value


def read_variables(text: str) -> dict[str, str]:
    """Read the ``NAME=VALUE`` lines of an environment file."""
    lines = re.findall(r"^[ \t]*(?:export +)?(\w+) *= *(.*)", text, re.MULTILINE)
    quoted = ((name, re.match(r"([\"'])(.*?)\1", value), value) for name, value in lines)
    return {
        name: found[2] if found else value.partition(" #")[0].strip()
        for name, found, value in quoted
    }
