"""What a fake card is like."""

import operator
from collections.abc import Iterable
from typing import Any, Literal

import attrs

from kvbudget import Capability, DeviceInfo, InputError, KiB, MiB, format_size
from kvbudget_fake._allocator.caching import Rules

LARGEST_CARD = 1 << 50

Variant = Literal["cuda", "ascend"]
TieBreak = Literal["age", "address"]

_VARIANTS = {
    "cuda": Rules(oldest_first=True),
    "ascend": Rules(padding=32, alignment=16 * KiB),
}


def whole_bytes(value: Any, name: str = "nbytes", least: int = 0) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise InputError(
            f"{name} must be a whole number of bytes, {least} or more, not {value!r}; "
            "kvbudget.parse_size reads text such as '24GiB'"
        )
    return operator.index(value)


def _size(name: str, least: int = 0) -> Any:
    return attrs.field(converter=lambda value: whole_bytes(value, name, least))


def _capabilities(names: Iterable[str]) -> frozenset[Capability]:
    try:
        return frozenset(map(Capability, [names] if isinstance(names, str) else names))
    except ValueError as error:
        raise InputError(f"{error}; choose from {', '.join(Capability)}") from None


@attrs.frozen(kw_only=True)
class Settings:
    """``FakeDevice``'s arguments, checked."""

    total_bytes: int = _size("total_bytes", least=1)
    allocator: Variant
    context_bytes: int = _size("context_bytes")
    expandable_segments: bool
    max_split_size_bytes: int | None
    tie_break: TieBreak | None
    page_bytes: int = _size("page_bytes", least=1)
    graph_bytes: int = _size("graph_bytes")
    process_accounting: bool
    without: frozenset[Capability] = attrs.field(converter=_capabilities)
    info: DeviceInfo | None

    def __attrs_post_init__(self) -> None:
        if self.total_bytes > LARGEST_CARD:
            raise InputError("total_bytes is above the limit of 1024 TiB; check the unit")
        if self.allocator not in _VARIANTS:
            raise InputError(f"unknown allocator {self.allocator!r}; choose cuda or ascend")
        if self.tie_break not in (None, "age", "address"):
            raise InputError(f"unknown tie_break {self.tie_break!r}; choose age or address")
        if self.context_bytes > self.total_bytes:
            raise InputError(
                f"a context of {format_size(self.context_bytes)} does not fit a card of "
                f"{format_size(self.total_bytes)}"
            )
        if self.max_split_size_bytes is not None:
            whole_bytes(self.max_split_size_bytes, "max_split_size_bytes", least=20 * MiB + 1)
            if self.expandable_segments:
                raise InputError("choose either expandable segments or a split limit, not both")

    @property
    def descending_addresses(self) -> bool:
        """In recorded traces CUDA's driver hands out ever lower addresses, and Ascend's higher."""
        return self.allocator == "cuda"

    def allocator_rules(self) -> Rules:
        rules = _VARIANTS[self.allocator]
        return attrs.evolve(
            rules,
            oldest_first=self.tie_break == "age" if self.tie_break else rules.oldest_first,
            expandable=self.expandable_segments,
            max_split_size=self.max_split_size_bytes,
        )

    def missing_capabilities(self) -> dict[Capability, str]:
        missing = dict.fromkeys(self.without, "it is switched off on this fake")
        if not self.process_accounting:
            missing[Capability.PROCESS_ACCOUNTING] = "this fake cannot tell processes apart"
        return missing

    def description(self) -> DeviceInfo:
        info = self.info or DeviceInfo(name=f"{format_size(self.total_bytes)} card")
        platform = info.platform or self.allocator
        return attrs.evolve(info, total_bytes=self.total_bytes, platform=platform)
