"""The folder in which a command's processes note, in one order, what they do to fake cards.

A *client* is one ``FakeDevice`` in one process. Each step is written at once, so that a process
that is killed, or leaves by ``os._exit``, loses none.
"""

import enum
import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs

from kvbudget_fake._allocator.config import Config
from kvbudget_fake._driver.settings import Settings

GIVEN_MACHINE = "given"
STEP = struct.Struct("<Bqqqqq")
"""The action, the client, a handle, bytes, a stream and a pool."""

_STEPS_PER_READ = 1 << 14


class Action(enum.IntEnum):
    """A test's steps have its process in place of a client, and its number as the handle."""

    ALLOCATE = enum.auto()
    RELEASE = enum.auto()
    COLLECT = enum.auto()
    """A release by the garbage collector."""
    MALLOC = enum.auto()
    FREE = enum.auto()
    EMPTY_CACHE = enum.auto()
    RELEASE_POOL = enum.auto()
    CONFIGURE = enum.auto()
    REFUSAL = enum.auto()
    """Its handle is a ``Handling``."""
    START = enum.auto()
    CLOSE = enum.auto()
    BEGIN_TEST = enum.auto()
    END_TEST = enum.auto()


class Handling(enum.IntEnum):
    """What stood between a refusal and the end of its thread."""

    HANDLER = enum.auto()
    NOTHING = enum.auto()
    NOTHING_IN_BACKGROUND = enum.auto()
    """In a thread or a task, whose death need not change the exit status."""


@attrs.frozen(kw_only=True)
class Client:
    pid: int
    machine: str
    index: int
    is_neighbour: bool
    settings: Settings

    @property
    def card(self) -> tuple[str, int]:
        return self.machine, self.index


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

    def add_client(self, number: int, client: Client) -> None:
        fields = attrs.asdict(client) | {"settings": client.settings.to_dict()}
        self._add_line("clients", [number, fields])

    def clients(self) -> dict[int, Client]:
        return {
            number: Client(**fields | {"settings": Settings.from_dict(fields["settings"])})
            for number, fields in self._lines("clients")
        }

    def add_config(self, number: int, config: Config) -> None:
        self._add_line("configs", [number, attrs.asdict(config)])

    def configs(self) -> dict[int, Config]:
        return {number: Config(**fields) for number, fields in self._lines("configs")}

    def add_adaptation(self, machine: str, reason: str) -> None:
        self._add_line("adaptations", [machine, reason])

    def adaptations(self) -> list[tuple[str, str]]:
        """List each machine on which the program might act otherwise at another size, and why."""
        return self._lines("adaptations")

    def add_warning(self, message: str) -> None:
        self._add_line("warnings", message)

    def warnings(self) -> list[str]:
        return list(dict.fromkeys(self._lines("warnings")))

    def add_test(self, number: int, name: str) -> None:
        self._add_line("tests", [number, name])

    def tests(self) -> dict[int, str]:
        return dict(self._lines("tests"))

    def add_skipped_test(self, name: str) -> None:
        self._add_line("skipped", name)

    def skipped_tests(self) -> list[str]:
        return self._lines("skipped")

    def add_process(self, pid: int) -> None:
        self._add_line("processes", pid)

    def processes(self) -> set[int]:
        """Return the processes that were on the machine."""
        return set(self._lines("processes"))

    def add_stray(self, pid: int) -> None:
        self._add_line("strays", pid)

    def strays(self) -> list[int]:
        """List the processes that looked for a device, and were not shown the machine's."""
        return self._lines("strays")

    def _add_line(self, name: str, value: object) -> None:
        with (self.folder / name).open("a") as file:
            file.write(json.dumps(value) + "\n")

    def _lines(self, name: str) -> list[Any]:
        path = self.folder / name
        return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []
