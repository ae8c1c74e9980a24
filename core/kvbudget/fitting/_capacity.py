"""Finding the least capacity of a card: by sampling, by replay, or by running again."""

import time
from collections.abc import Iterator

from kvbudget._units import format_size
from kvbudget.fitting._bisection import DEFAULT_STEP, bisect
from kvbudget.fitting._output import Outcome
from kvbudget.fitting._rehearsal import Recording
from kvbudget.fitting._trials import SearchStopped, Status, Trials, Value, show_value


def search_capacity(trials: Trials, total_bytes: int, replay_seconds: float) -> None:
    known = trials.findings
    known.method = "sampling" if trials.rehearsal is None else "replay"
    if trials.run(f"a card of {format_size(total_bytes)}") is not Outcome.PASS:
        known.failed_at = total_bytes
        raise SearchStopped(
            Status.TOO_LITTLE,
            f"the command runs short of memory on this card of {format_size(total_bytes)}; a "
            "larger one, which may be a fake, can show how much it needs",
        )
    known.passed_at = total_bytes
    if known.usage is None:
        raise SearchStopped(
            Status.INCONCLUSIVE, _why_unseen(simulated=trials.rehearsal is not None)
        )
    if trials.rehearsal is None or trials.recording is None:
        known.least = known.usage.peak_bytes
        return
    recording = trials.recording
    least, safe_from = _replay(trials, trials.rehearsal.replay(trials.folder), replay_seconds)
    if recording.doubt is None:
        known.least, known.safe_from = least, safe_from
        known.passed_at, known.failed_at = least, least - 1
        return
    known.method = "rerun"
    known.notes.append(f"Replay is unsound, so the command was run again: {recording.doubt}.")
    trials.progress(f"replay is unsound: {recording.doubt}\n")
    _rerun(trials, recording, min(least, total_bytes), safe_from)


def _why_unseen(*, simulated: bool) -> str:
    if simulated:
        return (
            "the command passed but allocated nothing on the fake; it must run Python with "
            "kvbudget installed and PYTHONPATH kept, and use torch's accelerator or open_device()"
        )
    return "the command passed but was never seen to hold memory; check that it uses this device"


def _replay(trials: Trials, ranges: Iterator[tuple[int, bool]], seconds: float) -> tuple[int, int]:
    """Return the least capacity that fits, and the least from which every capacity does."""
    deadline = time.monotonic() + seconds
    least = safe_from = next(ranges)[0]
    unbroken = True
    for capacity, fits in ranges:
        unbroken = unbroken and fits
        if fits:
            least = capacity
        if unbroken:
            safe_from = capacity
        if time.monotonic() > deadline:
            trials.findings.passed_at = least
            raise SearchStopped(
                Status.INCONCLUSIVE,
                f"replay timed out after {seconds:g} s, having shown that every capacity from "
                f"{show_value(safe_from)} fits; raise --timeout to try the smaller ones",
            )
    return least, safe_from


def _rerun(trials: Trials, first: Recording, predicted: int, safe_from: int) -> None:
    """Test replay's answer and the byte below it, and bisect if the program adapts."""
    known = trials.findings

    def passes(capacity: Value) -> bool:
        outcome = trials.run(f"a card of {show_value(capacity)}", capacity=int(capacity))
        # A test that skips itself on a small card passes without having run.
        return outcome is Outcome.PASS and trials.recording is not None

    if not passes(predicted):
        known.failed_at = predicted
    else:
        known.passed_at, usage = predicted, known.usage
        allocated_alike = trials.recording is not None and trials.recording.digest == first.digest
        if not passes(predicted - 1):
            known.least, known.failed_at, known.usage = predicted, predicted - 1, usage
            known.safe_from = safe_from if allocated_alike else None
            return
        known.passed_at, known.failed_at = predicted - 1, first.context_bytes
    bisect(trials, passes, DEFAULT_STEP)
    known.notes.append(
        "Reruns bisect the capacity, so a smaller card may also pass, and a larger one may fail."
    )
