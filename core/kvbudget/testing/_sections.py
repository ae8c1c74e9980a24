"""Carrying a section's measurement from whichever process runs it to the guard that waits for it.

A guard makes a temporary folder named after its process and the section. A section looks for the
folders of its own process and of that process's ancestors. Unlike an environment variable, this
reaches workers that were started before the guard, such as a pool's or a fork server's.
"""

import hashlib
import json
import os
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import attrs

from kvbudget.protocols import Device
from kvbudget.testing._decorating import block_or_decorator
from kvbudget.testing._use import MemoryGuardError, Use, measure_use


def _folder_prefix(pid: int, name: str) -> str:
    return f"kvbudget-guard-{pid}-{hashlib.sha256(name.encode()).hexdigest()[:16]}-"


@contextmanager
def collect_sections(name: str, results: list[Use]) -> Iterator[None]:
    """Append one result for each run of the section in the block, and insist on at least one."""
    with tempfile.TemporaryDirectory(
        prefix=_folder_prefix(os.getpid(), name), ignore_cleanup_errors=True
    ) as folder:
        yield
        reports = [path.read_text() for path in Path(folder).iterdir()]
    if not reports:
        raise MemoryGuardError(
            f"section {name!r} never ran, so nothing was measured; check that this process or one "
            f"that it started reaches memory_section({name!r}) before the guard ends"
        )
    if not all(reports):
        raise MemoryGuardError(
            f"section {name!r} began but did not finish: it raised, its process died, or the guard "
            "did not wait for it"
        )
    results.extend(Use(**use) for report in reports for use in json.loads(report))


@block_or_decorator
def memory_section(name: str, *, device: Device | Sequence[Device] | None = None) -> Iterator[None]:
    """Mark code for ``memory_guard(section=name)``, in the guard's process or any descendant.

    It also works as a decorator. Where no guard waits for it, it does not touch the device.
    """
    import psutil

    this = psutil.Process()
    prefixes = tuple(_folder_prefix(process.pid, name) for process in (this, *this.parents()))
    reports = [
        folder / uuid.uuid4().hex
        for folder in Path(tempfile.gettempdir()).glob("kvbudget-guard-*")
        if folder.name.startswith(prefixes)
    ]
    if not reports:
        yield
        return
    results: list[Use] = []
    _write(reports, "")
    with measure_use(device, results):
        yield
    _write(reports, json.dumps([attrs.asdict(use) for use in results]))


def _write(reports: list[Path], text: str) -> None:
    for report in reports:
        with suppress(FileNotFoundError):  # The guard has already given its verdict.
            report.write_text(text)
