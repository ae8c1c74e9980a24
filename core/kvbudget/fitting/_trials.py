"""Running the command again and again, and keeping what is known so far."""

import enum
import json
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any

import attrs

from kvbudget._capabilities import supports
from kvbudget._units import format_size
from kvbudget.fitting._output import Outcome
from kvbudget.fitting._processes import Scratch
from kvbudget.fitting._rehearsal import Recording, Rehearsal, TestMemory
from kvbudget.fitting._runs import Command, Run, off_the_card, run_command
from kvbudget.fitting._usage import Sampler, Timeline, Usage
from kvbudget.protocols import Capability, Device

# kvbudget's pytest plugin notes in this folder that tests ran, and measures them when asked.
_TESTS_VARIABLE = "KVBUDGET_FIT_TESTS"
_KEEP_THE_FAKE = (
    "each process must run Python with kvbudget installed, without -E, -I or -S, and keep "
    "PYTHONPATH and KVBUDGET_FAKE_CARD"
)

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
    tests: Sequence[TestMemory] | None = None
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
        self, command: Command, device: Any, scratch: Scratch, progress: Callable[[str], None]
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
        self._tests_folder = scratch.new_folder()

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
            run, usage = run_command(self._command, variables, self._scratch), None
        elif self.rehearsal is None:
            sampler = Sampler(self.device)
            variables = {**variables, _TESTS_VARIABLE: str(self._tests_folder)}
            run = run_command(self._command, variables, self._scratch, sampler.sample)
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
            self.findings.tests = self.recording.tests if self.recording else None
        if run.outcome is Outcome.INCONCLUSIVE:
            raise SearchStopped(Status.INCONCLUSIVE, f"the run with {label} {self._explain(run)}")
        if run.outcome is Outcome.PASS and (missing := self._unmeasured(run)):
            self.findings.usage = None
            self.findings.note(f"The work of a process was not measured: {missing}.")
            raise SearchStopped(Status.INCONCLUSIVE, f"{missing}; {_KEEP_THE_FAKE}")
        return run.outcome

    def measure_tests(self, variables: Mapping[str, str]) -> None:
        """If pytest ran on a real device, run it again with the guard around each test.

        The guard empties the cache, and so would have lowered the samples of the first run.
        """
        listing = self._tests_folder / "tests"
        if not listing.exists():
            return
        (self._tests_folder / "measure").touch()
        usage = self.findings.usage
        try:
            passed = self.run("the guard on each test", variables=variables) is Outcome.PASS
        except SearchStopped:
            passed = False
        rows = map(json.loads, listing.read_text().splitlines() if passed else ())
        self.findings.tests = [TestMemory(name=name, used_bytes=used) for name, used in rows]
        self.findings.usage = usage
        if not passed:
            self.findings.note("The tests failed under the guard, so there is no marker.")

    def _unmeasured(self, run: Run) -> str | None:
        if self.recording is None:
            return None
        lost = off_the_card(run.torch_users, self.recording.process_ids)
        return self.recording.unmeasured or lost

    def _rehearse(
        self, rehearsal: Rehearsal, variables: Mapping[str, str], total_bytes: int
    ) -> tuple[Run, Usage | None]:
        folder = self._scratch.new_folder()
        card = rehearsal.environment(folder, total_bytes)
        run = run_command(self._command, {**variables, **card}, self._scratch)
        finished = run.exit_status is not None
        self.recording = recording = rehearsal.recording(folder, total_bytes) if finished else None
        if recording is None:
            return run, None
        unexplained = run.outcome is Outcome.INCONCLUSIVE
        if recording.overflowed or (unexplained and recording.ended_refused):
            run = attrs.evolve(run, outcome=Outcome.EXHAUSTED)
        elif run.outcome is Outcome.PASS and recording.unhandled_refusal:
            run = attrs.evolve(run, outcome=Outcome.EXHAUSTED)
            self.findings.note(
                "A thread, task or child ran out of memory with nothing to catch it. That run was "
                "counted as too little, although the command exited with 0."
            )
        return run, Usage(
            scope="recording",
            timeline=Timeline(recording.levels).points,
            left_bytes=recording.left_bytes,
            context_bytes=recording.context_bytes,
            card_peak_bytes=recording.card_peak_bytes,
            guarded_bytes=recording.guarded_bytes,
        )

    def _explain(self, run: Run) -> str:
        if run.exit_status is None:
            seconds = self._command.timeout_seconds
            return f"timed out after {seconds:g} s; raise --timeout if it needs longer"
        if self.rehearsal is not None and "Torch not compiled with" in run.output:
            return (
                f"{run.ending} because its torch did not get the fake; {_KEEP_THE_FAKE}, and use "
                "the card's own device type"
            )
        return (
            f"{run.ending} and gave no known sign of too little memory; mend the failure or, if "
            "memory is the cause, give part of its message as plain text with --oom-message"
        )
