"""Knowing every process that a command starts, and ending them all."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import psutil

from kvbudget._errors import InputError

_PR_SET_CHILD_SUBREAPER = 36
_GRACE_SECONDS = 3.0
_POLL_SECONDS = 0.01


class ProcessTree:
    """A command in a session of its own, with its descendants. One may exist at a time."""

    def __init__(self) -> None:
        self._unrelated = set(psutil.Process().children())
        self._members: set[psutil.Process] = set()
        self._root: subprocess.Popen[bytes] | None = None

    def start(self, command: Sequence[str], env: Mapping[str, str]) -> "subprocess.Popen[bytes]":
        try:
            self._root = subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            raise InputError(
                f"cannot run {command[0]!r}: {error.strerror}; for a script, name its interpreter "
                "first, as in `-- python script.py`"
            ) from error
        return self._root

    def living(self) -> list[psutil.Process]:
        """List the processes that still run, and collect the exit status of those that do not."""
        for child in set(psutil.Process().children()) - self._unrelated:
            with suppress(psutil.Error):
                self._members.update([child, *child.children(recursive=True)])
        self._members = {member for member in self._members if self._lives(member)}
        return list(self._members)

    def _lives(self, member: psutil.Process) -> bool:
        with suppress(psutil.Error, ChildProcessError):
            if member.is_running() and member.status() == psutil.STATUS_ZOMBIE:
                if self._root and member.pid == self._root.pid:
                    self._root.poll()
                else:
                    os.waitpid(member.pid, os.WNOHANG)
        return member.is_running()

    def wait(self, seconds: float) -> list[psutil.Process]:
        """Give the processes time to finish, and list those that have not."""
        deadline = time.monotonic() + seconds
        while (survivors := self.living()) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return survivors

    def end(self) -> None:
        self._signal(signal.SIGTERM)
        try:
            self.wait(_GRACE_SECONDS)
        finally:
            # A process may fork between being listed and being killed, so this is repeated.
            deadline = time.monotonic() + _GRACE_SECONDS
            while self._signal(signal.SIGKILL) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)

    def _signal(self, number: int) -> bool:
        members = self.living()
        if self._root:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._root.pid, number)
        for member in members:
            with suppress(psutil.Error, ProcessLookupError):
                if not self._root or os.getpgid(member.pid) != self._root.pid:
                    member.send_signal(number)
        return bool(members)


@contextmanager
def process_tree() -> Iterator[ProcessTree]:
    """Yield a tree of which nothing outlives the block."""
    tree = ProcessTree()
    _adopt_orphans(True)
    try:
        yield tree
    finally:
        try:
            tree.end()
        finally:
            _adopt_orphans(False)


def _adopt_orphans(adopt: bool) -> None:
    # A daemon leaves both its parent and its process group. Linux can hand it to us, not to init.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (adopt, 0, 0, 0)))
