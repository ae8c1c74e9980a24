"""The fake's side of `kvbudget fit` and `kvbudget run`."""

import pickle
from pathlib import Path
from typing import Any

import attrs

from kvbudget.fitting import LaunchReport, Recording
from kvbudget_fake._driver.machine import Machine
from kvbudget_fake._driver.settings import Settings
from kvbudget_fake._launching.handover import Handover
from kvbudget_fake._launching.occupying import shared_machine
from kvbudget_fake._recording import snapshots
from kvbudget_fake._recording.summary import read_recording, stray_note
from kvbudget_fake._recording.trace import Trace


class Rehearsal:
    """It keeps the books of the latest run, which last only while a process has them open."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._machine = Machine(settings)

    def environment(self, folder: Path, total_bytes: int) -> dict[str, str]:
        settings = attrs.evolve(self._settings, total_bytes=total_bytes)
        return self._start(settings, folder=str(folder), records=True)

    def recording(self, folder: Path, total_bytes: int) -> Recording | None:
        return read_recording(Trace(folder), total_bytes)

    def launch(self, folder: Path, *, snapshot: bool) -> dict[str, str]:
        return self._start(self._settings, folder=str(folder), snapshots=snapshot)

    def report(self, folder: Path, *, snapshot: bool) -> LaunchReport:
        trace, count = Trace(folder), self._settings.count
        ledgers: list[Any] = [self._machine.ledger(index) for index in range(count)]
        notes = [f"The emulation warned: {warning}." for warning in trace.warnings()]
        notes += [
            f"The peaks may be too low: {note}." for note in filter(None, [stray_note(trace)])
        ]
        merged = snapshots.merge_parts(folder, count) if snapshot else None
        for ledger, events in zip(ledgers, merged["device_traces"] if merged else (), strict=False):
            if ledger.peak_bytes and not events:
                notes.append(
                    f"The snapshot has no events of card {ledger.index}: its processes made no "
                    "tensor, were killed, or left by os._exit."
                )
            elif len(events) >= snapshots.MOST_EVENTS:
                notes.append(f"The snapshot has only the last events of card {ledger.index}.")
        if merged and not any(merged["device_traces"]):
            merged = None  # It would replace an earlier one that has something to show.
            notes.append("No snapshot was written, as nothing was allocated.")
        return LaunchReport(
            peak_bytes=[ledger.peak_bytes for ledger in ledgers],
            process_ids=trace.processes(),
            notes=notes,
            snapshot=None if merged is None else pickle.dumps(merged),
        )

    def _start(self, settings: Settings, **reports: Any) -> dict[str, str]:
        self._machine, books = shared_machine(settings)
        return Handover(settings=settings, books=books, **reports).first_variables()
