"""Finding the least capacity of a card: by sampling, by replay, or by running again."""

from kvbudget._units import LARGEST_SIZE, format_size
from kvbudget.fitting._bisection import DEFAULT_STEP, bisect, confirm
from kvbudget.fitting._output import Outcome
from kvbudget.fitting._rehearsal import Recording
from kvbudget.fitting._replay import OutOfTime, least_capacity, safe_capacity
from kvbudget.fitting._runs import Run
from kvbudget.fitting._trials import SearchStopped, Status, Trials, Value, show_value

_SAFE_FROM_SHARE = 0.1


def search_capacity(trials: Trials, total_bytes: int, seconds: float) -> None:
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
    least = _replayed_least(trials, recording, seconds)
    if recording.doubt is None:
        known.least, known.passed_at, known.failed_at = least, least, least - 1
        fitting_bytes = LARGEST_SIZE if recording.own_card else total_bytes
        known.safe_from = _replayed_safe_from(trials, recording, fitting_bytes, seconds)
        return
    known.method, known.passed_at = "rerun", total_bytes
    known.note(f"Replay is unsound, so the command was run again: {recording.doubt}.")
    trials.progress(f"replay is unsound: {recording.doubt}\n")
    _rerun(trials, recording, min(least, total_bytes), total_bytes, seconds)


def _why_unseen(trials: Trials) -> str:
    if trials.rehearsal is None:
        return "the command passed but was never seen to hold memory; check that it uses this card"
    return (
        "the command passed but allocated nothing on the fake; it must run Python with "
        "kvbudget installed and PYTHONPATH kept, and use torch's accelerator or open_device()"
    )


def _replayed_least(trials: Trials, recording: Recording, seconds: float) -> int:
    try:
        return least_capacity(recording, seconds, trials.progress)
    except OutOfTime as stopped:
        trials.findings.failed_at = stopped.capacity - 1
        raise SearchStopped(
            Status.INCONCLUSIVE, f"replay timed out after {seconds:g} s; raise --timeout"
        ) from None


def _replayed_safe_from(
    trials: Trials, recording: Recording, fitting_bytes: int, seconds: float
) -> int:
    """A cache that swells takes thousands of replays, and this is the lesser of the two figures."""
    seconds *= _SAFE_FROM_SHARE
    try:
        return safe_capacity(recording, fitting_bytes, seconds, trials.progress)
    except OutOfTime as stopped:
        trials.findings.note(
            f"The safe capacity is not exact: in {seconds:g} s, replay showed only that every card "
            "from there up to this one fits. Raise --timeout to try the rest."
        )
        return stopped.capacity


def _rerun(
    trials: Trials, first: Recording, predicted: int, total_bytes: int, seconds: float
) -> None:
    """Test replay's answer and the byte below it, and bisect if the program adapts."""
    known = trials.findings

    def judge(run: Run) -> Outcome:
        """It passed on a larger card, and a program that adapts may give up in any way."""
        again = trials.recording
        if run.outcome is Outcome.INCONCLUSIVE and run.exit_status is not None:
            ending = "failed with no known sign of too little memory"
        elif run.outcome is Outcome.PASS and again is None:
            ending = "passed without using the card"
        elif run.outcome is Outcome.PASS and again and again.skipped_tests > first.skipped_tests:
            ending = "skipped more tests"
        else:
            return run.outcome
        known.note(
            f"On a smaller card it {ending}. That was counted as too little, since only the "
            "card's size had changed."
        )
        return Outcome.SHORTFALL

    def passes(capacity: Value) -> bool:
        label = f"a card of {show_value(capacity)}"
        return trials.run(label, capacity=int(capacity), judge=judge) is Outcome.PASS

    if not passes(predicted):
        known.failed_at = predicted
    else:
        known.passed_at = predicted
        allocated_alike = trials.recording is not None and trials.recording.digest == first.digest
        if predicted - 1 <= first.context_bytes or not passes(predicted - 1):
            known.least, known.failed_at = predicted, predicted - 1
            if allocated_alike and not first.refused:
                known.safe_from = _replayed_safe_from(trials, first, total_bytes, seconds)
            return
        known.passed_at, known.failed_at = predicted - 1, first.context_bytes
    failing, passing = bisect(known, passes, DEFAULT_STEP)
    if failing > first.context_bytes:
        confirm(passes, failing, expected=False)
    known.least = confirm(passes, passing, expected=True)
    known.note(
        "Reruns bisect the capacity, so a smaller card may also pass, and a larger one may fail. "
        "The command may do less on a small card: the peak and the marker are for the given one."
    )
