"""One run of a command."""

import os
import select
import signal
import time
from collections.abc import Callable, Collection, Mapping, Sequence

import attrs

from kvbudget.fitting._output import Outcome, OutputScanner
from kvbudget.fitting._processes import process_tree

SAMPLE_SECONDS = 0.02
_LINGER_SECONDS = 0.5  # Helpers such as multiprocessing's resource tracker exit just after.
_PIPE_BYTES = 1 << 20


@attrs.frozen(kw_only=True)
class Command:
    arguments: Sequence[str]
    timeout_seconds: float
    oom_messages: Sequence[str] = ()
    variables: Mapping[str, str] = attrs.field(factory=dict)


@attrs.frozen(kw_only=True)
class Run:
    """``exit_status`` is None after a timeout. ``strays`` outlived the command, and were ended."""

    outcome: Outcome
    exit_status: int | None
    seconds: float
    output: str
    strays: int

    @property
    def ending(self) -> str:
        if self.exit_status is None:
            return "timed out"
        if self.exit_status < 0:
            return (
                f"was ended by signal {-self.exit_status} ({signal.strsignal(-self.exit_status)})"
            )
        return f"exited with status {self.exit_status}"


def run_command(
    command: Command,
    variables: Mapping[str, str],
    sample: Callable[[Collection[int]], None] | None = None,
) -> Run:
    """Run to the end or the timeout, and leave no process behind.

    ``sample`` is given the command's processes at intervals, and once more after it has exited.
    """
    scanner = OutputScanner(command.oom_messages)
    started = next_sample = time.monotonic()
    with process_tree() as tree:
        environment = {"PYTHONUNBUFFERED": "1", **os.environ, **command.variables, **variables}
        root = tree.start(command.arguments, environment)
        assert root.stdout is not None
        with root.stdout as pipe:
            # The end of the output means nothing: a child may keep the pipe, or the root close it.
            while root.poll() is None and time.monotonic() < started + command.timeout_seconds:
                if sample and time.monotonic() >= next_sample:
                    sample([member.pid for member in tree.living()])
                    next_sample = time.monotonic() + SAMPLE_SECONDS
                scanner.feed(_read(pipe.fileno()))
            status, seconds = root.returncode, time.monotonic() - started
            strays = [] if status is None else tree.wait(_LINGER_SECONDS)
            scanner.feed(_read(pipe.fileno()))
            if sample and status is not None:
                sample([member.pid for member in strays])
    outcomes = {0: Outcome.PASS, None: Outcome.INCONCLUSIVE}
    return Run(
        outcome=outcomes.get(status, scanner.failure),
        exit_status=status,
        seconds=seconds,
        output=scanner.tail,
        strays=len(strays),
    )


def _read(descriptor: int) -> bytes:
    """Return all that the pipe holds, or nothing after a short wait."""
    if not select.select([descriptor], [], [], SAMPLE_SECONDS / 2)[0]:
        return b""
    chunk = os.read(descriptor, _PIPE_BYTES)
    if not chunk:
        time.sleep(SAMPLE_SECONDS / 2)
    return chunk
