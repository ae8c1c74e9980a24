"""What a device can do, known without calling any of it."""

from collections.abc import Collection, Mapping

from kvbudget._errors import CapabilityError
from kvbudget.protocols import Capability

_METHODS = {
    Capability.RESERVED: ("reserved",),
    Capability.RAW_ALLOCATION: ("malloc", "free"),
    Capability.ALLOCATOR_STATS: ("allocator_stats",),
    Capability.PEAK_RESET: ("reset_peaks",),
    Capability.RESET_NOTICE: ("before_reset",),
    Capability.LIMITS: ("memory_limits",),
    Capability.CACHED_ALLOCATION: ("allocate", "release"),
    Capability.EMPTY_CACHE: ("empty_cache",),
    Capability.SYNCHRONIZE: ("synchronize",),
    Capability.PROCESS_ACCOUNTING: ("process_bytes",),
    Capability.GRAPH_CAPTURE: ("capture_graph", "release_graph"),
    Capability.IDENTITY: ("identity",),
    Capability.DESCRIPTION: ("describe",),
    Capability.TORCH: ("torch_device",),
    Capability.OBSERVATION: ("observe",),
    Capability.RECORDING: ("rehearsal",),
    Capability.SIMULATED: (),
}
# No method shows that a device is simulated, and many have an `observe` of their own.
_DECLARED = (Capability.OBSERVATION, Capability.SIMULATED)
_ABOUT_PEAKS = (Capability.PEAK_RESET, Capability.RESET_NOTICE)


def why_missing(device: object, capability: Capability) -> str | None:
    """Give the reason that the device lacks a capability, or None if it has it."""
    declare = getattr(device, "missing_capabilities", None)
    declared = declare() if callable(declare) else None
    vouched = isinstance(declared, (dict, Mapping))
    if declared and vouched and capability in declared:
        return str(declared[capability])
    if capability in _DECLARED and capability not in _declared(device):
        return "it does not declare it"
    if capability in _ABOUT_PEAKS and (reason := why_missing(device, Capability.ALLOCATOR_STATS)):
        return reason
    for method in _METHODS[capability]:
        # A mock invents every attribute, so one that is neither on the class nor on the instance
        # counts only for a wrapper that passes on a real device's missing_capabilities.
        real = vouched or hasattr(type(device), method) or method in getattr(device, "__dict__", ())
        if not (real and callable(getattr(device, method, None))):
            return f"it has no {method} method"
    return None


def _declared(device: object) -> Collection[object]:
    declare = getattr(device, "declared_capabilities", None)
    declared = declare() if callable(declare) else None
    return declared if isinstance(declared, (set, frozenset, list, tuple)) else ()


def supports(device: object, capability: Capability) -> bool:
    return why_missing(device, capability) is None


def capabilities(device: object) -> frozenset[Capability]:
    """Return what the device can do beyond ``mem_get_info``."""
    return frozenset(capability for capability in Capability if supports(device, capability))


def require(device: object, capability: Capability) -> None:
    """Raise ``CapabilityError``, with the reason, unless the device has the capability."""
    reason = why_missing(device, capability)
    if reason is not None:
        raise CapabilityError(f"the device lacks the {capability} capability: {reason}")
