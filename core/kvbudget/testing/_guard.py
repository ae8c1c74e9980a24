"""Failing a block of code that takes too much memory, or leaks."""

import math
import warnings
from collections.abc import Iterator, Sequence
from fractions import Fraction

import attrs

from kvbudget._errors import InputError
from kvbudget._units import KiB, checked_bytes, format_size, parse_size
from kvbudget.protocols import Device
from kvbudget.testing._decorating import block_or_decorator
from kvbudget.testing._sections import collect_sections
from kvbudget.testing._use import MemoryGuardError, Use, measure_use


@attrs.define(kw_only=True)
class GuardResult:
    """Filled in when the block ends. Of several cards, or runs of a section, the worst figures."""

    used_bytes: int | None = None
    leaked_bytes: int | None = None


@block_or_decorator
def memory_guard(
    baseline: int | float | str | None = None,
    *,
    tolerance: float = 1.0,
    leak: int | float | str | None = None,
    section: str | None = None,
    device: Device | Sequence[Device] | None = None,
) -> Iterator[GuardResult]:
    """Raise ``MemoryGuardError`` if the block takes more than ``baseline * tolerance``.

    With ``leak``, also raise if it keeps more than that. Sizes are bytes, or text such as
    ``"0.2GiB"``. With ``section``, judge each ``memory_section`` of that name that runs during the
    block, and raise if none does. The block's own exceptions pass through unchanged. The object
    yielded has ``used_bytes`` and ``leaked_bytes`` once the block has ended. Of several cards, the
    worst counts. As a decorator it guards each call, and a coroutine or generator to its end.
    """
    baseline_bytes, leak_bytes = _size(baseline, "baseline"), _size(leak, "leak")
    if baseline_bytes is None and leak_bytes is None:
        raise InputError("the guard has nothing to check; give a baseline, a leak limit, or both")
    if not isinstance(tolerance, int | float) or not 1 <= tolerance < math.inf:
        raise InputError(f"tolerance is a factor of 1 or more (1.3 allows 30%), not {tolerance!r}")
    if section is not None and device is not None:
        raise InputError("a section is measured where it runs; give the device to memory_section")

    result = GuardResult()
    uses: list[Use] = []
    subject = "the guarded code" if section is None else f"section {section!r}"
    with measure_use(device, uses) if section is None else collect_sections(section, uses):
        yield result
    result.used_bytes = used = max(use.used_bytes for use in uses)
    result.leaked_bytes = leaked = max(use.leaked_bytes for use in uses)
    if baseline_bytes and not used:
        warnings.warn(
            f"memory_guard: {subject} took no memory from the device that was measured; if it uses "
            "another, give that one as device=, and if it works in another process, mark a section",
            RuntimeWarning,
            stacklevel=4,
        )

    faults = []
    if baseline_bytes is not None:
        allowed = math.floor(baseline_bytes * Fraction(str(tolerance)))
        if used > allowed:
            faults.append(
                f"used {_exactly(used)}, but is allowed {_exactly(allowed)}: a baseline of "
                f"{format_size(baseline_bytes)} times {tolerance:g}"
            )
    if leak_bytes is not None and leaked > leak_bytes:
        faults.append(f"leaked {_exactly(leaked)}, but is allowed to keep {_exactly(leak_bytes)}")
    if faults:
        shared = any(use.whole_device for use in uses)
        caveat = "; this device cannot tell processes apart, so others may be included" * shared
        raise MemoryGuardError(f"{subject} {', and '.join(faults)}{caveat}")


def _size(value: int | float | str | None, name: str) -> int | None:
    if value is None:
        return None
    if isinstance(value, str):
        return parse_size(value)
    if isinstance(value, float):  # 0.2 * GiB is a size; a bare 0.2 has lost its unit.
        if not KiB <= value < math.inf:
            raise InputError(f"{name} is in bytes; for {value} GiB, write '{value}GiB'")
        return int(value)
    return checked_bytes(value, name)


def _exactly(nbytes: int) -> str:
    return f"{format_size(nbytes)} ({nbytes} bytes)"
