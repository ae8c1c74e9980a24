"""What a fake machine's cards are like."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self

import attrs

from kvbudget import Capability, DeviceInfo, InputError, MiB, format_size

LARGEST_CARD = 1 << 50
MOST_CARDS = 128  # torch keeps a device's index in a signed byte.

Variant = Literal["cuda", "ascend"]
TieBreak = Literal["age", "address"]
Values = Literal["exact", "assumed"]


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
class Hardware:
    """What the catalogue says of a card besides its size. ``features`` is None without a card.

    ``driver_bytes`` is the part of the board that the runtime does not count in its total.
    """

    driver_name: str | None = None
    driver_bytes: int = 0
    architecture: str | None = None
    features: list[str] | None = None
    properties: Mapping[str, int] = attrs.field(factory=dict)


@attrs.frozen(kw_only=True)
class Settings:
    """``FakeDevice``'s arguments, checked."""

    total_bytes: int = _size("total_bytes", least=1)
    count: int
    allocator: Variant
    context_bytes: int = _size("context_bytes")
    expandable_segments: bool
    max_split_size_bytes: int | None
    tie_break: TieBreak | None
    page_bytes: int = _size("page_bytes", least=1)
    graph_bytes: int = _size("graph_bytes")
    process_accounting: bool
    values: Values
    without: frozenset[Capability] = attrs.field(converter=_capabilities)
    info: DeviceInfo | None
    hardware: Hardware

    def __attrs_post_init__(self) -> None:
        if self.total_bytes > LARGEST_CARD:
            raise InputError("total_bytes is above the limit of 1024 TiB; check the unit")
        if type(self.count) is not int or not 1 <= self.count <= MOST_CARDS:
            raise InputError(f"count must be from 1 to {MOST_CARDS} cards, not {self.count!r}")
        if self.allocator not in ("cuda", "ascend"):
            raise InputError(f"unknown allocator {self.allocator!r}; choose cuda or ascend")
        if self.tie_break not in (None, "age", "address"):
            raise InputError(f"unknown tie_break {self.tie_break!r}; choose age or address")
        if self.values not in ("exact", "assumed"):
            raise InputError(f"unknown values {self.values!r}; choose exact or assumed")
        if self.context_bytes > self.total_bytes:
            raise InputError(
                f"a context of {format_size(self.context_bytes)} does not fit a card of "
                f"{format_size(self.total_bytes)}"
            )
        if self.max_split_size_bytes is not None:
            whole_bytes(self.max_split_size_bytes, "max_split_size_bytes", least=20 * MiB)
            if self.expandable_segments and self.allocator == "ascend":
                raise InputError("torch_npu takes expandable segments or a split limit, not both")

    def to_dict(self) -> dict[str, Any]:
        """Return what JSON can hold."""
        return attrs.asdict(self) | {"without": sorted(self.without)}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        if info := fields["info"]:
            capability = info["compute_capability"]
            info = DeviceInfo(**info | {"compute_capability": capability and tuple(capability)})
        records: dict[str, Any] = {"info": info, "hardware": Hardware(**fields["hardware"])}
        return cls(**fields | records)

    @property
    def descending_addresses(self) -> bool:
        """In recorded traces CUDA's driver hands out ever lower addresses, and Ascend's higher."""
        return self.allocator == "cuda"

    @property
    def platform(self) -> str:
        return (self.info and self.info.platform) or self.allocator

    @property
    def device_type(self) -> str:
        """What torch calls the card."""
        return "npu" if self.platform == "ascend" else "cuda"

    @property
    def visibility_variable(self) -> str:
        return "ASCEND_RT_VISIBLE_DEVICES" if self.device_type == "npu" else "CUDA_VISIBLE_DEVICES"

    def missing_capabilities(self) -> dict[Capability, str]:
        missing = dict.fromkeys(self.without, "it is switched off on this fake")
        if Capability.ALLOCATOR_STATS in missing:
            missing[Capability.PEAK_RESET] = missing[Capability.ALLOCATOR_STATS]
        if not self.process_accounting:
            missing[Capability.PROCESS_ACCOUNTING] = "this fake cannot tell processes apart"
        return missing

    def description(self) -> DeviceInfo:
        info = self.info or DeviceInfo(name=f"{format_size(self.total_bytes)} card")
        return attrs.evolve(info, total_bytes=self.total_bytes, platform=self.platform)
