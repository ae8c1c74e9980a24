"""The result of profiling: three readings, and the named differences between them."""

from collections.abc import Mapping
from typing import Any, Literal

import attrs

from kvbudget import _storage
from kvbudget._records import Snapshot, size_field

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
    """

    baseline: Snapshot = attrs.field(validator=_is_snapshot)
    before: Snapshot = attrs.field(validator=_is_snapshot)
    after: Snapshot = attrs.field(validator=_is_snapshot)
    warmup_peak_increase_bytes: int | None = size_field(default=None)
    _labels: tuple[tuple[str, str], ...] = attrs.field(factory=dict, converter=_label_pairs)

    @property
    def labels(self) -> dict[str, str]:
        """The caller's notes on what was profiled, such as the model and the batch."""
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
        readings = {name: attrs.asdict(getattr(self, name)) for name in _READINGS}
        rest = {"warmup_peak_increase_bytes": self.warmup_peak_increase_bytes}
        return _storage.to_json("profile", {**readings, **rest, "labels": self.labels})

    @classmethod
    def from_json(cls, text: str | bytes) -> "Profile":
        def build(**fields: Any) -> Profile:
            fields |= {name: Snapshot(**fields[name]) for name in _READINGS if name in fields}
            return cls(**fields)

        return _storage.from_json("profile", text, build)

    def save(self, path: _storage.StrPath) -> None:
        _storage.save(path, self.to_json())

    @classmethod
    def load(cls, path: _storage.StrPath) -> "Profile":
        return _storage.load(path, cls.from_json)


_READINGS = ("baseline", "before", "after")
