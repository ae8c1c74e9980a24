"""Putting a whole process, and the Python processes that it starts, on a fake machine."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from kvbudget_fake._device.device import Device, join, start_afresh
from kvbudget_fake._device.process import Process
from kvbudget_fake._driver.machine import Machine
from kvbudget_fake._driver.settings import Settings
from kvbudget_fake._emulation import emulate_torch, presenting
from kvbudget_fake._imports import on_import
from kvbudget_fake._launching.children import keeping_children
from kvbudget_fake._launching.handover import Handover

_occupied: list[Process] = []


def current_process() -> Process | None:
    return _occupied[-1] if _occupied else None


def shared_machine(settings: Settings, books: list[Any] | None = None) -> tuple[Machine, Any]:
    """Open the books of a run, or start new ones. Return the machine, and the books' address."""
    if sys.platform == "win32":  # It has no locks that end with a process.
        return Machine(settings), None
    from kvbudget_fake._driver.sharing import Address, SharedBooks, SharedLedger

    shared = SharedBooks.open(Address(*books)) if books else SharedBooks.create(settings.count)
    machine = Machine(settings, partial(SharedLedger, books=shared))
    return machine, [shared.address.path, shared.address.inode]


@contextmanager
def start_run(kind: type[Device], settings: Settings) -> Iterator[Process]:
    """Be the first process on a new machine."""
    from unittest import mock

    machine, books = shared_machine(settings)
    handover = Handover(settings=settings, books=books)
    process = join(kind, machine, launched=True)
    with mock.patch.dict(os.environ, handover.first_variables()), occupying(process, handover):
        yield process


@contextmanager
def occupying(process: Process, handover: Handover, *names: str) -> Iterator[None]:
    """Give the cards to torch, to ``open_device`` also under ``names``, and to each child."""
    is_npu = process.machine.settings.device_type == "npu"
    with ExitStack() as stack:
        _occupied.append(process)
        stack.callback(_occupied.remove, process)
        stack.enter_context(presenting(process, names))
        stack.enter_context(keeping_children(handover))
        actions = {"torch": partial(emulate_torch, process)}
        stack.enter_context(on_import(actions, provides=("torch_npu", "acl") if is_npu else ()))
        yield


def _after_fork() -> None:
    for process in _occupied:
        process.machine.forget_ledgers()
        for device in process.devices.values():
            start_afresh(device)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
