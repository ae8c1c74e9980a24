"""Layouts in the terminal."""

import shlex
from collections.abc import Iterator, Sequence

from kvbudget.cli._output import printable
from kvbudget.planning import Layout


def layout_lines(model: str, requests: int, layouts: Sequence[Layout]) -> Iterator[str]:
    lengths = {layout.max_model_len for layout in layouts if layout.cards}
    length = f"of {lengths.pop():,} tokens" if len(lengths) == 1 else "of full length"
    yield printable(f"{model}, for {requests:,} request{'s' * (requests != 1)} {length} at once")
    yield ""
    rows = [("device", "engine", "cards", "holds", "flags to add"), *map(_row, layouts)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, "<<>><", widths, strict=True)
        yield "  ".join(f"{cell:{side}{width}}" for cell, side, width in cells).rstrip()
    yield ""
    if any(layout.marginal for layout in layouts):
        yield "* Only just: at the low end of the estimates it would hold too few."
    yield "This is memory alone: it says nothing of speed."


def _row(layout: Layout) -> tuple[str, str, str, str, str]:
    device = "  or, lossy" if layout.lossy else printable(layout.device)
    if layout.cards is None:
        return device, layout.engine, "-", "-", printable(layout.problem or "")
    flags = shlex.join(layout.args) or "(none)"
    if layout.servers > 1:
        flags += f"  # on each of {layout.servers} servers"
    held = f"{layout.requests:,}{'*' if layout.marginal else ' '}"
    return device, layout.engine, str(layout.cards), held, flags
