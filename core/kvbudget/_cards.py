"""Cards as data: what a backend knows of its vendor's products without having one."""

import os
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import attrs

from kvbudget._errors import InputError
from kvbudget._records import DeviceInfo, size_field
from kvbudget._units import parse_size


def _names(names: Iterable[str]) -> frozenset[str]:
    return frozenset(names)


@attrs.frozen(kw_only=True)
class Overheads:
    """Memory that no tensor's shape predicts. All of it is estimated from start-up logs.

    ``library_bytes`` is what loaded kernels and library handles take, and ``stack_bytes`` what the
    context grows by as they run, unless a communicator has grown it first. A rank's first
    communicator takes ``communicator_bytes``, and each further one half as much. Collectives take
    ``collective_bytes`` for each doubling of the ranks. ``multicast_bytes`` is the least size of a
    buffer that cards share through a switch, and zero where there is none.
    Captured graphs take ``graph_base_bytes`` together, ``graph_layer_bytes`` for each layer of each
    graph, and ``graph_sequence_bytes`` for each sequence of a full batch; the real figure lies
    between the two multiples in ``graph_range``. ``host_bytes`` is the engine's own host memory,
    where the card shares it.
    """

    library_bytes: int = size_field(default=0)
    stack_bytes: int = size_field(default=0)
    communicator_bytes: int = size_field(default=0)
    collective_bytes: int = size_field(default=0)
    multicast_bytes: int = size_field(default=0)
    graph_base_bytes: int = size_field(default=0)
    graph_layer_bytes: int = size_field(default=0)
    graph_sequence_bytes: int = size_field(default=0)
    graph_range: tuple[float, ...] = attrs.field(default=(0.5, 1.5), converter=tuple[float, ...])
    host_bytes: int = size_field(default=0)


@attrs.frozen(kw_only=True, cache_hash=True)
class Card:
    """A model of accelerator.

    ``key`` is what users type, in lower case with hyphens. ``total_bytes`` is what the runtime
    reports, and ``board_bytes`` the larger figure of the vendor's management tool.
    ``context_bytes`` is in use once a process has opened the card; None if that is not known.
    ``allocator`` names the fake's allocator that suits it, where the default does not, and
    ``engine`` the one to plan with where several serve its platform.
    ``features`` are what its kernels can do, such as ``bfloat16`` and ``fp8``, and ``properties``
    what torch's ``get_device_properties`` says of it.

    The card is also found by its ``name``, ``driver_name`` and ``aliases``, and by its key among
    any of ``optional_words``.
    """

    key: str
    name: str = attrs.Factory(lambda card: card.key, takes_self=True)
    platform: str
    total_bytes: int = size_field()
    board_bytes: int | None = size_field(default=None)
    context_bytes: int | None = size_field(default=None)
    compute_capability: tuple[int, int] | None = None
    architecture: str | None = None
    unified_memory: bool = False
    allocator: str | None = None
    engine: str | None = None
    overheads: Overheads = Overheads()
    features: frozenset[str] = attrs.field(default=frozenset({"bfloat16"}), converter=_names)
    properties: Mapping[str, int] = attrs.field(factory=dict, hash=False)
    driver_name: str | None = None
    aliases: tuple[str, ...] = attrs.field(default=(), converter=tuple[str, ...])
    optional_words: tuple[str, ...] = attrs.field(default=(), converter=tuple[str, ...])

    @property
    def info(self) -> DeviceInfo:
        return DeviceInfo(
            name=self.name,
            total_bytes=self.total_bytes,
            platform=self.platform,
            compute_capability=self.compute_capability,
            unified_memory=self.unified_memory,
        )


def read_cards(path: str | os.PathLike[str]) -> list[Card]:
    """Read a TOML file with a table of ``Card``'s fields for each key.

    A size may be text, such as ``"79.19GiB"``. ``like`` names an earlier table to take the other
    fields from, except its names. A table whose key begins with ``_`` serves only for that.
    """
    tables: dict[str, dict[str, Any]] = {}
    try:
        for key, own in tomllib.loads(Path(path).read_text(encoding="utf-8")).items():
            base = tables[own.pop("like")] if "like" in own else {}
            tables[key] = _inherited(base, _with_sizes(own))
        return [_card(key, table) for key, table in tables.items() if not key.startswith("_")]
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"{path} is not a file of cards: {error!r}") from None


def _with_sizes(table: dict[str, Any]) -> dict[str, Any]:
    for name, value in table.items():
        if isinstance(value, dict):
            _with_sizes(value)
        elif isinstance(value, str) and name.endswith("_bytes"):
            table[name] = parse_size(value)
    return table


def _inherited(base: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    table = {name: base[name] for name in base.keys() - {"name", "driver_name", "aliases"}} | own
    table["overheads"] = base.get("overheads", {}) | own.get("overheads", {})
    table["optional_words"] = base.get("optional_words", []) + own.get("optional_words", [])
    return table


def _card(key: str, table: dict[str, Any]) -> Card:
    converted: dict[str, Any] = {
        "overheads": Overheads(**table["overheads"]),
        "compute_capability": tuple(table.get("compute_capability", ())) or None,
    }
    return Card(key=key, **table | converted)
