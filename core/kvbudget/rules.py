"""The rules by which engines size a KV cache, as pure functions of integer bytes.

Results are signed: a shortfall is negative. ``kvbudget.kv_budget`` applies a rule to a profile,
and gives all its terms.
"""

import math

from kvbudget._errors import InputError
from kvbudget._units import GiB

__all__ = ["additive", "after_warmup", "default", "fraction_of_remaining", "requested"]

MARGIN_FLOOR_BYTES = GiB


def _checked_share(share: float, name: str) -> float:
    if isinstance(share, bool) or not hasattr(share, "__float__"):
        raise InputError(f"{name} must be a number, such as 0.9, not {share!r}")
    if not 0 < share <= 1:
        hint = f"for {share:g}% write {share / 100:g}" if 2 <= share <= 100 else "try 0.9"
        raise InputError(f"{name} must be above 0 and at most 1, not {share:g}; {hint}")
    return float(share)


def requested(total_bytes: int, utilization: float) -> int:
    """An instance's share of the device, rounded up in floating point as vLLM does."""
    return math.ceil(total_bytes * _checked_share(utilization, "utilization"))


def default(
    *, requested_bytes: int, consumed_bytes: int, transient_bytes: int, reserve_bytes: int = 0
) -> int:
    """What the request leaves after all that is held and all that a batch takes for a moment."""
    return requested_bytes - consumed_bytes - transient_bytes - reserve_bytes


def additive(
    *,
    requested_bytes: int,
    weights_bytes: int,
    peak_increase_bytes: int,
    non_torch_bytes: int,
    reserve_bytes: int = 0,
) -> int:
    """The rule of older vLLM and of vllm-ascend. It misses what the allocator holds unused."""
    return requested_bytes - weights_bytes - peak_increase_bytes - non_torch_bytes - reserve_bytes


def after_warmup(
    *,
    requested_bytes: int,
    consumed_bytes: int,
    free_bytes: int,
    transient_bytes: int,
    reserved_growth_bytes: int = 0,
    margin_floor_bytes: int = MARGIN_FLOOR_BYTES,
) -> int:
    """vLLM 0.35's sizing after warm-up and graph capture, before vLLM clamps it at zero.

    KV memory that is already mapped counts in ``free_bytes``, not in ``consumed_bytes``.
    ``reserved_growth_bytes`` is the most that the allocator's reservation grew in one warm-up
    step. The margin's floor depends on the platform.
    """
    margin = warmup_margin(transient_bytes, margin_floor_bytes)
    room = min(requested_bytes - consumed_bytes, free_bytes - margin)
    return room - max(transient_bytes, reserved_growth_bytes)


def warmup_margin(transient_bytes: int, floor_bytes: int) -> int:
    return max(floor_bytes, transient_bytes * 3 // 4)


def fraction_of_remaining(*, free_bytes: int, transient_bytes: int, fraction: float) -> int:
    """TensorRT-LLM's rule: a share of what is free at the peak, rounded down.

    Neighbours count as used. A shortfall is returned whole.
    """
    remaining = free_bytes - transient_bytes
    return min(remaining, math.floor(remaining * _checked_share(fraction, "fraction")))
