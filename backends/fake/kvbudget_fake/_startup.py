"""Joining the run that a parent process started."""

import atexit
import os
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from kvbudget_fake._launching import CARD_VARIABLE
from kvbudget_fake._launching.handover import Handover, lost_variables

if TYPE_CHECKING:
    from kvbudget_fake._recording.reporter import Reporter

_has_looked = False
reporter: "Reporter | None" = None
"""What reports to `kvbudget fit` or `kvbudget run`, if one of them started this process."""


def join_inherited_run() -> bool:
    """Move for good to the machine that a parent chose. Say whether this call did so."""
    global _has_looked
    if _has_looked:
        return False
    _has_looked = True
    if CARD_VARIABLE not in os.environ:
        os.environ.update(lost_variables() | dict(os.environ))
    if text := os.environ.get(CARD_VARIABLE):
        _join(Handover.parse(text))
    return bool(text)


def join_late(*, searching: bool = False) -> bool:
    """Join as a fake is opened, where Python's start-up could not.

    That is too late for a program that is ``searching`` for a device: it will be told of none.
    """
    joined = join_inherited_run()
    if joined and searching and reporter:
        reporter.trace.add_stray(os.getpid())
    return joined


def _join(handover: Handover) -> None:
    global reporter
    from kvbudget_fake._device.device import join
    from kvbudget_fake._fake import FakeDevice
    from kvbudget_fake._launching.occupying import occupying, shared_machine

    until_exit = ExitStack()
    atexit.register(until_exit.close)  # First, so that other exit handlers still have the cards.
    machine, _ = shared_machine(handover.settings, handover.books)
    process = join(FakeDevice, machine, launched=True)
    names = []
    if handover.folder:
        from kvbudget_fake._recording.reporter import Reporter

        reporter = Reporter(Path(handover.folder), process, handover)
        atexit.register(reporter.finish)
        names.append(os.environ.get("KVBUDGET_DEVICE", "fake"))
    until_exit.enter_context(occupying(process, handover, *names))
