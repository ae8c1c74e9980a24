"""The commands of a shell script, with the variables that can be known without running it."""

import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from kvbudget._errors import InputError
from kvbudget.launches._launch import unresolved, unresolved_in
from kvbudget.launches._text import LARGEST_SOURCE
from kvbudget.launches._variables import EXPANSION, expand, value_of

# shlex forgets which quotes a word had, and expansion depends on them. So words are found first.
_PIECE = rf"""'[^']*+'|"(?:\\.|{EXPANSION}|[^"\\])*+"|{EXPANSION}|\\.|[^\s'"\\$`;&|<>()]++|\$"""
_TOKEN = re.compile(
    r"(?P<blank>(?:[^\S\n]|\\[^\S\n]*\n)++|#[^\n]*)"
    r"|<<(?!<)-?[ \t]*(?P<heredoc>[\"'\\]?\w+[\"']?)"
    r"|(?P<redirect>(?:\d|&)?(?:>>?|<{1,3})&?)"
    r"|(?P<end>\n|&&|\|\||[;&|()])"
    rf"|(?P<word>(?:(?!\\[^\S\n]*\n)(?:{_PIECE})|\\\n(?=\S))++)"
    r"|(?P<stray>.)",
    re.DOTALL,
)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_OPENERS = ("if", "case", "for", "while", "until", "select")
_CLOSERS = ("fi", "esac", "done")
_KEYWORDS = ("then", "else", "elif", "do", "!", "{", "}", "function")
_DECLARERS = ("export", "local", "declare", "readonly", "typeset")
_BETWEEN_ITEMS = "\x1f"


class Command(NamedTuple):
    """``variables`` are those that the script exports to it, and ``files`` what it has written."""

    words: list[str]
    variables: dict[str, str]
    files: dict[str, str]
    line: int


class _Statement(NamedTuple):
    words: list[str]
    line: int
    conditional: bool
    target: str | None
    heredoc: tuple[str, str] | None


def commands(
    text: str, environment: Mapping[str, str], wanted: re.Pattern[str]
) -> Iterator[Command]:
    """Give each command that has a word like ``wanted``, whether or not a branch would reach it."""
    shell, depth, size = _Shell(environment), 0, 0
    for statement in _statements(text):
        words = statement.words
        while words and words[0] in (*_OPENERS, *_CLOSERS, *_KEYWORDS):
            depth += (words[0] in _OPENERS) - (words[0] in _CLOSERS)
            if words[0] in ("for", "select") and words[1:]:
                shell.forget(words[1])
                words = words[:1]
            words = words[1:]
        command, own = shell.run(words, certain=depth <= 0 and not statement.conditional)
        if statement.heredoc and statement.target:
            marker, body = statement.heredoc
            content = expand(body, shell.values, r"\\[$`\\]") if marker.isidentifier() else body
            shell.files[shell.joined(statement.target)] = content
        size += sum(map(len, command))
        if size + shell.size > 8 * LARGEST_SOURCE:
            raise InputError("the script's variables expand past the limit of size; simplify them")
        if any(map(wanted.search, command)):
            size += len(shell.exported) + len(shell.files)
            exported = {name: shell.values[name] for name in shell.exported if name in shell.values}
            yield Command(command, exported | own, dict(shell.files), statement.line)


def _statements(text: str) -> Iterator[_Statement]:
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
        elif token["end"] == "(" and words and words[-1].endswith("="):
            array = []
        elif token["end"] == ")" and array is not None:
            words[-1] += _BETWEEN_ITEMS + _BETWEEN_ITEMS.join(array)
            array = None
        elif token["end"] and array is None and (words or token["end"] != "\n"):
            yield _Statement(words, first_line, conditional, target, heredoc)
            tested = words[:1] in (["["], ["[["], ["test"])
            conditional = token["end"] == "||" or (token["end"] == "&&" and (tested or conditional))
            words, target, heredoc, redirect = [], None, None, ""


class _Shell:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._given = environment
        self.values = dict(environment)
        self.exported: dict[str, None] = {}
        self.files: dict[str, str] = {}
        self.size = 0

    def forget(self, name: str) -> None:
        """The user's own value, if there is one, says which of several is meant."""
        self.values[name] = self._given.get(name, unresolved(f"${name}"))

    def run(self, words: list[str], *, certain: bool) -> tuple[list[str], dict[str, str]]:
        """Take a statement's assignments, and give its command with the variables before it."""
        declarer = words[0] if words and words[0] in _DECLARERS else None
        assigned: dict[str, str] = {}
        words = words[bool(declarer) :]
        count = 0
        for count, word in enumerate([*words, ""]):  # noqa: B007
            if found := _ASSIGNMENT.fullmatch(word):
                assigned[found[1]] = self._assigned(*found.groups())
            elif not declarer:
                break
        if declarer == "export":
            self.exported |= dict.fromkeys(word.partition("=")[0].rstrip("+") for word in words)
        if words[count:]:
            return self._command(words[count:], certain), assigned
        for name, value in assigned.items():
            self._set(name, value, certain)
        return [], {}

    def _assigned(self, name: str, plus: str, raw: str) -> str:
        before = self.values.get(name, "") if plus else ""
        if raw.startswith(_BETWEEN_ITEMS):
            items = (each for item in raw.split(_BETWEEN_ITEMS) for each in self._fields(item))
            return _BETWEEN_ITEMS.join(filter(None, [before, *items]))
        return before + self.joined(raw)

    def _set(self, name: str, value: str, certain: bool) -> None:
        self.size += len(value)
        if name in self._given:
            self.exported[name] = None
        computed = any(not each.startswith("$") for each in unresolved_in(value))
        if (certain and not computed) or self.values.get(name) == value:
            self.values[name] = value
        else:
            self.forget(name)

    def _command(self, words: list[str], certain: bool) -> list[str]:
        command = [field for word in words for field in self._fields(word)]
        for name in re.findall(r"\$\{(\w+):?=", " ".join(words)) if command[:1] == [":"] else ():
            self._set(name, command.pop(1) if command[1:] else "", certain)
        if command[:1] == ["unset"]:
            for name in command[1:]:
                self.values.pop(name, None) if certain else self.forget(name)
        if command[:1] == ["eval"]:
            with suppress(ValueError):
                return shlex.split(" ".join(command[1:]))
        return command

    def joined(self, word: str) -> str:
        return "".join(text for text, _ in self._pieces(word))

    def _pieces(self, word: str) -> Iterator[tuple[str, bool]]:
        """Give each part's text, and whether the shell would split it at blanks."""
        for piece in re.findall(_PIECE, word, re.DOTALL):
            if piece[0] == '"':
                yield expand(piece[1:-1].replace("\\\n", ""), self.values), False
            elif piece[0] in "$`" and len(piece) > 1:
                yield value_of(piece, self.values), True
            elif piece != "\\\n":
                yield "".join(shlex.split(piece)) if piece[0] in "'\\" else piece, False

    def _fields(self, word: str) -> list[str]:
        text = "".join(
            re.sub(r"\s+", _BETWEEN_ITEMS, text) if splits and not unresolved_in(text) else text
            for text, splits in self._pieces(word)
        )
        self.size += len(text)
        return [""] if word in ('""', "''") else list(filter(None, text.split(_BETWEEN_ITEMS)))
