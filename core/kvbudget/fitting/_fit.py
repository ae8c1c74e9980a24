"""The whole of `kvbudget fit`, from a command to its result."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from kvbudget._errors import BackendUnavailableError, InputError, KVBudgetError
from kvbudget._registry.devices import DEVICE_VARIABLE, open_device
from kvbudget.fitting._capacity import search_capacity
from kvbudget.fitting._processes import scratch_space
from kvbudget.fitting._result import FitResult, summarize
from kvbudget.fitting._runs import SAMPLE_SECONDS, Command, checked_arguments
from kvbudget.fitting._trials import Findings, SearchStopped, Status, Trials
from kvbudget.fitting._variable import Bound, Variable, read_variable, search_variable
from kvbudget.protocols import Device


def fit(
    command: Sequence[str | os.PathLike[str]],
    device: Device | str | None = None,
    *,
    env: str | None = None,
    low: Bound = None,
    high: Bound = None,
    step: Bound = None,
    timeout: float = 600,
    oom_messages: Iterable[str] = (),
    progress: Callable[[str], object] | None = None,
) -> FitResult:
    """Find the least capacity on which a command passes, or the least value of variable ``env``.

    The arguments are those of `kvbudget fit`. ``progress`` is given text to show as runs begin and
    end. A search that finds no answer, or is interrupted, still returns what it has learnt.
    """
    messages = [oom_messages] if isinstance(oom_messages, str) else list(oom_messages)
    arguments = checked_arguments(command)
    if not timeout > 0:
        raise InputError(f"--timeout must be a number of seconds above zero, not {timeout:g}")
    if not all(message.strip() for message in messages):
        raise InputError("--oom-message is empty, and would match any failure; give its text")
    if env is None and (low, high, step) != (None, None, None):
        raise InputError("--low, --high and --step belong to a search; add --env NAME")
    opened = _opened(device, is_needed=env is None or high is None)
    variable = None
    if env is not None:
        variable = read_variable(env.strip(), low, high, step, lambda: opened.mem_get_info()[0])
    prepared = Command(
        arguments=arguments,
        timeout_seconds=timeout,
        oom_messages=messages,
        variables={DEVICE_VARIABLE: device.strip()} if isinstance(device, str) else {},
    )

    def report(text: str) -> None:
        if progress is not None:
            progress(text)

    findings = _search(prepared, opened, variable, report)
    return summarize(findings, variable.name if variable else None)


def _opened(device: Device | str | None, *, is_needed: bool) -> Any:
    if device is not None:
        return open_device(device) if isinstance(device, str) else device
    try:
        return open_device()
    except BackendUnavailableError:
        if is_needed:
            raise
        return None


def _search(
    command: Command, device: Any, variable: Variable | None, progress: Callable[[str], None]
) -> Findings:
    with _interruptible_once(), scratch_space() as scratch:
        trials = Trials(command, device, scratch, progress)
        findings = trials.findings
        try:
            if variable is None:
                search_capacity(trials, device.mem_get_info()[1], command.timeout_seconds)
                trials.measure_tests({})
            else:
                search_variable(trials, variable)
                trials.measure_tests(variable.setting(findings.least or variable.high))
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
