"""What `kvbudget fit` prints."""

import math
from collections.abc import Iterator, Sequence
from decimal import Decimal

from kvbudget import format_size
from kvbudget.cli._output import console, printable
from kvbudget.fitting import FitResult

_CHART_ROWS = 6
_CHART_COLUMNS = 60
_OUTPUT_LINES = 40


def show(result: FitResult, *, per_test: bool) -> None:
    from rich.text import Text

    out = console()
    if result.output:
        out.print("The end of the last run's output:", style="bold")
        output = result.output.encode(out.encoding, "backslashreplace").decode(out.encoding)
        for line in Text.from_ansi(output).plain.splitlines()[-_OUTPUT_LINES:]:
            indent = " " * (len(line) - len(line.lstrip()))
            out.print(f"  | {indent}{printable(line)}", soft_wrap=True)
        out.print()
    if result.timeline and result.status == "found":
        blocks = "#" * 8 if out.options.ascii_only else "▁▂▃▄▅▆▇█"
        for line in _chart(result.timeline, result.scope, blocks):
            out.print(line, soft_wrap=True)
        out.print()
    if result.reason is not None:
        out.print(f"No answer: {printable(result.reason)}.", style="yellow", soft_wrap=True)
    for name, text in _figures(result):
        out.print(Text.assemble((f"{name:<12}", "bold"), printable(text)), soft_wrap=True)
    for note in result.notes:
        out.print(f"\n{printable(note)}", soft_wrap=True)
    for line in _markers(result, per_test=per_test):
        out.print(line, soft_wrap=True)


def _markers(result: FitResult, *, per_test: bool) -> Iterator[str]:
    tests = sorted(result.to_dict()["tests"], key=lambda test: -test["used_bytes"])
    if per_test and tests:
        for test in tests:
            peak = test["peak_bytes"]
            card = "" if peak is None else f", with {format_size(peak)} on the card"
            yield f"\n{printable(test['name'])} used {format_size(test['used_bytes'])}{card}"
            yield from filter(None, [test["marker"]])
    elif result.marker:
        yield ""
        if len(tests) > 1:
            yield f"For {printable(tests[0]['name'])}, the largest test (--per-test lists all):"
        yield result.marker
    elif result.status == "found" and not tests:
        yield "\nNo marker for the guard: the command's device memory was not seen."


def _value(value: int | Decimal) -> str:
    return f"{value:f}" if isinstance(value, Decimal) else f"{format_size(value)} ({value} bytes)"


def _figures(result: FitResult) -> Iterator[tuple[str, str]]:
    prefix = "" if result.variable is None else f"{result.variable}="
    if result.least is None:
        values = {"passed at": result.passed_at, "failed at": result.failed_at}
    elif result.method == "sampling":
        values = {}
    else:
        values = {"least": result.least, "safe from": result.safe_from}
        if result.safe_from is None:
            values["failed at"] = result.failed_at
    for name, value in values.items():
        if value is not None:
            yield name, prefix + _value(value)
    if result.peak_bytes is not None and result.left_bytes is not None:
        yield "peak", _value(result.peak_bytes)
        if result.card_peak_bytes and len(result.card_peak_bytes) > 1:
            yield "each card", ", ".join(map(format_size, result.card_peak_bytes))
        yield "left behind", format_size(result.left_bytes)
    yield "runs", f"{result.runs} ({result.method})"


def _chart(levels: Sequence[int], scope: str | None, blocks: str) -> Iterator[str]:
    peak, eighths = max(levels), len(blocks)
    heights = [math.ceil(level * _CHART_ROWS * eighths / peak) for level in _fit(levels)]
    labels = {_CHART_ROWS - 1: format_size(peak), 0: "0"}
    for row in reversed(range(_CHART_ROWS)):
        fills = (min(max(height - row * eighths, 0), eighths) for height in heights)
        bars = "".join(f" {blocks}"[fill] for fill in fills)
        yield f"{labels.get(row, ''):>11} |{bars}".rstrip()
    axis = "allocations and frees, in order" if scope == "recording" else "time"
    yield f"{'':>11} +{f' {axis} ':-^{_CHART_COLUMNS}}"


def _fit(levels: Sequence[int]) -> Iterator[int]:
    """Stretch or squeeze the levels to the chart's width, keeping each spike."""
    for column in range(_CHART_COLUMNS):
        start, end = (edge * len(levels) // _CHART_COLUMNS for edge in (column, column + 1))
        yield max(levels[start : max(end, start + 1)])
