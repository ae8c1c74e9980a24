"""What `kvbudget profile` found, in the terminal."""

from kvbudget import format_size
from kvbudget.cli._output import console, printable
from kvbudget.profiling import Report

_LABELS = {"non_torch": "non-torch", "withheld": "not free", "kv_cache": "KV cache"}


def show_report(target: str, report: Report) -> None:
    out = console()
    device = f"an emulated {report.device}" if report.emulated else report.device
    verdict, colour = ("fits", "green") if report.fits else ("does not fit", "red")
    out.print(printable(f"{target} on {device}: {verdict}"), style=colour, soft_wrap=True)
    settings = ", ".join(f"{name}={value}" for name, value in report.settings.items())
    out.print(settings + "\n", style="dim", soft_wrap=True)
    for name, figure in (report.memory or {}).items():
        if figure.bytes or name != "withheld":
            row = f"{_LABELS.get(name, name):<12}{format_size(figure.bytes):>12}"
            out.print(row, style="bold" if name == "kv_cache" else "")
    if cache := report.cache:
        out.print(
            f"\n{cache.num_blocks:,} blocks of {cache.block_size:,} tokens; "
            f"{cache.kv_tokens:,} KV tokens; full-length requests: {cache.resident_requests:,}",
            soft_wrap=True,
        )
    if report.problem:
        out.print(printable(report.problem), soft_wrap=True)
    if report.memory:
        note = "This was an eager run, without an engine's own kernels and graphs."
        out.print(note, style="dim", soft_wrap=True)
