"""A budget and its terms."""

from collections.abc import Mapping
from typing import Literal

import attrs

from kvbudget import _storage, rules
from kvbudget._errors import InputError
from kvbudget._records import as_notes, size_field
from kvbudget._units import checked_bytes, format_size

_Terms = tuple[tuple[str, int], ...]

_COST_NAMES = {
    "default": ("consumed", "transient"),
    "additive": ("weights", "peak_increase", "non_torch"),
}
_WITHHELD = {
    "free_memory": "not physically free",
    "allocator_limit": "above the process's memory fraction",
}


def _costs(terms: Mapping[str, int]) -> _Terms:
    # A cost is negative when the instance freed what it had held at the baseline.
    return tuple(
        (str(name), checked_bytes(value, f"the cost {name!r}", least=-(1 << 63)))
        for name, value in dict(terms).items()
    )


def _reserves(terms: Mapping[str, int]) -> _Terms:
    return tuple(
        (str(name), checked_bytes(value, f"the reserve {name!r}"))
        for name, value in dict(terms).items()
    )


@attrs.frozen(kw_only=True)
class Budget:
    """The memory left for the KV cache, with every term that led to it.

    ``requested_bytes`` equals the costs, the reserves, ``withheld_bytes`` and ``available_bytes``
    together. ``rule`` names the formula that chose the costs.

    The other sizes make the physical limit. ``free_bytes`` was free when the budget was computed,
    and ``margin_bytes`` of it must stay so. The allocator's own cap, if it has one, still allowed
    ``allocatable_bytes``. A batch allocates ``transient_bytes``, and fragmentation, workspaces and
    the rounding of the cache take ``overhead_bytes`` more.

    Sizes are for ``devices`` devices together. ``notes`` says what the readings could not settle.
    """

    rule: str = attrs.field(validator=attrs.validators.instance_of(str))
    total_bytes: int = size_field()
    requested_bytes: int = size_field()
    free_bytes: int = size_field()
    transient_bytes: int = size_field()
    margin_bytes: int = size_field(default=0)
    overhead_bytes: int = size_field(default=0)
    allocatable_bytes: int | None = size_field(default=None)
    devices: int = size_field(default=1)
    notes: tuple[str, ...] = attrs.field(default=(), converter=as_notes, eq=False)
    _costs: _Terms = attrs.field(converter=_costs, eq=frozenset)
    _reserves: _Terms = attrs.field(factory=dict, converter=_reserves, eq=frozenset)

    def __attrs_post_init__(self) -> None:
        if (names := _COST_NAMES.get(self.rule)) and set(self.costs) != set(names):
            raise InputError(f"the {self.rule} rule's costs are {', '.join(names)}")

    @property
    def costs(self) -> dict[str, int]:
        """What the rule charges, by name."""
        return dict(self._costs)

    @property
    def reserves(self) -> dict[str, int]:
        """What the caller set aside, by name."""
        return dict(self._reserves)

    @property
    def available_bytes(self) -> int:
        """What the KV cache may take. A shortfall is negative."""
        return min(self._share_bytes, self.room_bytes)

    @property
    def room_bytes(self) -> int:
        """The physical limit: what a cache could take and still leave room for the batch."""
        usable = self.free_bytes - self.margin_bytes
        if self.allocatable_bytes is not None:
            usable = min(usable, self.allocatable_bytes)
        return usable - self.transient_bytes - self.overhead_bytes - sum(self.reserves.values())

    @property
    def withheld_bytes(self) -> int:
        """The part of this instance's share that lies past the physical limit; usually zero."""
        return self._share_bytes - self.available_bytes

    @property
    def limited_by(self) -> Literal["request", "free_memory", "allocator_limit"]:
        if not self.withheld_bytes:
            return "request"
        cap = self.allocatable_bytes
        capped = cap is not None and cap < self.free_bytes - self.margin_bytes
        return "allocator_limit" if capped else "free_memory"

    @property
    def _share_bytes(self) -> int:
        if self.rule not in _COST_NAMES:
            return self.requested_bytes - sum(size for _, size in (*self._costs, *self._reserves))
        apply = rules.default if self.rule == "default" else rules.additive
        return apply(
            requested_bytes=self.requested_bytes,
            reserve_bytes=sum(self.reserves.values()),
            **{f"{name}_bytes": cost for name, cost in self._costs},
        )

    def blocks(self, block_bytes: int) -> int:
        """Count the whole blocks that fit. There are none in a shortfall."""
        return max(0, self.available_bytes // checked_bytes(block_bytes, "block_bytes", least=1))

    def __str__(self) -> str:
        terms = [*self._costs, *self._reserves]
        if self.withheld_bytes:
            terms.append((_WITHHELD[self.limited_by], self.withheld_bytes))
        charges = "".join(f" - {format_size(size)} {name}" for name, size in terms)
        where = f" on {self.devices} devices" if self.devices > 1 else ""
        notes = "".join(f" ({note})" for note in self.notes)
        return (
            f"{format_size(self.available_bytes)} for the KV cache{where} = "
            f"{format_size(self.requested_bytes)} requested{charges}{notes}"
        )

    def to_json(self) -> str:
        names = [field.name.lstrip("_") for field in attrs.fields(Budget)]
        return _storage.to_json("budget", {name: getattr(self, name) for name in names})

    @classmethod
    def from_json(cls, text: str | bytes) -> "Budget":
        return _storage.from_json("budget", text, cls)

    def save(self, path: _storage.StrPath) -> None:
        """Write a new file, or replace a saved budget. Any other file is refused."""
        _storage.save(path, "budget", self.to_json())

    @classmethod
    def load(cls, path: _storage.StrPath) -> "Budget":
        return _storage.load(path, cls.from_json)
