"""Books that the processes of a run keep together, in a file that has no name.

Each process writes only its own row of a card, and holds a lock that the kernel drops when it
ends. A row without its lock counts for nothing, so a process that is killed leaves no debt.
"""

import fcntl
import mmap
import os
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import attrs

from kvbudget import DeviceError
from kvbudget_fake._driver.ledger import Ledger

MOST_PROCESSES = 1024
# The file is 64-bit words: the last ticket given out, and then a table for each card.
_PEAK, _ROWS_IN_USE, _FIRST_ROW = range(3)
_ROW_WORDS = 3  # A process's ticket, its id, and its bytes.
_CARD_WORDS = _FIRST_ROW + MOST_PROCESSES * _ROW_WORDS


@attrs.frozen
class Address:
    """How another process finds the books. The inode tells them from a later file at the path."""

    path: str
    inode: int


class SharedBooks:
    """A process opens these once: closing any second descriptor would drop all of its locks."""

    def __init__(self, descriptor: int, address: Address, keep: object = None) -> None:
        self.address = address
        self.words = memoryview(mmap.mmap(descriptor, 0)).cast("q")
        self._descriptor, self._keep = descriptor, keep
        self._pid = 0
        self._join()
        if keep is None:
            weakref.finalize(self, os.close, descriptor).atexit = False

    @classmethod
    def create(cls, cards: int) -> Self:
        if sys.platform == "linux":
            descriptor, named = os.memfd_create("kvbudget-machine"), None
            path = f"/proc/{os.getpid()}/fd/{descriptor}"
        else:
            named = tempfile.NamedTemporaryFile(prefix="kvbudget-machine-")  # noqa: SIM115
            descriptor, path = named.fileno(), named.name
        os.ftruncate(descriptor, 8 * (1 + cards * _CARD_WORDS))
        return cls(descriptor, Address(path, os.fstat(descriptor).st_ino), named)

    @classmethod
    def open(cls, address: Address) -> Self:
        try:
            if os.stat(address.path).st_ino == address.inode:  # noqa: PTH116
                return cls(os.open(address.path, os.O_RDWR), address)
            reason = "it has ended"
        except OSError as error:
            reason = str(error.strerror)
        raise DeviceError(f"cannot reach the run whose fake cards this process inherited: {reason}")

    def _join(self) -> None:
        """A forked child has its parent's descriptor, but none of its locks."""
        self._pid, self._threads, self._depth = os.getpid(), threading.RLock(), 0
        with self.locked():
            self.words[0] = self.ticket = self.words[0] + 1
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX, 1, self.ticket)

    @contextmanager
    def locked(self) -> Iterator[None]:
        if self._pid != os.getpid():
            self._join()
        with self._threads:
            self._depth += 1
            try:
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX, 1)
                yield
            finally:
                self._depth -= 1
                if not self._depth:
                    fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1)

    def lives(self, ticket: int) -> bool:
        if ticket == self.ticket:
            return True
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, ticket)
        except OSError:
            return True
        fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, ticket)
        return False


class SharedLedger(Ledger):
    """A card in shared books."""

    def __init__(self, total_bytes: int, index: int, books: SharedBooks) -> None:
        super().__init__(total_bytes, index)
        self._books = books
        self._table = books.words[1 + index * _CARD_WORDS :][:_CARD_WORDS]

    @property
    def peak_bytes(self) -> int:
        """The most that all processes have held at one time."""
        return self._table[_PEAK]

    def used_bytes(self) -> int:
        return sum(self.by_process().values())

    def by_process(self) -> dict[int, int]:
        held: dict[int, int] = {}
        with self._books.locked():
            for row in self._living_rows():
                pid = self._table[row + 1]
                held[pid] = held.get(pid, 0) + self._table[row + 2]
        return held

    def charge(self, pid: int, nbytes: int) -> bool:
        table = self._table
        with self._books.locked():
            rows = self._living_rows()
            used = nbytes + sum(table[row + 2] for row in rows)
            if nbytes > 0 and not self.has_room_for(used):
                return False
            owner = self._books.ticket, pid
            own = next((row for row in rows if (table[row], table[row + 1]) == owner), None)
            table[(own or self._new_row(pid)) + 2] += nbytes
            table[_PEAK] = max(table[_PEAK], used)
            return True

    def _rows(self) -> range:
        return range(_FIRST_ROW, _FIRST_ROW + self._table[_ROWS_IN_USE] * _ROW_WORDS, _ROW_WORDS)

    def _living_rows(self) -> list[int]:
        table = self._table
        for row in self._rows():
            if table[row] and not self._books.lives(table[row]):
                table[row] = 0
        return [row for row in self._rows() if table[row]]

    def _new_row(self, pid: int) -> int:
        table, rows = self._table, self._rows()
        row = next((row for row in rows if not table[row]), rows.stop)
        if row == rows.stop:
            if len(rows) == MOST_PROCESSES:
                raise DeviceError(f"a fake card serves at most {MOST_PROCESSES} processes at once")
            table[_ROWS_IN_USE] += 1
        table[row + 1], table[row + 2], table[row] = pid, 0, self._books.ticket
        return row
