"""A plan in the terminal."""

import os
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence

import attrs

from kvbudget import GiB
from kvbudget.cli._output import printable
from kvbudget.planning import Engine, Figure, Memory, Plan, Verdict

# Importing rich would take a quarter of the command's time, so these are ANSI codes.
_BOLD, _DIM, _RED, _GREEN, _YELLOW = "1", "2", "31", "32", "33"
_BAR_WIDTH = 72
_PRINTED = "{kv_tokens:,} tokens, concurrency {max_concurrency:.2f}x"
# A mark is drawn on its own colour, so the bar is solid with colour and still reads without.
_PARTS = {
    "context": ("context", ":", "90;100"),
    "weights": ("weights", "W", "34;44"),
    "activations": ("activations", "a", "35;45"),
    "non_torch": ("non-torch", "n", "33;43"),
    "graphs": ("graphs", "g", "36;46"),
    "kv_cache": ("KV cache", "K", "32;42"),
    "headroom": ("headroom", ".", _DIM),
}


def plan_lines(model: str, plan: Verdict, engine: Engine) -> Iterator[str]:
    device = f"{plan.cards} x {plan.device}" if plan.cards > 1 else plan.device
    verdict, colour = _verdict(plan)
    yield f"{printable(f'{model} on {device}, {plan.engine}')}: {_styled(verdict, colour)}"
    yield ""
    if plan.memory:
        yield from _memory_lines(plan, plan.memory)
        yield ""
    if isinstance(plan, Plan):
        yield from _cache_lines(plan, engine) if plan.fits else _advice_lines(plan)
        if plan.fits and plan.advice:
            yield from ("", "To hold a full-length request with room to run it, add one of these:")
            yield from _choices(plan)
        yield ""
    elif plan.phase:
        yield f"{engine.title} stopped in its {plan.phase} phase:"
        yield from _advice_lines(plan) if plan.advice else [printable(str(plan.problem))]
        yield from [""] * bool(plan.notes or plan.backends or plan.assumptions)
    elif plan.problem:
        yield printable(plan.problem)
    backends = [f"Backends: {'; '.join(plan.backends)}."] * bool(plan.backends)
    for note in (*plan.notes, *backends, *(each.text for each in plan.assumptions)):
        yield _styled(printable(note), _DIM)


def comparison_lines(model: str, plans: Sequence[Plan]) -> Iterator[str]:
    lengths = {plan.settings["max_model_len"] for plan in plans}
    length = f"{min(lengths):,} tokens" if len(lengths) == 1 else "each card's longest request"
    yield printable(f"{model}, at {length}")
    yield ""
    rows = [("device", "engine", "verdict", "KV GiB", "range", "KV tokens", "requests", "longest")]
    rows += [
        (
            printable(plan.device),
            plan.engine,
            _verdict(plan)[0],
            _gib(plan.memory.kv_cache.bytes),
            _range(plan.memory.kv_cache),
            f"{plan.cache.kv_tokens:,}",
            f"{plan.cache.resident_requests:,}",
            f"{plan.cache.largest_model_len:,}",
        )
        for plan in plans
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row, style in zip(rows, [_BOLD, *(_verdict(plan)[1] for plan in plans)], strict=True):
        cells = zip(row, "<<<>>>>>", widths, strict=True)
        yield _styled("  ".join(f"{cell:{side}{width}}" for cell, side, width in cells), style)
    for plan in plans:
        if not plan.fits:
            yield ""
            yield _styled(f"{printable(subject_of(plan, plans))}:", _BOLD)
            yield from _advice_lines(plan)


def subject_of(plan: Verdict, plans: Sequence[Verdict]) -> str:
    """What tells a plan from those beside it."""
    several = len({each.engine for each in plans if each.device == plan.device}) > 1
    return f"{plan.device}, {plan.engine}" if several else plan.device


def _styled(text: str, style: str) -> str:
    terminal = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
    coloured = (terminal or os.environ.get("FORCE_COLOR")) and not os.environ.get("NO_COLOR")
    return f"\x1b[{style}m{text}\x1b[0m" if coloured and text else text


def _verdict(plan: Verdict) -> tuple[str, str]:
    if not plan.fits:
        # An engine may refuse for other reasons than memory.
        return "does not start" if plan.phase and not plan.memory else "does not fit", _RED
    return ("barely fits", _YELLOW) if plan.marginal else ("fits", _GREEN)


def _gib(nbytes: int) -> str:
    return f"{nbytes / GiB:.2f}"


def _range(figure: Figure) -> str:
    return "" if figure.low == figure.high else f"{_gib(figure.low)} to {_gib(figure.high)}"


def _memory_lines(plan: Verdict, memory: Memory) -> Iterator[str]:
    figures: list[Figure] = [getattr(memory, name) for name in _PARTS]
    width = max(2 * len(_PARTS), min(_BAR_WIDTH, shutil.get_terminal_size().columns - 2))
    cells = _cells([max(0, figure.bytes) for figure in figures], width)
    bar = zip(_PARTS.values(), cells, strict=True)
    yield f"[{''.join(_styled(mark * count, style) for (_, mark, style), count in bar)}]"
    yield _styled(f"  {'':<13}{'GiB':>8}  {'basis':<9}  range", _BOLD)
    for (label, mark, style), figure in zip(_PARTS.values(), figures, strict=True):
        row = _row(label, figure, _range(figure))
        yield f"{_styled(mark, style)} {_styled(row, _RED) if figure.bytes < 0 else row}"
    whole = "tightest card" if len(plan.stages) > 1 else "whole card"
    share = plan.settings["gpu_memory_utilization"]
    claim = f"the engine may take {_gib(memory.requested.bytes)} (utilization {share:g})"
    yield f"  {_row(whole, memory.total, claim)}"


def _row(label: str, figure: Figure, remark: str) -> str:
    return f"{label:<13}{_gib(figure.bytes):>8}  {figure.basis:<9}  {remark}".rstrip()


def _cells(sizes: list[int], width: int) -> list[int]:
    """Share out the bar's cells, with at least one for each part that is not empty."""
    cells = [max(round(width * size / max(sum(sizes), 1)), size > 0) for size in sizes]
    cells[cells.index(max(cells))] += width - sum(cells)
    return cells


def _cache_lines(plan: Plan, engine: Engine) -> Iterator[str]:
    cache, length = plan.cache, plan.settings["max_model_len"]
    blocks = (
        f"{cache.num_blocks:,} of {cache.block_size:,} tokens; "
        f"a request of {length:,} tokens takes {cache.blocks_per_request:,}"
    )
    printed = getattr(engine, "prints", _PRINTED)
    rows = {
        "Blocks": blocks if cache.block_size > 1 else "",
        f"{engine.title} prints": printed.format_map(attrs.asdict(cache)),
        "Really holds": f"{cache.resident_requests:,} full-length "
        f"request{'s' * (cache.resident_requests != 1)}; "
        f"the longest it can serve is {cache.largest_model_len:,} tokens",
        "Pin it with": shlex.join(plan.pin_args),
    }
    for label, text in rows.items():
        if text:
            yield f"{_styled(f'{label:<13} ', _BOLD)}{text}"


def _advice_lines(plan: Verdict) -> Iterator[str]:
    yield from printable(str(plan.problem)).replace(". ", ".\n").splitlines()
    if not plan.advice:
        if plan.shortfall_bytes:
            yield "No change of settings was found that fits; try a larger card or smaller weights."
        return
    yield "Add one of these:"
    yield from _choices(plan)


def _choices(plan: Verdict) -> Iterator[str]:
    for advice in plan.advice:
        yield f"  {_styled(shlex.join(advice.args), _BOLD)}"
        yield f"      {advice.summary}{' *' * advice.marginal}"
    if any(advice.marginal for advice in plan.advice):
        yield "* Only just: it may not start if the estimates err, so leave some slack."
