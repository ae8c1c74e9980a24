"""Knowing every process that a command starts, and leaving neither those nor files behind."""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import attrs
import psutil

from kvbudget._errors import InputError

_GRACE_SECONDS = 3.0
_LINGER_SECONDS = 0.5  # Helpers such as multiprocessing's resource tracker exit just after.
_LOOK_SECONDS = 0.2  # Importing torch takes several times as long.


@attrs.frozen
class Scratch:
    """A folder that is removed once nobody has ``lifeline`` open, however they ended."""

    path: Path
    lifeline: int

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.path))


@contextmanager
def scratch_space() -> Iterator[Scratch]:
    folder = Path(tempfile.mkdtemp(prefix="kvbudget-")).absolute()
    remover = ["/bin/sh", "-c", 'read -r line; command -p rm -rf -- "$0"', str(folder)]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        remover, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    ) as shell:
        assert shell.stdin is not None
        try:
            yield Scratch(folder, shell.stdin.fileno())
        finally:
            shell.stdin.write(b"\n")


class ProcessTree:
    """A command and its descendants, all beneath a keeper.

    ``torch_users`` has the command line of each process that ``poll`` has seen with torch loaded.
    """

    def __init__(self, keeper: "subprocess.Popen[Any]", replies: int) -> None:
        self.pid = 0
        self.exit_status: int | None = None
        self.torch_users: dict[int, str] = {}
        self._keeper, self._replies = keeper, replies
        self._error: str | None = None
        self._members: list[psutil.Process] = []
        self._with_torch: set[int] = set()
        self._next_look = time.monotonic() + _LOOK_SECONDS

    @property
    def output(self) -> int:
        assert self._keeper.stdout is not None
        return self._keeper.stdout.fileno()

    def await_start(self, program: str) -> None:
        self._listen(None)
        if not self.pid:
            raise InputError(
                f"cannot run {program!r}: {self._error or 'it did not start'}; for a script, name "
                "its interpreter first, as in `-- python script.py`"
            )

    def poll(self, seconds: float = 0) -> int | None:
        """Return the command's exit status, if it has one within that time."""
        if self.exit_status is None:
            self._listen(seconds)
        if self.exit_status is None and time.monotonic() >= self._next_look:
            self._look_for_torch()
            self._next_look = time.monotonic() + _LOOK_SECONDS
        return self.exit_status

    def living(self) -> list[psutil.Process]:
        if self._keeper.poll() is None:
            with suppress(psutil.Error):
                self._members = psutil.Process(self._keeper.pid).children(recursive=True)
        return [member for member in self._members if _runs(member)]

    def stragglers(self) -> list[psutil.Process]:
        """Give the processes a moment to finish after the command, and list those that have not."""
        with suppress(subprocess.TimeoutExpired):
            self._keeper.wait(_LINGER_SECONDS)
        return self.living()

    def await_end(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._keeper.wait(2 * _GRACE_SECONDS)
        if self._keeper.returncode != 0 or sys.platform != "linux":  # It may have missed some.
            self._keeper.kill()
            for member in self.living():
                with suppress(psutil.Error):
                    member.kill()

    def _listen(self, seconds: float | None) -> None:
        if not select.select([self._replies], [], [], seconds)[0]:
            return
        lines = os.read(self._replies, select.PIPE_BUF).splitlines()
        if not lines:  # The keeper was killed, and Linux has killed the command with it.
            self.exit_status = -signal.SIGKILL
        for reply in map(json.loads, lines):
            self.pid = reply.get("pid", self.pid)
            self.exit_status = reply.get("status", self.exit_status)
            self._error = reply.get("error")

    def _look_for_torch(self) -> None:
        """A child has its parent's libraries until it starts its program, so it takes two looks."""
        before, self._with_torch = self._with_torch, set()
        for member in self.living():
            with suppress(OSError, psutil.Error):
                maps = Path(f"/proc/{member.pid}/maps")
                if member.pid not in self.torch_users and b"/libtorch_python" in maps.read_bytes():
                    self._with_torch.add(member.pid)
                    if member.pid in before:
                        self.torch_users[member.pid] = " ".join(member.cmdline())


def _runs(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def process_tree(
    command: Sequence[str],
    environment: Mapping[str, str],
    scratch: Scratch,
    *,
    captured: bool,
    stdout: int | None = None,
) -> Iterator[ProcessTree]:
    """Start a command of which nothing outlives the block, or this process.

    A ``captured`` one has no terminal and no input. Any other has this process's.
    """
    order = {
        "command": command,
        "environment": dict(environment),
        "detached": captured,
        "grace": _GRACE_SECONDS,
        "path": [str(Path(psutil.__file__).parents[1])],
    }
    streams: dict[str, Any] = {"stdout": stdout}
    if captured:
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
        streams |= {"stderr": subprocess.STDOUT, "start_new_session": True}
    (their_orders, orders), (replies, their_replies) = os.pipe(), os.pipe()
    program = [sys.executable, "-I", "-S", str(Path(__file__).with_name("_keeper.py"))]
    with ExitStack() as stack:
        stack.callback(os.close, replies)
        with ExitStack() as theirs:
            for descriptor in their_orders, their_replies:
                theirs.callback(os.close, descriptor)
            keeper = subprocess.Popen(
                [*program, str(their_orders), str(their_replies)],
                env=environment,
                pass_fds=(their_orders, their_replies, scratch.lifeline),
                **streams,
            )
        stack.enter_context(keeper)
        tree = ProcessTree(keeper, replies)
        stack.callback(tree.await_end)
        stack.callback(os.close, orders)
        stack.callback(_send, orders, "end")
        _send(orders, json.dumps(order) + "\n")
        tree.await_start(command[0])
        yield tree


def _send(descriptor: int, text: str) -> None:
    with suppress(BrokenPipeError), open(descriptor, "w", closefd=False) as pipe:
        pipe.write(text)
