"""The catalogue of cards."""

import functools
import re
import tomllib
from pathlib import Path
from typing import Any

from kvbudget import DeviceInfo, GiB


@functools.cache
def catalogue() -> dict[str, dict[str, Any]]:
    """Give each card's arguments for ``FakeDevice``."""
    rows = tomllib.loads(Path(__file__).with_name("cards.toml").read_text(encoding="utf-8"))
    return {key: _arguments(row, rows[row.get("context_like", key)]) for key, row in rows.items()}


def _arguments(row: dict[str, Any], context_row: dict[str, Any]) -> dict[str, Any]:
    info = DeviceInfo(
        name=row["name"],
        total_bytes=round(row["total_gib"] * GiB),
        platform=row.get("platform", "cuda"),
        compute_capability=tuple(row.get("compute_capability", ())) or None,
        unified_memory=row.get("unified_memory", False),
    )
    return {
        "total_bytes": info.total_bytes,
        "context_bytes": round(context_row["context_gib"] * GiB),
        "allocator": "ascend" if info.platform == "ascend" else "cuda",
        "info": info,
    }


def cards_named(text: str) -> list[str]:
    """Find the card as people type it, such as ``RTX 4090`` or ``H100``; several if ambiguous."""
    wanted = _squeezed(text)
    exact = [key for key in catalogue() if _squeezed(key) == wanted]
    return exact or [key for key in catalogue() if _squeezed(re.sub(r"-\d+gb$", "", key)) == wanted]


@functools.lru_cache
def _squeezed(name: str) -> str:
    return re.sub(r"^(nvidia|amd|geforce|rtx)+", "", re.sub(r"[\s_-]+", "", name.lower()))
