"""`kvbudget run`: one run of a command on simulated cards."""

import os
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import attrs

from kvbudget._capabilities import supports
from kvbudget._errors import InputError
from kvbudget._measuring.snapshot_files import check_snapshot_destination
from kvbudget._registry.devices import DEVICE_VARIABLE, open_device
from kvbudget.fitting._processes import ProcessTree, process_tree, scratch_space
from kvbudget.fitting._rehearsal import Launcher
from kvbudget.fitting._runs import checked_arguments, off_the_card
from kvbudget.protocols import Capability, Device

_POLL_SECONDS = 0.1
_SIGNAL_BASE = 128


@attrs.frozen(kw_only=True)
class RunResult:
    """``exit_status`` is the command's, or as in a shell 128 plus the signal that ended it.

    ``card_peak_bytes`` is the most that all processes held of each card, contexts and caches
    included, and ``total_bytes`` the size of one.
    """

    exit_status: int
    total_bytes: int
    card_peak_bytes: tuple[int, ...]
    notes: tuple[str, ...]


def run(
    command: Sequence[str | os.PathLike[str]],
    device: Device | str | None = None,
    *,
    snapshot: str | os.PathLike[str] | None = None,
    stdout: int | None = None,
) -> RunResult:
    """Run a command on a simulated device's cards, with this process's input and output.

    ``snapshot`` is a file to write for PyTorch's memory viewer. ``stdout`` is another file
    descriptor for the command's output.
    """
    arguments = checked_arguments(command)
    if device is None and not os.environ.get(DEVICE_VARIABLE, "").strip():
        raise InputError("name the cards to run on, as in --device fake:l4,count=2")
    opened: Any = open_device(device) if device is None or isinstance(device, str) else device
    launcher = opened.rehearsal() if supports(opened, Capability.RECORDING) else None
    if not isinstance(launcher, Launcher):
        raise InputError("this device cannot stand in for cards; name a fake, such as fake:l4")
    target = None if snapshot is None else check_snapshot_destination(snapshot)
    named = {DEVICE_VARIABLE: device.strip()} if isinstance(device, str) else {}
    with scratch_space() as scratch:
        folder = scratch.new_folder()
        environment = {**os.environ, **named, **launcher.launch(folder, snapshot=bool(target))}
        with (
            process_tree(arguments, environment, scratch, captured=False, stdout=stdout) as tree,
            _passing_signals_on(tree),
        ):
            while (status := tree.poll(_POLL_SECONDS)) is None:
                pass
            strays = tree.stragglers()
        report = launcher.report(folder, snapshot=bool(target))
    notes = list(report.notes)
    if lost := off_the_card(tree.torch_users, report.process_ids):
        notes.append(f"The peaks may be too low: {lost}.")
    if strays:
        notes.append(f"Processes that the command left running were ended: {len(strays)}.")
    if target and report.snapshot is not None:
        target.write_bytes(report.snapshot)
    return RunResult(
        exit_status=status if status >= 0 else _SIGNAL_BASE - status,
        total_bytes=opened.mem_get_info()[1],
        card_peak_bytes=tuple(report.peak_bytes),
        notes=tuple(notes),
    )


@contextmanager
def _passing_signals_on(tree: ProcessTree) -> Iterator[None]:
    """A terminal sends its own signals to the command too, which must not get them twice."""

    def pass_on(number: int, _frame: object) -> None:
        if not (number in (signal.SIGINT, signal.SIGQUIT) and _is_in_the_foreground()):
            with suppress(ProcessLookupError):
                os.kill(tree.pid, number)

    previous = {}
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP):
            previous[number] = signal.signal(number, pass_on)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _is_in_the_foreground() -> bool:
    for descriptor in 0, 1, 2:
        with suppress(OSError):
            return os.tcgetpgrp(descriptor) == os.getpgrp()
    return False
