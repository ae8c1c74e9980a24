"""What a profile run found."""

from collections.abc import Mapping
from typing import Any

import attrs

from kvbudget._budget import Budget
from kvbudget._profile import Profile
from kvbudget.planning import Cache, Figure
from kvbudget.planning.toolkit import known


@attrs.frozen(kw_only=True)
class Report:
    """``problem`` says why the run does not fit, if it does not.

    ``profile`` is None if the run itself ran out of memory. ``budget`` and ``memory`` are also None
    if the share is not free, and ``cache`` also where the engine has no layout for the model.
    """

    device: str
    emulated: bool
    settings: Mapping[str, int | float | str]
    profile: Profile | None = None
    budget: Budget | None = None
    cache: Cache | None = None
    problem: str | None = None
    warnings: tuple[str, ...] = ()

    @property
    def fits(self) -> bool:
        return self.problem is None

    @property
    def memory(self) -> dict[str, Figure] | None:
        """The figures after ``requested`` add up to it, and are named as a plan names them."""
        measured, budget = self.profile, self.budget
        if measured is None or budget is None:
            return None
        weights = measured.weights_bytes or 0
        kept = (measured.after.allocated_bytes or 0) - (measured.before.allocated_bytes or 0)
        activations = kept + budget.transient_bytes
        sizes = {
            "weights": weights,
            "activations": activations,
            "non_torch": sum(budget.costs.values()) - weights - activations,
            "withheld": budget.withheld_bytes,
            "kv_cache": budget.available_bytes,
        }
        return {
            "total": known(budget.total_bytes, "measured"),
            "requested": known(budget.requested_bytes, "exact"),
            **{name: known(nbytes, "measured") for name, nbytes in sizes.items()},
        }

    def to_dict(self) -> dict[str, Any]:
        """Give what ``kvbudget profile --json`` prints."""
        memory = self.memory
        return {
            "fits": self.fits,
            "device": self.device,
            "emulated": self.emulated,
            "settings": dict(self.settings),
            "memory": memory and {name: attrs.asdict(each) for name, each in memory.items()},
            "cache": self.cache and attrs.asdict(self.cache),
            "problem": self.problem,
            "warnings": list(self.warnings),
        }
