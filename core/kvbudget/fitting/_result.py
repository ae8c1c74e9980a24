"""What `kvbudget fit` found."""

from decimal import Decimal
from typing import Any

import attrs

from kvbudget._units import MiB, ceil_div
from kvbudget.fitting._output import Outcome
from kvbudget.fitting._rehearsal import TestMemory
from kvbudget.fitting._trials import Findings, Status, Value

_TOLERANCE = 1.1


def _marker(used_bytes: int) -> str:
    return f'@pytest.mark.memory_guard("{ceil_div(used_bytes, MiB)}MiB", tolerance={_TOLERANCE})'


@attrs.frozen(kw_only=True)
class FitResult:
    """The fields are the keys of `kvbudget fit --json`. Whatever is unknown is None.

    A searched value is bytes as an int, or a number in the command's own units as a Decimal.
    """

    status: str
    reason: str | None
    method: str | None
    variable: str | None
    least: Value | None
    safe_from: int | None
    passed_at: Value | None
    failed_at: Value | None
    runs: int
    scope: str | None
    peak_bytes: int | None
    card_peak_bytes: tuple[int, ...] | None
    left_bytes: int | None
    timeline: tuple[int, ...] | None
    notes: tuple[str, ...]
    output: str | None
    marker: str | None
    tests: tuple[TestMemory, ...]

    def to_dict(self) -> dict[str, Any]:
        """Return what JSON can hold. Each test also gets its own marker."""
        fields = {name: _plain(value) for name, value in attrs.asdict(self).items()}
        for test in fields["tests"]:
            test["marker"] = _marker(test["used_bytes"]) if test["used_bytes"] else None
        return fields


def summarize(findings: Findings, variable: str | None) -> FitResult:
    usage, found = findings.usage, findings.status is Status.FOUND
    guarded = _guarded_bytes(findings) if found else None
    notes = list(findings.notes)
    if found and findings.tests and guarded is None:
        notes.append(
            "No test's body took memory in its own process, and that is all that a marker "
            "measures. For a fixture or a worker, mark a section."
        )
    return FitResult(
        status=findings.status.value,
        reason=findings.reason,
        method=findings.method,
        variable=variable,
        least=findings.least,
        safe_from=findings.safe_from,
        passed_at=findings.passed_at,
        failed_at=findings.failed_at,
        runs=len(findings.runs),
        scope=usage.scope if usage else None,
        peak_bytes=usage.peak_bytes if usage else None,
        card_peak_bytes=tuple(usage.card_peak_bytes or [usage.peak_bytes]) if usage else None,
        left_bytes=usage.left_bytes if usage else None,
        timeline=usage.timeline if usage else None,
        notes=tuple(notes),
        output=_failed_output(findings),
        marker=None if guarded is None else _marker(guarded),
        tests=tuple(findings.tests or ()) if found else (),
    )


def _guarded_bytes(findings: Findings) -> int | None:
    """The guard measures a test's body, or else one process once its context exists."""
    usage = findings.usage
    if findings.tests is not None:
        return max((test.used_bytes for test in findings.tests), default=0) or None
    if usage is None or usage.guarded_bytes is not None:
        return usage.guarded_bytes if usage else None
    return max(0, usage.peak_bytes - (usage.context_bytes or 0))


def _failed_output(findings: Findings) -> str | None:
    if findings.status in (Status.FOUND, Status.INTERRUPTED, Status.IGNORED):
        return None
    last = findings.runs[-1]
    return last.output if last.outcome is not Outcome.PASS or findings.usage is None else None


def _plain(value: object) -> Any:
    if isinstance(value, Decimal):
        return int(value) if value == int(value) else float(value)
    return list(value) if isinstance(value, tuple) else value
