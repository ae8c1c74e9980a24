"""The result of profiling: three readings, and the named differences between them."""

from collections.abc import Mapping
from typing import Any, Literal

import attrs

from kvbudget import _storage
from kvbudget._records import MemoryLimits, Snapshot, as_notes, size_field

_is_snapshot = attrs.validators.instance_of(Snapshot)


def _difference(later: int | None, earlier: int | None) -> int | None:
    return None if later is None or earlier is None else later - earlier


def _label_pairs(labels: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    return tuple(sorted((str(name), str(value)) for name, value in dict(labels).items()))


@attrs.frozen(kw_only=True)
class Profile:
    """What an instance took, from before its weights loaded to the end of a workload.

    ``baseline`` was read before the weights loaded, ``before`` after they had, and ``after`` once
    the workload had run; its peaks are the workload's own. A quantity that the device cannot
    measure is None.

    ``headroom_bytes`` must be free for the batch to run again. ``cached_bytes`` is the part of
    ``consumed_bytes`` that the batch left in a cache that cannot be emptied, and will use again.
    ``preloaded_bytes`` was held outside the allocator with no baseline, and budgets charge it.
    Where an earlier peak hid the batch's own, ``peak_bound_bytes`` is that earlier peak.
    ``notes`` says what the readings could not settle.
    """

    baseline: Snapshot = attrs.field(validator=_is_snapshot)
    before: Snapshot = attrs.field(validator=_is_snapshot)
    after: Snapshot = attrs.field(validator=_is_snapshot)
    warmup_peak_increase_bytes: int | None = size_field(default=None)
    headroom_bytes: int | None = size_field(default=None)
    cached_bytes: int = size_field(default=0)
    preloaded_bytes: int = size_field(default=0)
    peak_bound_bytes: int | None = size_field(default=None)
    limits: MemoryLimits = attrs.field(
        default=MemoryLimits(), validator=attrs.validators.instance_of(MemoryLimits)
    )
    notes: tuple[str, ...] = attrs.field(default=(), converter=as_notes)
    _labels: tuple[tuple[str, str], ...] = attrs.field(factory=dict, converter=_label_pairs)

    @property
    def labels(self) -> dict[str, str]:
        """The caller's record of what was profiled, such as the model and the batch."""
        return dict(self._labels)

    @property
    def method(self) -> Literal["process", "device"]:
        """Whether consumption comes from this process's own usage or from device-wide readings."""
        known = None not in (self.baseline.process_bytes, self.after.process_bytes)
        return "process" if known else "device"

    @property
    def consumed_bytes(self) -> int:
        """All that this instance has taken since the baseline and still holds."""
        own = _difference(self.after.process_bytes, self.baseline.process_bytes)
        return self.baseline.free_bytes - self.after.free_bytes if own is None else own

    @property
    def weights_bytes(self) -> int | None:
        """What was allocated between the baseline and the workload."""
        return _difference(self.before.allocated_bytes, self.baseline.allocated_bytes)

    @property
    def peak_increase_bytes(self) -> int | None:
        """How far the allocator's peak rose above the weights."""
        return _difference(self.after.peak_allocated_bytes, self.before.allocated_bytes)

    @property
    def transient_bytes(self) -> int | None:
        """The part of the peak that the workload gave back, and will take again."""
        return _difference(self.after.peak_allocated_bytes, self.after.allocated_bytes)

    @property
    def non_torch_bytes(self) -> int | None:
        """The part of ``consumed_bytes`` that lies outside the allocator."""
        reserved = _difference(self.after.reserved_bytes, self.baseline.reserved_bytes)
        return _difference(self.consumed_bytes, reserved)

    @property
    def neighbour_bytes(self) -> int | None:
        """What other processes held at the end. It is never charged to this instance."""
        return self.after.neighbour_bytes

    @property
    def disturbance_bytes(self) -> int | None:
        """How much other processes grew since the baseline; negative if they shrank."""
        if self.method == "device":
            return None
        return self.baseline.free_bytes - self.after.free_bytes - self.consumed_bytes

    def to_json(self) -> str:
        fields = attrs.asdict(self)
        del fields["_labels"]
        return _storage.to_json("profile", fields | {"labels": self.labels})

    @classmethod
    def from_json(cls, text: str | bytes) -> "Profile":
        def build(**fields: Any) -> Profile:
            parts = {name: kind(**fields[name]) for name, kind in _PARTS.items() if name in fields}
            return cls(**fields | parts)

        return _storage.from_json("profile", text, build)

    def save(self, path: _storage.StrPath) -> None:
        """Write a new file, or replace a saved profile. Any other file is refused."""
        _storage.save(path, "profile", self.to_json())

    @classmethod
    def load(cls, path: _storage.StrPath) -> "Profile":
        return _storage.load(path, cls.from_json)


_PARTS = {"baseline": Snapshot, "before": Snapshot, "after": Snapshot, "limits": MemoryLimits}
