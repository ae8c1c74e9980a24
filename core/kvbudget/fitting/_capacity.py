"""Finding the least capacity of a card: by sampling, by replay, or by running again."""

import time

from kvbudget._units import format_size
from kvbudget.fitting._bisection import DEFAULT_STEP, bisect
from kvbudget.fitting._output import Outcome
from kvbudget.fitting._rehearsal import Recording
from kvbudget.fitting._replay import possible_capacities, safe_capacities
from kvbudget.fitting._trials import SearchStopped, Status, Trials, Value, show_value


def search_capacity(trials: Trials, total_bytes: int, replay_seconds: float) -> None:
    known = trials.findings
    known.method = "sampling" if trials.rehearsal is None else "replay"
    if trials.run(f"a card of {format_size(total_bytes)}") is not Outcome.PASS:
        known.failed_at = total_bytes
        raise SearchStopped(
            Status.TOO_LITTLE,
            "the command runs short of memory on this card; a larger one, which may be a fake, "
            "can show how much it needs",
        )
    if known.usage is None:
        raise SearchStopped(Status.INCONCLUSIVE, _why_unseen(trials))
    recording = trials.recording
    if recording is None:
        known.least = known.usage.peak_bytes
        return
    if recording.own_card and recording.doubt is not None:
        raise SearchStopped(
            Status.INCONCLUSIVE,
            f"replay is unsound ({recording.doubt}), and a rerun cannot resize a card that the "
            "command builds itself; have it call kvbudget.open_device() with no name",
        )
    least, safe_from = _replay(trials, recording, replay_seconds)
    if recording.doubt is None:
        known.least, known.safe_from = least, safe_from
        known.passed_at, known.failed_at = least, least - 1
        return
    known.method, known.passed_at, known.failed_at = "rerun", total_bytes, None
    known.notes.append(f"Replay is unsound, so the command was run again: {recording.doubt}.")
    trials.progress(f"replay is unsound: {recording.doubt}\n")
    _rerun(trials, recording, min(least, total_bytes), safe_from)


def _why_unseen(trials: Trials) -> str:
    if trials.rehearsal is None:
        return "the command passed but was never seen to hold memory; check that it uses this card"
    return (
        "the command passed but allocated nothing on the fake; it must run Python with "
        "kvbudget installed and PYTHONPATH kept, and use torch's accelerator or open_device()"
    )


def _replay(trials: Trials, recording: Recording, seconds: float) -> tuple[int, int]:
    """Return the least capacity that fits, and the least from which every capacity does."""
    deadline = time.monotonic() + seconds
    known = trials.findings

    def check_time() -> None:
        if time.monotonic() > deadline:
            raise SearchStopped(
                Status.INCONCLUSIVE, f"replay timed out after {seconds:g} s; raise --timeout"
            )

    trials.progress("replaying on smaller cards\n")
    for safe_from in safe_capacities(recording):
        known.passed_at = safe_from
        check_time()
    for least in possible_capacities(recording, safe_from):
        known.failed_at = least - 1
        check_time()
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
        known.passed_at = predicted
        allocated_alike = trials.recording is not None and trials.recording.digest == first.digest
        if not passes(predicted - 1):
            known.least, known.failed_at = predicted, predicted - 1
            known.safe_from = safe_from if allocated_alike else None
            return
        known.passed_at, known.failed_at = predicted - 1, first.context_bytes
    bisect(trials, passes, DEFAULT_STEP)
    known.notes.append(
        "Reruns bisect the capacity, so a smaller card may also pass, and a larger one may fail."
    )
