"""A plan in the terminal."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from kvbudget._units import GiB
from kvbudget.cli._output import console, printable
from kvbudget.planning import Figure, Plan

if TYPE_CHECKING:
    from rich.console import Console

_BAR_WIDTH = 72
# Each part has its own mark as well as a colour, so that the bar reads without colour too.
_PARTS = {
    "context": ("context", ":", "bright_black"),
    "weights": ("weights", "W", "blue"),
    "activations": ("activations", "a", "magenta"),
    "non_torch": ("non-torch", "n", "yellow"),
    "graphs": ("graphs", "g", "cyan"),
    "kv_cache": ("KV cache", "K", "green"),
    "headroom": ("headroom", ".", "default"),
}


def show_plan(model: str, plan: Plan) -> None:
    out = console()
    cards = int(plan.settings["tensor_parallel_size"]) * len(plan.stages)
    device = f"{cards} x {plan.device}" if cards > 1 else plan.device
    out.print(printable(f"{model} on {device}, {plan.engine}: "), end="", soft_wrap=True)
    out.print(_verdict(plan), style=_verdict_style(plan))
    out.print()
    _show_memory(out, plan, "tightest card" if len(plan.stages) > 1 else "card")
    out.print()
    if plan.fits:
        _show_cache(out, plan)
    else:
        _show_advice(out, plan)
    out.print()
    for note in plan.notes:
        out.print(printable(note), style="dim", soft_wrap=True)


def show_comparison(model: str, plans: Sequence[Plan]) -> None:
    out = console()
    out.print(printable(f"{model}, at {plans[0].settings['max_model_len']:,} tokens"), "\n")
    rows = [("device", "engine", "verdict", "KV GiB", "range", "KV tokens", "requests", "longest")]
    rows += [
        (
            printable(plan.device),
            plan.engine,
            _verdict(plan),
            _gib(plan.memory.kv_cache.bytes),
            _range(plan.memory.kv_cache),
            f"{plan.cache.kv_tokens:,}",
            f"{plan.cache.resident_requests:,}",
            f"{plan.cache.largest_model_len:,}",
        )
        for plan in plans
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row, style in zip(rows, ["bold", *map(_verdict_style, plans)], strict=True):
        cells = zip(row, "<<<>>>>>", widths, strict=True)
        line = "  ".join(f"{cell:{side}{width}}" for cell, side, width in cells)
        out.print(line, style=style, soft_wrap=True)
    for plan in plans:
        if not plan.fits:
            out.print(f"\n{printable(plan.device)}:", style="bold")
            _show_advice(out, plan)


def _verdict(plan: Plan) -> str:
    return "barely fits" if plan.marginal else "fits" if plan.fits else "does not fit"


def _verdict_style(plan: Plan) -> str:
    return "yellow" if plan.marginal else "green" if plan.fits else "red"


def _gib(nbytes: int) -> str:
    return f"{nbytes / GiB:.2f}"


def _range(figure: Figure) -> str:
    return "" if figure.low == figure.high else f"{_gib(figure.low)} to {_gib(figure.high)}"


def _show_memory(out: "Console", plan: Plan, whole: str) -> None:
    from rich.text import Text

    figures: dict[str, Figure] = {name: getattr(plan.memory, name) for name in _PARTS}
    width = min(_BAR_WIDTH, out.width - 2)
    cells = _cells([max(0, figure.bytes) for figure in figures.values()], width)
    # Where there is colour, a mark is drawn on its own colour, which makes the bar solid.
    bar = [
        (mark * count, f"{colour} on {colour}")
        for (_, mark, colour), count in zip(_PARTS.values(), cells, strict=True)
    ]
    out.print(Text.assemble("[", *bar, "]"))
    out.print(f"  {'':<13}{'GiB':>8}  {'basis':<9}  range", style="bold")
    for (label, mark, colour), figure in zip(_PARTS.values(), figures.values(), strict=True):
        row = f" {label:<13}{_gib(figure.bytes):>8}  {figure.basis:<9}  {_range(figure)}".rstrip()
        style = "red" if figure.bytes < 0 else ""
        out.print(Text.assemble((mark, f"{colour} on {colour}"), (row, style)), soft_wrap=True)
    total, share = plan.memory.total, plan.settings["gpu_memory_utilization"]
    claim = f"utilization {share:g} is {_gib(plan.memory.requested.bytes)}"
    out.print(f"  {whole:<13}{_gib(total.bytes):>8}  {total.basis:<9}  {claim}", soft_wrap=True)


def _cells(sizes: list[int], width: int) -> list[int]:
    """Share out the bar's cells, with at least one for each part that is not empty."""
    cells = [max(round(width * size / sum(sizes)), size > 0) for size in sizes]
    cells[cells.index(max(cells))] += width - sum(cells)
    return cells


def _show_cache(out: "Console", plan: Plan) -> None:
    cache, length = plan.cache, plan.settings["max_model_len"]
    rows = {
        "Blocks": f"{cache.num_blocks:,} of {cache.block_size:,} tokens; "
        f"a request of {length:,} tokens takes {cache.blocks_per_request:,}",
        "vLLM prints": f"{cache.kv_tokens:,} tokens, concurrency {cache.max_concurrency:.2f}x",
        "Really holds": f"{cache.resident_requests:,} full-length "
        f"request{'s' * (cache.resident_requests != 1)}; "
        f"the longest it can serve is {cache.largest_model_len:,} tokens",
        "Pin it with": " ".join(plan.pin_args),
    }
    for label, text in rows.items():
        out.print(f"{label:<14}{text}", soft_wrap=True)


def _show_advice(out: "Console", plan: Plan) -> None:
    out.print(plan.problem, soft_wrap=True)
    if not plan.advice:
        out.print(
            "No change of settings was found that fits; try a larger card or smaller weights."
        )
        return
    out.print("Add one of these:")
    for advice in plan.advice:
        out.print(f"  {' '.join(advice.args)}", style="bold", soft_wrap=True)
        caveat = " (within the estimates' error)" if advice.marginal else ""
        out.print(f"      {advice.summary}{caveat}", soft_wrap=True)
