"""Reading a command's output, of any length, for signs that memory ran short."""

import enum
import functools
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path

_TAIL_BYTES = 8192
_LONGEST_LINE = 1 << 16
# Tracebacks quote source, where a message is only text that was not necessarily raised.
_TRACEBACK_OPENINGS = (b'  file "', b"= failures =", b"= errors =")
_QUOTED_SOURCE = re.compile(rb">   |    (?! *\|)")


class Outcome(enum.Enum):
    PASS = enum.auto()
    EXHAUSTED = enum.auto()
    """The device refused an allocation."""
    SHORTFALL = enum.auto()
    """The program found its allowance too small."""
    INCONCLUSIVE = enum.auto()


@functools.cache
def _known_messages() -> dict[str, list[str]]:
    return tomllib.loads(Path(__file__).with_name("messages.toml").read_text(encoding="utf-8"))


class OutputScanner:
    """Keeps the end of a stream, and which kinds of message it held. Case is ignored."""

    def __init__(self, own_messages: Iterable[str] = ()) -> None:
        known = _known_messages()
        self._sought = {
            Outcome.EXHAUSTED: [message.encode() for message in known["exhausted"]],
            Outcome.SHORTFALL: [
                message.strip().encode(errors="surrogateescape").lower()
                for message in (*known["shortfall"], *own_messages)
            ],
        }
        self._seen: set[Outcome] = set()
        self._after_traceback = False
        self._tail = b""
        self._open_line = b""

    def feed(self, chunk: bytes) -> None:
        self._tail = (self._tail + chunk[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        text = self._open_line + chunk.lower()
        plain = b"" if self._after_traceback else _before_traceback(text)
        self._after_traceback |= len(plain) < len(text)
        rest = text[len(plain) :]
        for outcome, messages in self._sought.items():
            if outcome not in self._seen and any(
                each in plain or _says(rest, each) for each in messages
            ):
                self._seen.add(outcome)
        self._open_line = text[text.rfind(b"\n") + 1 :][-_LONGEST_LINE:]

    @property
    def tail(self) -> str:
        return self._tail.decode(errors="replace")

    @property
    def failure(self) -> Outcome:
        """What a failure with this output means."""
        return next((each for each in self._sought if each in self._seen), Outcome.INCONCLUSIVE)


def _before_traceback(text: bytes) -> bytes:
    for opening in _TRACEBACK_OPENINGS:
        text = text.partition(opening)[0]
    return text


def _says(text: bytes, message: bytes) -> bool:
    position = text.find(message)
    while position >= 0:
        if not _QUOTED_SOURCE.match(text, text.rfind(b"\n", 0, position) + 1):
            return True
        line_end = text.find(b"\n", position)
        position = text.find(message, line_end) if line_end >= 0 else -1
    return False
