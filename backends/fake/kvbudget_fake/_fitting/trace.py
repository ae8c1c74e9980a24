"""The folder in which a command's processes note, in one order, what they do to fake cards.

A *user* is one ``FakeDevice`` in one process. Each step is written at once, so that a process that
is killed, or leaves by ``os._exit``, loses none.
"""

import enum
import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs

from kvbudget import DeviceInfo
from kvbudget_fake._settings import Settings

GIVEN_CARD = "given"
STEP = struct.Struct("<Bqqqqq")
"""The action, the user, a handle, bytes, a stream and a pool."""

_STEPS_PER_READ = 1 << 14


class Action(enum.IntEnum):
    ALLOCATE = enum.auto()
    RELEASE = enum.auto()
    MALLOC = enum.auto()
    FREE = enum.auto()
    EMPTY_CACHE = enum.auto()
    RELEASE_POOL = enum.auto()
    REFUSAL = enum.auto()
    START = enum.auto()
    CLOSE = enum.auto()


@attrs.frozen(kw_only=True)
class User:
    pid: int
    card: str
    settings: Settings


def settings_from(fields: dict[str, Any]) -> Settings:
    """Undo ``attrs.asdict`` and a passage through JSON."""
    if info := fields["info"]:
        capability = info["compute_capability"]
        info = DeviceInfo(**info | {"compute_capability": capability and tuple(capability)})
    return Settings(**fields | {"info": info})


@attrs.frozen
class Trace:
    folder: Path

    @property
    def steps_file(self) -> Path:
        return self.folder / "steps"

    def steps(self) -> Iterator[tuple[int, ...]]:
        with self.steps_file.open("rb") as file:
            while chunk := file.read(STEP.size * _STEPS_PER_READ):
                yield from STEP.iter_unpack(chunk)

    def add_user(self, number: int, user: User) -> None:
        self._add_line("users", [number, attrs.asdict(user)])

    def users(self) -> dict[int, User]:
        return {
            number: User(**fields | {"settings": settings_from(fields["settings"])})
            for number, fields in self._lines("users")
        }

    def add_doubt(self, card: str, reason: str) -> None:
        self._add_line("doubts", [card, reason])

    def doubts(self) -> list[tuple[str, str]]:
        """List each card on which the program might act otherwise at another size, and why."""
        return self._lines("doubts")

    def add_warning(self, message: str) -> None:
        self._add_line("warnings", message)

    def warnings(self) -> list[str]:
        return list(dict.fromkeys(self._lines("warnings")))

    def add_skipped_test(self, name: str) -> None:
        self._add_line("skipped", name)

    def skipped_tests(self) -> list[str]:
        return self._lines("skipped")

    def _add_line(self, name: str, value: object) -> None:
        with (self.folder / name).open("a") as file:
            file.write(json.dumps(value, default=sorted) + "\n")

    def _lines(self, name: str) -> list[Any]:
        path = self.folder / name
        return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []
