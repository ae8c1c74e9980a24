"""What `kvbudget profile` found, as JSON and in the terminal."""

from collections.abc import Mapping

import attrs

from kvbudget._budget import Budget
from kvbudget._profile import Profile
from kvbudget._units import format_size
from kvbudget.cli._output import console, printable
from kvbudget.planning import Cache, Figure
from kvbudget.planning.toolkit import known

_LABELS = {"non_torch": "non-torch", "withheld": "not free", "kv_cache": "KV cache"}


@attrs.frozen(kw_only=True)
class Report:
    """``memory`` is None if the run itself did not fit, and ``cache`` also without a layout."""

    fits: bool = False
    device: str
    emulated: bool
    settings: Mapping[str, int | float | str]
    memory: Mapping[str, Figure] | None = None
    cache: Cache | None = None
    problem: str | None = None


def memory_figures(measured: Profile, budget: Budget) -> dict[str, Figure]:
    """The figures after ``requested`` add up to it, and are named as a plan names them."""
    weights, activations = measured.weights_bytes or 0, measured.peak_increase_bytes or 0
    sizes = {
        "weights": weights,
        "activations": activations,
        "non_torch": sum(budget.costs.values()) - weights - activations,
        "withheld": budget.withheld_bytes,
        "kv_cache": budget.available_bytes,
    }
    return {
        "total": known(budget.total_bytes, "measured"),
        "requested": known(budget.requested_bytes, "exact"),
        **{name: known(nbytes, "measured") for name, nbytes in sizes.items()},
    }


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
