"""Running the command again and again, and keeping what is known so far."""

import enum
from collections.abc import Callable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

import attrs

from kvbudget._capabilities import supports
from kvbudget._units import format_size
from kvbudget.fitting._output import Outcome
from kvbudget.fitting._rehearsal import Recording, Rehearsal
from kvbudget.fitting._runs import Command, Run, run_command
from kvbudget.fitting._usage import Sampler, Timeline, Usage
from kvbudget.protocols import Capability, Device

Value = int | Decimal
"""What is searched for: bytes as an int, or a number in the command's own units as a Decimal."""


def show_value(value: Value) -> str:
    if isinstance(value, Decimal):
        return f"{value:f}"
    return f"{format_size(value)} ({value} bytes)"


class Status(enum.StrEnum):
    FOUND = "found"
    TOO_LITTLE = "too_little"
    IGNORED = "ignored"
    FLAKY = "flaky"
    INCONCLUSIVE = "inconclusive"
    INTERRUPTED = "interrupted"


@attrs.define(kw_only=True)
class Findings:
    """Filled in as runs end, so that a search that is cut short still has something to say."""

    status: Status = Status.INTERRUPTED
    reason: str | None = None
    method: str | None = None
    least: Value | None = None
    safe_from: int | None = None
    passed_at: Value | None = None
    failed_at: Value | None = None
    runs: list[Run] = attrs.field(factory=list)
    usage: Usage | None = None
    notes: list[str] = attrs.field(factory=list)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


class SearchStopped(Exception):
    """No answer can be had."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Trials:
    """Runs one command on a real device, a simulated one, or none."""

    def __init__(
        self, command: Command, device: Any, scratch: Path, progress: Callable[[str], None]
    ) -> None:
        self.findings = Findings()
        self.device: Device | None = device
        self.rehearsal: Rehearsal | None = (
            device.rehearsal() if supports(device, Capability.RECORDING) else None
        )
        self.recording: Recording | None = None
        self.progress = progress
        self._command = command
        self._scratch = scratch

    def run(
        self,
        label: str,
        *,
        variables: Mapping[str, str] = {},
        capacity: int | None = None,
        judge: Callable[[Run], Outcome] = lambda run: run.outcome,
    ) -> Outcome:
        """Run once. Anything but a pass or too little memory stops the search.

        ``capacity`` resizes a simulated card, and the usage and notes of such a run are not kept.
        """
        self.progress(f"run {len(self.findings.runs) + 1}: {label} ... ")
        if self.device is None:
            run, usage = run_command(self._command, variables), None
        elif self.rehearsal is None:
            sampler = Sampler(self.device)
            run = run_command(self._command, variables, sampler.sample)
            usage = sampler.usage()
        else:
            total = self.device.mem_get_info()[1] if capacity is None else capacity
            run, usage = self._rehearse(self.rehearsal, variables, total)
            for note in self.recording.notes if self.recording and capacity is None else ():
                self.findings.note(note)
        run = attrs.evolve(run, outcome=judge(run))
        verdicts = {Outcome.PASS: "pass", Outcome.INCONCLUSIVE: "inconclusive"}
        self.progress(f"{verdicts.get(run.outcome, 'too little memory')} ({run.seconds:.1f} s)\n")
        self.findings.runs.append(run)
        if run.outcome is Outcome.PASS and capacity is None:
            self.findings.usage = usage
        if run.outcome is Outcome.INCONCLUSIVE:
            raise SearchStopped(Status.INCONCLUSIVE, f"the run with {label} {self._explain(run)}")
        return run.outcome

    def _rehearse(
        self, rehearsal: Rehearsal, variables: Mapping[str, str], total_bytes: int
    ) -> tuple[Run, Usage | None]:
        folder = self._scratch / str(len(self.findings.runs))
        folder.mkdir()
        card = rehearsal.environment(folder, total_bytes)
        run = run_command(self._command, {**variables, **card})
        finished = run.exit_status is not None
        self.recording = recording = rehearsal.recording(folder, total_bytes) if finished else None
        if recording is None:
            return run, None
        unexplained = run.outcome is Outcome.INCONCLUSIVE
        if recording.overflowed or (unexplained and recording.ended_refused):
            run = attrs.evolve(run, outcome=Outcome.EXHAUSTED)
        return run, Usage(
            scope="recording",
            timeline=Timeline(recording.levels).points,
            left_bytes=recording.left_bytes,
            context_bytes=recording.context_bytes,
        )

    def _explain(self, run: Run) -> str:
        if run.exit_status is None:
            seconds = self._command.timeout_seconds
            return f"timed out after {seconds:g} s; raise --timeout if it needs longer"
        if self.rehearsal is not None and "Torch not compiled with" in run.output:
            return (
                f"{run.ending} because its torch did not get the fake; it must run Python with "
                "kvbudget installed and PYTHONPATH kept, and use the card's own device type"
            )
        return (
            f"{run.ending} and gave no known sign of too little memory; mend the failure or, if "
            "memory is the cause, give part of its message as plain text with --oom-message"
        )
