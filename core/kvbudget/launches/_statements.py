"""Dividing a shell script into statements."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from kvbudget._errors import InputError
from kvbudget.launches._variables import EXPANSION

# shlex forgets which quotes a word had, and expansion depends on them. So words are found first.
PIECE = rf"""'[^']*+'|"(?:\\.|{EXPANSION}|[^"\\])*+"|{EXPANSION}|\\.|[^\s'"\\$`;&|<>()]++|\$"""
_TOKEN = re.compile(
    r"(?P<blank>(?:[^\S\n]|\\[^\S\n]*\n)++|#[^\n]*)"
    r"|<<(?!<)-?[ \t]*(?P<heredoc>[\"'\\]?\w+[\"']?)"
    r"|(?P<redirect>(?:\d|&)?(?:>>?|<{1,3})&?)"
    r"|(?P<function>\([ \t]*\))"
    r"|(?P<end>\n|&&|\|\||[;&|()])"
    rf"|(?P<word>(?:(?!\\[^\S\n]*\n)(?:{PIECE})|\\\n(?=\S))++)"
    r"|(?P<stray>.)",
    re.DOTALL,
)
BETWEEN_ITEMS = "\x1f"


class Statement(NamedTuple):
    words: list[str]
    line: int
    conditional: bool
    target: str | None
    heredoc: tuple[str, str] | None
    defines: str | None = None


def statements(text: str) -> Iterator[Statement]:
    position, line, first_line = 0, 1, 1
    words: list[str] = []
    array: list[str] | None = None
    target, heredoc, redirect, conditional = None, None, "", False
    while token := _TOKEN.match(text + "\n" if position == len(text) else text, position):
        position = token.end()
        if not words:
            first_line = line
        line += token[0].count("\n")
        if token["stray"]:
            raise InputError(f"the quote or expansion on line {line} never ends; mend it")
        if token["word"]:
            if not redirect:
                (words if array is None else array).append(token["word"])
            elif redirect in (">", "1>"):
                target = token["word"]
            redirect = ""
        elif token["redirect"]:
            redirect = token["redirect"]
        elif token["heredoc"]:
            name = token["heredoc"].strip("\"'\\")
            found = re.compile(rf"\n(.*?)^[ \t]*{name}[ \t]*$", re.DOTALL | re.MULTILINE)
            body = found.match(text, max(text.find("\n", position), position))
            if not body:
                raise InputError(f"the here-document on line {line} never ends; mend it")
            heredoc = token["heredoc"], body[1]
            text = text[: body.start()] + "\n" * body[0].count("\n") + text[body.end() :]
        elif token["function"] and words and words[-1].endswith("="):
            words[-1] += BETWEEN_ITEMS
        elif token["function"]:
            words = ["function", *words[-1:]]
        elif token["end"] == "(" and words and words[-1].endswith("="):
            array = []
        elif token["end"] == ")" and array is not None:
            words[-1] += BETWEEN_ITEMS + BETWEEN_ITEMS.join(array)
            array = None
        elif token["end"] and array is None and (words or token["end"] != "\n"):
            defines = words[1] if words[1:] and words[0] == "function" else None
            yield Statement(
                words[2 * bool(defines) :], first_line, conditional, target, heredoc, defines
            )
            tested = words[:1] in (["["], ["[["], ["test"])
            conditional = token["end"] == "||" or (token["end"] == "&&" and (tested or conditional))
            words, target, heredoc, redirect = [], None, None, ""


def function_body(header: Statement, rest: Iterator[Statement]) -> Iterator[Statement]:
    """Take the statements of the function that ``header`` begins, up to its closing brace."""
    depth = None
    for statement in chain([header._replace(defines=None)], rest):
        yield statement
        if braces := [each for each in statement.words if each in ("{", "}")]:
            depth = (depth or 0) + braces.count("{") - braces.count("}")
        if depth == 0:
            return
