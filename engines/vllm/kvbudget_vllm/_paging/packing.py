"""Dividing layers into groups where a block holds all of a group's pages, of whatever sizes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TypeVar

from kvbudget.models import ceil_div

Layer = TypeVar("Layer")


def pack(buckets: Sequence[tuple[Mapping[Layer, int], bool]]) -> list[list[list[Layer]]]:
    """Split each bucket of layers that could share a block table, so that groups are about alike.

    A bucket comes as its layers' page sizes, and whether they have windows.
    """
    by_size = [_by_size(pages) for pages, _ in buckets]
    # A bucket with as many layers of each size repeats one pattern, and may be split between them.
    repeats = [_repeats(each) for each in by_size]
    least = max(count * (len(each) > 1) for count, each in zip(repeats, by_size, strict=True))
    if least:
        size = _least_padding(list(filter(None, repeats)), least)
        counts = [max(1, ceil_div(count, size)) for count in repeats]
    else:
        widest = max(
            max(pages.values()) if short else sum(pages.values()) for pages, short in buckets
        )
        counts = [
            ceil_div(len(pages), max(1, widest // next(iter(pages.values())))) if short else 1
            for pages, short in buckets
        ]
    return [
        [[layer for same in each for layer in same[first::count]] for first in range(count)]
        for each, count in zip(by_size, counts, strict=True)
    ]


def _by_size(pages: Mapping[Layer, int]) -> list[list[Layer]]:
    layers = defaultdict(list)
    for layer, nbytes in pages.items():
        layers[nbytes].append(layer)
    return list(layers.values())


def _repeats(by_size: list[list[Layer]]) -> int:
    return len(by_size[0]) if len(set(map(len, by_size))) == 1 else 0


def _least_padding(counts: list[int], least: int) -> int:
    """The largest of the group sizes that leave the fewest places empty."""
    return min(
        range(max(counts), least - 1, -1), key=lambda size: sum(-count % size for count in counts)
    )
