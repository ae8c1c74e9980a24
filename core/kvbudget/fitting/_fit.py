"""The whole of `kvbudget fit`, from a command to findings."""

import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from kvbudget._errors import KVBudgetError
from kvbudget.fitting._capacity import search_capacity
from kvbudget.fitting._runs import SAMPLE_SECONDS, Command
from kvbudget.fitting._trials import Findings, SearchStopped, Status, Trials
from kvbudget.fitting._variable import Variable, search_variable
from kvbudget.protocols import Device


def fit(
    command: Command,
    device: Device | None,
    variable: Variable | None,
    progress: Callable[[str], None],
) -> Findings:
    """Search for the least value of ``variable``, or without one the least capacity."""
    with _interruptible_once(), tempfile.TemporaryDirectory(prefix="kvbudget-fit-") as scratch:
        trials = Trials(command, device, Path(scratch).absolute(), progress)
        findings = trials.findings
        try:
            if variable is not None:
                search_variable(trials, variable)
            elif device is not None:
                search_capacity(trials, device.mem_get_info()[1], command.timeout_seconds)
            findings.status = Status.FOUND
        except SearchStopped as stopped:
            findings.status, findings.reason = stopped.status, str(stopped)
        except KVBudgetError:
            progress("stopped\n")
            raise
        except KeyboardInterrupt:
            progress("interrupted\n")
            findings.reason = "the search was interrupted"
    findings.notes.extend(_caveats(findings))
    return findings


def _caveats(findings: Findings) -> Iterator[str]:
    if strays := max((run.strays for run in findings.runs), default=0):
        yield f"Processes that the command left running were ended: {strays} in one run."
    if findings.usage is None or findings.usage.scope == "recording":
        return
    yield (
        f"The peak is from samples at least {SAMPLE_SECONDS * 1000:g} ms apart, and may have "
        "missed a spike. It includes the device context and the allocator's cache."
    )
    if findings.usage.scope == "card":
        yield (
            "The driver gave no figures for the command's processes. These are changes on the "
            "whole card, other processes included."
        )


@contextmanager
def _interruptible_once() -> Iterator[None]:
    """Make any request to stop a KeyboardInterrupt, and let no second one cut the clean-up short.

    The command has a session of its own, so a terminal's signals reach only this process.
    """

    def interrupt(*_: object) -> None:
        for number in previous:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    previous = {}
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                previous[number] = signal.signal(number, interrupt)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
