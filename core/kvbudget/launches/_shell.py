"""The commands of a shell script, with the variables that can be known without running it."""

import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple

from kvbudget._errors import InputError
from kvbudget.launches._launch import unresolved, unresolved_in
from kvbudget.launches._statements import BETWEEN_ITEMS, PIECE, Statement, function_body, statements
from kvbudget.launches._text import LARGEST_SOURCE
from kvbudget.launches._variables import expand, value_of

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_OPENERS = ("if", "case", "for", "while", "until", "select")
_CLOSERS = ("fi", "esac", "done")
_KEYWORDS = ("then", "else", "elif", "do", "!", "{", "}")
_DECLARERS = ("export", "local", "declare", "readonly", "typeset")
_EXPORT_ALL = re.compile(r" ([-+])(?:[b-z]*a[b-z]*|[a-z]*o allexport)(?: |$)")
_POSITIONS = "@123456789"
_DEEPEST = 16
_MOST_STATEMENTS = 500_000


class Command(NamedTuple):
    """``variables`` are those that the script exports to it, and ``files`` what it has written.

    ``unread`` names the files that it has sourced and that were not to be had.
    """

    words: list[str]
    variables: dict[str, str]
    files: dict[str, str]
    unread: tuple[str, ...]
    line: int


def commands(
    text: str,
    environment: Mapping[str, str],
    wanted: re.Pattern[str],
    read: Callable[[str], str | None],
) -> Iterator[Command]:
    """Give each command that has a word like ``wanted``, whether or not a branch would reach it.

    ``read`` gives the text of a file that the script sources, or None.
    """
    script = _Script(_Shell(environment), wanted, read)
    yield from script.follow(statements(text), depth=0)
    # A script may call a function by a name that it is given.
    for name in list(script.functions):
        if name not in script.called:
            yield from script.call(name, [], certain=False, depth=0)


class _Script:
    def __init__(
        self, shell: "_Shell", wanted: re.Pattern[str], read: Callable[[str], str | None]
    ) -> None:
        self._shell, self._wanted, self._read = shell, wanted, read
        self.functions: dict[str, list[Statement]] = {}
        self.called: set[str] = set()
        self._unread: dict[str, None] = {}
        self._count = 0

    def follow(self, body: Iterator[Statement], depth: int) -> Iterator[Command]:
        shell, branches = self._shell, 0
        for statement in body:
            self._count += 1
            if depth > _DEEPEST or self._count > _MOST_STATEMENTS:
                raise InputError("the script's calls go past the limits of depth and number")
            if statement.defines:
                self.functions[statement.defines] = list(function_body(statement, body))
                continue
            words = statement.words
            while words and words[0] in (*_OPENERS, *_CLOSERS, *_KEYWORDS):
                branches += (words[0] in _OPENERS) - (words[0] in _CLOSERS)
                if words[0] in ("for", "select") and words[1:]:
                    shell.forget(words[1])
                    words = words[:1]
                words = words[1:]
            sure = branches <= 0 and not statement.conditional
            command, own = shell.run(words, certain=sure)
            if statement.heredoc and statement.target:
                marker, text = statement.heredoc
                text = expand(text, shell.values, r"\\[$`\\]") if marker.isidentifier() else text
                shell.files[shell.joined(statement.target)] = text
            shell.size += sum(map(len, command))
            if shell.size > 8 * LARGEST_SOURCE:
                raise InputError(
                    "the script's variables expand past the limit of size; simplify them"
                )
            if command and command[0] in self.functions:
                with shell.exporting(own):
                    yield from self.call(command[0], command[1:], sure, depth)
            elif command[1:] and command[0] in ("source", "."):
                yield from self._source(command[1], sure, depth)
            elif any(map(self._wanted.search, command)):
                shell.size += len(shell.exported) + len(shell.files)
                variables = shell.environment() | own
                unread = tuple(self._unread)
                yield Command(command, variables, dict(shell.files), unread, statement.line)

    def call(self, name: str, arguments: list[str], certain: bool, depth: int) -> Iterator[Command]:
        self.called.add(name)
        with self._shell.branch(certain), self._shell.calling(arguments):
            yield from self.follow(iter(self.functions[name]), depth + 1)

    def _source(self, name: str, certain: bool, depth: int) -> Iterator[Command]:
        base = name.rpartition("/")[2].replace("\0", "")
        if base == "activate":  # A virtual environment's script only sets paths.
            return
        if (text := self._shell.files.get(name) or self._read(name)) is None:
            self._unread[base] = None
        else:
            self._shell.size += len(text)
            with self._shell.branch(certain):
                yield from self.follow(statements(text), depth + 1)


class _Shell:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._given = environment
        self.values = dict(environment)
        self.exported: dict[str, None] = {}
        self.files: dict[str, str] = {}
        self.size = 0
        self._exports_all = False
        self._shadowed: list[dict[str, str | None]] = []

    def environment(self) -> dict[str, str]:
        return {name: self.values[name] for name in self.exported if name in self.values}

    @contextmanager
    def branch(self, certain: bool) -> Iterator[None]:
        """What code that may not run assigns is known only within it."""
        before = dict(self.values)
        self.size += len(before)
        yield
        for name in () if certain else {*before, *self.values}:
            if before.get(name) != self.values.get(name):
                self.forget(name)

    @contextmanager
    def calling(self, arguments: list[str]) -> Iterator[None]:
        """A function has its own arguments and its ``local`` variables."""
        self._shadowed.append({name: self.values.get(name) for name in _POSITIONS})
        self._take_arguments(arguments)
        yield
        self._restore(self._shadowed.pop())

    @contextmanager
    def exporting(self, variables: Mapping[str, str]) -> Iterator[None]:
        before, exported = {name: self.values.get(name) for name in variables}, dict(self.exported)
        self.values |= variables
        self.exported |= dict.fromkeys(variables)
        yield
        self._restore(before)
        for name in variables.keys() - exported.keys():
            self.exported.pop(name, None)

    def _restore(self, values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            self.values.pop(name, None)
            self.values |= {} if value is None else {name: value}

    def _take_arguments(self, arguments: list[str]) -> None:
        self._restore(dict.fromkeys(_POSITIONS))
        self.values |= zip(_POSITIONS, [BETWEEN_ITEMS.join(arguments), *arguments], strict=False)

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
        if declarer == "local" and self._shadowed:
            self._shadowed[-1] = {n: self.values.get(n) for n in assigned} | self._shadowed[-1]
        if declarer == "export":
            self.exported |= dict.fromkeys(word.partition("=")[0].rstrip("+") for word in words)
        if words[count:]:
            return self._command(words[count:], certain), assigned
        for name, value in assigned.items():
            self._set(name, value, certain)
        return [], {}

    def _assigned(self, name: str, plus: str, raw: str) -> str:
        before = self.values.get(name, "") if plus else ""
        if raw.startswith(BETWEEN_ITEMS):
            items = (each for item in raw.split(BETWEEN_ITEMS) for each in self._fields(item))
            return BETWEEN_ITEMS.join(filter(None, [before, *items]))
        return before + self.joined(raw)

    def _set(self, name: str, value: str, certain: bool) -> None:
        self.size += len(value)
        if name in self._given or self._exports_all:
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
        if command[:1] == ["read"]:
            for name in filter(str.isidentifier, command[1:]):
                self.forget(name)
        if command[:1] == ["set"] and (found := _EXPORT_ALL.search(" ".join(command))):
            self._exports_all = found[1] == "-"
        if command[:1] == ["shift"] and self._shadowed:
            rest = self.values.get("@", "").split(BETWEEN_ITEMS)
            count = "".join(command[1:2]) or "1"
            known = certain and re.fullmatch(r"\d{1,4}", count)
            self._take_arguments(rest[int(count) :] if known else [unresolved("$@")] * 9)
        if command[:1] == ["eval"]:
            with suppress(ValueError):
                return shlex.split(" ".join(command[1:]))
        return command

    def joined(self, word: str) -> str:
        return "".join(text for text, _ in self._pieces(word))

    def _pieces(self, word: str) -> Iterator[tuple[str, bool]]:
        """Give each part's text, and whether the shell would split it at blanks."""
        for piece in re.findall(PIECE, word, re.DOTALL):
            if piece[0] == '"':
                yield expand(piece[1:-1].replace("\\\n", ""), self.values), False
            elif piece[0] in "$`" and len(piece) > 1:
                yield value_of(piece, self.values), True
            elif piece != "\\\n":
                yield "".join(shlex.split(piece)) if piece[0] in "'\\" else piece, False

    def _fields(self, word: str) -> list[str]:
        text = "".join(
            re.sub(r"\s+", BETWEEN_ITEMS, text) if splits and not unresolved_in(text) else text
            for text, splits in self._pieces(word)
        )
        self.size += len(text)
        return [""] if word in ('""', "''") else list(filter(None, text.split(BETWEEN_ITEMS)))
