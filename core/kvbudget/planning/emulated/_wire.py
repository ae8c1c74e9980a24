"""Records as JSON, between kvbudget and the engine's process. A pickle could run code here."""

import json
from typing import IO, Any

import attrs

from kvbudget._cards import Card, Overheads
from kvbudget.planning._records import (
    Advice,
    Assumption,
    Cache,
    Figure,
    Memory,
    Plan,
    Stage,
    Verdict,
)


def send(stream: IO[str], **fields: Any) -> None:
    def plain(value: Any) -> Any:
        return attrs.asdict(value) if attrs.has(type(value)) else sorted(value)

    stream.write(json.dumps(fields, default=plain) + "\n")
    stream.flush()


def card_from(fields: dict[str, Any]) -> Card:
    converted: dict[str, Any] = {
        "overheads": Overheads(**fields["overheads"]),
        "compute_capability": tuple(fields["compute_capability"] or ()) or None,
    }
    return Card(**fields | converted)


def verdict_from(fields: dict[str, Any]) -> Verdict:
    memory, cache = fields["memory"], fields["cache"]
    converted: dict[str, Any] = {
        **{name: tuple(value) for name, value in fields.items() if isinstance(value, list)},
        "memory": memory and Memory(**{name: Figure(**each) for name, each in memory.items()}),
        "cache": cache and Cache(**cache),
        "stages": tuple(Stage(**each) for each in fields["stages"]),
        "advice": tuple(Advice(**a | {"args": tuple(a["args"])}) for a in fields["advice"]),
        "assumptions": tuple(Assumption(**each) for each in fields["assumptions"]),
    }
    return (Plan if memory and cache else Verdict)(**fields | converted)
