"""Sizes: integer bytes inside, units only in parsing and display."""

import operator
import re
from typing import Any

from kvbudget._errors import InputError

KiB = 1 << 10
MiB = 1 << 20
GiB = 1 << 30
LARGEST_SIZE = 1 << 50

_PREFIXES = "kmgt"
# Commas count only as two or more groups of thousands: "1,024" could be a decimal comma.
_SIZE = (
    r"\+?(?P<number>\d{1,3}(?:,\d{3}){2,}|(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e\+?\d{1,2})?)\s*"
    r"(?P<prefix>[kmgt]?)(?P<suffix>(?<=[kmgt])ib?|b|bytes?|)"
)


def parse_size(text: str) -> int:
    """Read a size such as ``24GiB``, ``24 gb`` or ``1.5G``, rounding down to a whole byte.

    ``GiB`` and ``Gi`` are powers of 1024 and ``GB`` is a power of 1000, in any case. A bare
    letter follows vLLM's flags: ``G`` is binary and ``g`` decimal.
    """
    from decimal import Decimal

    match = re.fullmatch(_SIZE, text.strip(), re.IGNORECASE)
    if match is None:
        raise InputError(f"{text!r} is not a size: {_size_hint(text)}")
    prefix, suffix = match["prefix"], match["suffix"].lower()
    binary = suffix.startswith("i") or (not suffix and prefix.isupper())
    power = _PREFIXES.index(prefix.lower()) + 1 if prefix else 0
    size = Decimal(match["number"].replace(",", "")) * (1024 if binary else 1000) ** power
    if size > LARGEST_SIZE:
        raise InputError(f"{text!r} is above the limit of 1024 TiB; check the unit")
    if not prefix and size != int(size):
        raise InputError(f"{text!r} is not a whole number of bytes; add a unit, such as GiB")
    return int(size)


def _size_hint(text: str) -> str:
    if text.strip().startswith(("-", "\N{MINUS SIGN}")):
        return "sizes cannot be negative"
    if "," in text:
        return "leave out the comma, and use a point for decimals, as in 1.5GiB"
    return "write bytes, or a number and a unit, such as 24GiB, 512MiB or 8GB"


def format_size(nbytes: int) -> str:
    """Show a signed size in the largest binary unit that it fills, up to GiB."""
    for unit, name in ((GiB, "GiB"), (MiB, "MiB"), (KiB, "KiB")):
        if abs(nbytes) >= unit:
            return f"{nbytes / unit:.2f} {name}"
    return f"{nbytes} B"


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def checked_bytes(value: Any, name: str, *, least: int = 0) -> int:
    """Return ``value`` as an int, refusing anything but a whole number of at least ``least``."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise InputError(f"{name} must be a whole number of bytes (an int), not {value!r}")
    nbytes = operator.index(value)
    if nbytes < least:
        raise InputError(f"{name} must be {least} or more, not {nbytes}")
    return nbytes
