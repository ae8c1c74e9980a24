"""vLLM's mutable snapshot, over our frozen one."""

import time
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kvbudget._errors import InputError
from kvbudget._measuring.readings import snapshot
from kvbudget._records import Snapshot
from kvbudget.compat.vllm._devices import as_torch_device, backend_for
from kvbudget.compat.vllm._formats import format_gib

_SIZES = (
    *("torch_peak", "torch_allocated", "free_memory", "total_memory"),
    *("cuda_memory", "torch_memory", "non_torch_memory"),
)


@dataclass(repr=False)
class MemorySnapshot:
    """One reading, taken on construction unless ``auto_measure`` is false.

    On a device without allocator counters, the fields that need them are None.
    """

    torch_peak: int = 0
    torch_allocated: int = 0
    free_memory: int = 0
    total_memory: int = 0
    cuda_memory: int = 0
    torch_memory: int = 0
    non_torch_memory: int = 0
    timestamp: float = 0.0
    device: Any = None
    auto_measure: bool = True

    def __post_init__(self) -> None:
        self._reading: Snapshot | None = None
        if hasattr(self.device, "type"):
            self.device_ = self.device
        if self.auto_measure:
            self.measure()

    @cached_property
    def device_(self) -> Any:
        """The torch device, or ours where torch does not know it."""
        return as_torch_device(self._backend)

    @cached_property
    def _backend(self) -> Any:
        return backend_for(self.device)

    def measure(self) -> None:
        self._reading = reading = snapshot(self._backend, settle=False)
        reserved = reading.reserved_bytes
        vars(self).update(
            device_=self.device_,
            torch_peak=reading.peak_allocated_bytes,
            torch_allocated=reading.allocated_bytes,
            free_memory=reading.free_bytes,
            total_memory=reading.total_bytes,
            cuda_memory=reading.used_bytes,
            torch_memory=reserved,
            non_torch_memory=_minus(reading.used_bytes, reserved),
            timestamp=time.time(),
        )

    def __sub__(self, other: "MemorySnapshot") -> "MemorySnapshot":
        # Snapshots that a test made up, with no device, need none to be subtracted.
        named = all(each.device is not None or each._reading for each in (self, other))
        if named and self.device_ != other.device_:
            raise InputError(
                "The two snapshots should be from the same device! "
                f"Found: {self.device_} vs. {other.device_}"
            )
        difference = blank_like(self)
        for name in (*_SIZES, "timestamp"):
            setattr(difference, name, _minus(getattr(self, name), getattr(other, name)))
        return difference

    def __repr__(self) -> str:
        sizes = {name: getattr(self, name) for name in _SIZES}
        known = (
            f"{name}={format_gib(size)}GiB" for name, size in sizes.items() if size is not None
        )
        return f"{', '.join(known)}, timestamp={self.timestamp}, auto_measure={self.auto_measure}"

    def __copy__(self) -> "MemorySnapshot":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, _memo: object) -> "MemorySnapshot":
        return self.__copy__()

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the open device, which is of no use in another process."""
        state = {name: value for name, value in vars(self).items() if name != "_backend"}
        for name in ("device", "device_"):
            if hasattr(state.get(name), "mem_get_info"):
                del state[name]
        return state


def _minus(later: Any, earlier: Any) -> Any:
    return None if later is None or earlier is None else later - earlier


def blank_like(model: MemorySnapshot) -> MemorySnapshot:
    """Make an unmeasured snapshot of the same device."""
    known = vars(model)
    blank = MemorySnapshot(device=known.get("device_", model.device), auto_measure=False)
    vars(blank).update({name: known[name] for name in ("device_", "_backend") if name in known})
    return blank


def backend_of(taken: Any) -> Any:
    """Return the device of our snapshot, or of vLLM's own."""
    if not isinstance(taken, MemorySnapshot) and not hasattr(taken, "device_"):
        raise InputError(f"the baseline must be a MemorySnapshot, not {taken!r}")
    return taken._backend if isinstance(taken, MemorySnapshot) else backend_for(taken.device_)


def own_growth(earlier: Any, later: Any) -> int | None:
    """Return how far this process's own usage grew, if both snapshots know it."""
    growth: int | None = _minus(_own_usage(later), _own_usage(earlier))
    return growth


def as_reading(taken: Any) -> Snapshot:
    ours = vars(taken).get("_reading")
    return Snapshot(
        free_bytes=taken.free_memory,
        total_bytes=taken.total_memory,
        reserved_bytes=taken.torch_memory,
        allocated_bytes=taken.torch_allocated,
        peak_allocated_bytes=taken.torch_peak,
        process_bytes=_own_usage(taken),
        released_bytes=ours and ours.released_bytes,
        identity=ours and ours.identity,
    )


def _own_usage(taken: Any) -> int | None:
    """A fork that overwrites free memory means its figure to count, so ours is dropped."""
    reading = vars(taken).get("_reading")
    return reading.process_bytes if reading and reading.free_bytes == taken.free_memory else None
