"""What `kvbudget fit` prints."""

import math
from collections.abc import Iterator, Sequence
from decimal import Decimal

from kvbudget._units import MiB, format_size
from kvbudget.cli._output import console, printable
from kvbudget.fitting._output import Outcome
from kvbudget.fitting._trials import Findings, Status, Value, show_value
from kvbudget.fitting._usage import Usage

_TOLERANCE = 1.1
_CHART_ROWS = 6
_CHART_COLUMNS = 60
_OUTPUT_LINES = 40


def as_json(findings: Findings, variable: str | None) -> dict[str, object]:
    usage = findings.usage
    return {
        "status": findings.status,
        "reason": findings.reason,
        "method": findings.method,
        "variable": variable,
        "least": _number(findings.least),
        "safe_from": findings.safe_from,
        "passed_at": _number(findings.passed_at),
        "failed_at": _number(findings.failed_at),
        "runs": len(findings.runs),
        "scope": usage and usage.scope,
        "peak_bytes": usage and usage.peak_bytes,
        "left_bytes": usage and usage.left_bytes,
        "timeline": usage and usage.timeline,
        "notes": findings.notes,
        "output": _failed_output(findings),
        "marker": _marker(findings),
    }


def show(findings: Findings, variable: str | None) -> None:
    from rich.text import Text

    out = console()
    if output := _failed_output(findings):
        out.print("The end of the last run's output:", style="bold")
        output = output.encode(out.encoding, "backslashreplace").decode(out.encoding)
        for line in Text.from_ansi(output).plain.splitlines()[-_OUTPUT_LINES:]:
            indent = " " * (len(line) - len(line.lstrip()))
            out.print(f"  | {indent}{printable(line)}", soft_wrap=True)
        out.print()
    if findings.usage is not None and findings.status is Status.FOUND:
        blocks = "#" * 8 if out.options.ascii_only else "▁▂▃▄▅▆▇█"
        for line in _chart(findings.usage, blocks):
            out.print(line, soft_wrap=True)
        out.print()
    if findings.reason is not None:
        out.print(f"No answer: {printable(findings.reason)}.", style="yellow", soft_wrap=True)
    for name, text in _figures(findings, variable):
        out.print(Text.assemble((f"{name:<12}", "bold"), printable(text)), soft_wrap=True)
    for note in findings.notes:
        out.print(f"\n{printable(note)}", soft_wrap=True)
    if marker := _marker(findings):
        out.print(f"\n{marker}", soft_wrap=True)
    elif findings.status is Status.FOUND:
        out.print("\nNo marker for the guard: the command's device memory was not seen.")


def _figures(findings: Findings, variable: str | None) -> Iterator[tuple[str, str]]:
    prefix = "" if variable is None else f"{variable}="
    if findings.least is None:
        values = {"passed at": findings.passed_at, "failed at": findings.failed_at}
    elif findings.method == "sampling":
        values = {}
    else:
        values = {"least": findings.least, "safe from": findings.safe_from}
        if findings.safe_from is None:
            values["failed at"] = findings.failed_at
    for name, value in values.items():
        if value is not None:
            yield name, prefix + show_value(value)
    if findings.usage is not None:
        yield "peak", show_value(findings.usage.peak_bytes)
        yield "left behind", format_size(findings.usage.left_bytes)
    yield "runs", f"{len(findings.runs)} ({findings.method})"


def _chart(usage: Usage, blocks: str) -> Iterator[str]:
    peak, eighths = usage.peak_bytes, len(blocks)
    heights = [math.ceil(level * _CHART_ROWS * eighths / peak) for level in _fit(usage.timeline)]
    labels = {_CHART_ROWS - 1: format_size(peak), 0: "0"}
    for row in reversed(range(_CHART_ROWS)):
        fills = (min(max(height - row * eighths, 0), eighths) for height in heights)
        bars = "".join(f" {blocks}"[fill] for fill in fills)
        yield f"{labels.get(row, ''):>11} |{bars}".rstrip()
    axis = "allocations and frees, in order" if usage.scope == "recording" else "time"
    yield f"{'':>11} +{f' {axis} ':-^{_CHART_COLUMNS}}"


def _fit(levels: Sequence[int]) -> Iterator[int]:
    """Stretch or squeeze the levels to the chart's width, keeping each spike."""
    for column in range(_CHART_COLUMNS):
        start, end = (edge * len(levels) // _CHART_COLUMNS for edge in (column, column + 1))
        yield max(levels[start : max(end, start + 1)])


def _marker(findings: Findings) -> str | None:
    usage = findings.usage
    if usage is None or findings.status is not Status.FOUND:
        return None
    # The guard starts measuring once the context exists.
    mebibytes = math.ceil(max(0, usage.peak_bytes - (usage.context_bytes or 0)) / MiB)
    return f'@pytest.mark.memory_guard("{mebibytes}MiB", tolerance={_TOLERANCE})'


def _failed_output(findings: Findings) -> str | None:
    if findings.status in (Status.FOUND, Status.INTERRUPTED, Status.IGNORED):
        return None
    last = findings.runs[-1]
    return last.output if last.outcome is not Outcome.PASS or findings.usage is None else None


def _number(value: Value | None) -> float | None:
    if isinstance(value, Decimal):
        return int(value) if value == int(value) else float(value)
    return value
