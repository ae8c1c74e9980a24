"""One run of a command."""

import os
import select
import shutil
import signal
import time
from collections.abc import Callable, Collection, Mapping, Sequence

import attrs

from kvbudget._errors import InputError
from kvbudget.fitting._output import Outcome, OutputScanner
from kvbudget.fitting._processes import Scratch, process_tree

SAMPLE_SECONDS = 0.02
_PIPE_BYTES = 1 << 20


def checked_arguments(command: Sequence[str | os.PathLike[str]]) -> list[str]:
    words = [command] if isinstance(command, str | os.PathLike) else command
    arguments = [os.fspath(word) for word in words]
    if not arguments:
        raise InputError("no command to run; give one after --, such as `-- pytest test_model.py`")
    if shutil.which(arguments[0]) is None:
        example = "env NAME=VALUE python script.py" if "=" in arguments[0] else "python script.py"
        raise InputError(
            f"cannot find a program {arguments[0]!r} to run; after -- give a program and its "
            f"arguments as separate words, such as `-- {example}`"
        )
    return arguments


def off_the_card(torch_users: Mapping[int, str], on_card: Collection[int] | None) -> str | None:
    """Describe a process that ran torch without being shown the simulated cards, if one did."""
    for pid, command in torch_users.items():
        if on_card is not None and pid not in on_card:
            return f"process {pid} (`{command:.80}`) ran torch without the fake"
    return None


@attrs.frozen(kw_only=True)
class Command:
    arguments: Sequence[str]
    timeout_seconds: float
    oom_messages: Sequence[str] = ()
    variables: Mapping[str, str] = attrs.field(factory=dict)


@attrs.frozen(kw_only=True)
class Run:
    """``exit_status`` is None after a timeout. ``strays`` outlived the command, and were ended.

    ``torch_users`` has the command line of each process that was seen to load torch.
    """

    outcome: Outcome
    exit_status: int | None
    seconds: float
    output: str
    strays: int
    torch_users: Mapping[int, str]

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
    scratch: Scratch,
    sample: Callable[[Collection[int]], None] | None = None,
) -> Run:
    """Run to the end or the timeout, and leave no process behind.

    ``sample`` is given the command's processes at intervals, and once more after it has exited.
    """
    scanner = OutputScanner(command.oom_messages)
    started = next_sample = time.monotonic()
    environment = {"PYTHONUNBUFFERED": "1", **os.environ, **command.variables, **variables}
    with process_tree(command.arguments, environment, scratch, captured=True) as tree:
        # The end of the output means nothing: a child may keep the pipe, or the root close it.
        while tree.poll() is None and time.monotonic() < started + command.timeout_seconds:
            if sample and time.monotonic() >= next_sample:
                sample([member.pid for member in tree.living()])
                next_sample = time.monotonic() + SAMPLE_SECONDS
            scanner.feed(_read(tree.output))
        status, seconds = tree.exit_status, time.monotonic() - started
        strays = [] if status is None else tree.stragglers()
        scanner.feed(_read(tree.output))
        if sample and status is not None:
            sample([member.pid for member in strays])
    outcomes = {0: Outcome.PASS, None: Outcome.INCONCLUSIVE}
    return Run(
        outcome=outcomes.get(status, scanner.failure),
        exit_status=status,
        seconds=seconds,
        output=scanner.tail,
        strays=len(strays),
        torch_users=tree.torch_users,
    )


def _read(descriptor: int) -> bytes:
    """Return all that the pipe holds, or nothing after a short wait."""
    if not select.select([descriptor], [], [], SAMPLE_SECONDS / 2)[0]:
        return b""
    chunk = os.read(descriptor, _PIPE_BYTES)
    if not chunk:
        time.sleep(SAMPLE_SECONDS / 2)
    return chunk
