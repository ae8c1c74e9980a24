"""From what a rank uses to the division of its card, by the engine's own rule."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from kvbudget import rules
from kvbudget._budget import Budget
from kvbudget._errors import InputError
from kvbudget.planning._contract import Request
from kvbudget.planning._estimates import added, known
from kvbudget.planning._records import Basis, Figure, Memory


class Usage(NamedTuple):
    """One rank's card once its model has loaded and run a batch, before it has a cache or graphs.

    A batch leaves ``workspace_bytes`` allocated, and takes ``transient_bytes`` more for a moment,
    of which ``fragment_bytes`` are reserved but not allocated. ``unused_bytes`` stay in the
    allocator's segments between tensors, and ``non_torch_bytes`` outside them.
    """

    total_bytes: int
    utilization: float
    context_bytes: int
    weights_bytes: int
    workspace_bytes: int
    transient_bytes: int
    fragment_bytes: int
    unused_bytes: int
    non_torch_bytes: int
    graph_bytes: int

    @property
    def consumed_bytes(self) -> int:
        """All that the engine has taken since its baseline and still holds."""
        return self.weights_bytes + self.workspace_bytes + self.unused_bytes + self.non_torch_bytes

    @property
    def free_bytes(self) -> int:
        """Negative if the model is too large for the card."""
        return self.total_bytes - self.context_bytes - self.consumed_bytes

    def budget(
        self,
        rule: str,
        costs: Mapping[str, int],
        *,
        requested_bytes: int | None = None,
        reserves: Mapping[str, int] | None = None,
        margin_bytes: int = 0,
    ) -> Budget:
        """Make the budget that takes these terms from a request, by default the utilization's."""
        if requested_bytes is None:
            requested_bytes = rules.requested(self.total_bytes, self.utilization)
        return Budget(
            rule=rule,
            total_bytes=self.total_bytes,
            requested_bytes=max(0, requested_bytes),
            free_bytes=max(0, self.free_bytes),
            transient_bytes=self.transient_bytes,
            margin_bytes=margin_bytes + max(0, -self.free_bytes),
            costs=costs,
            reserves=reserves or {},
        )


BudgetRule = Callable[[Usage], Budget]


class Estimates(NamedTuple):
    """``Usage``'s terms with their ranges."""

    context: Figure
    weights: Figure
    workspaces: Figure
    transient: Figure
    non_torch: Figure
    graphs: Figure
    fragment_bytes: int = 0
    unused_bytes: int = 0


def divide_card(
    request: Request,
    estimates: Estimates,
    rule: BudgetRule,
    utilization: float,
    cache_bytes: int | None = None,
) -> Memory:
    """Apply the rule at the middle and both ends of the ranges. ``cache_bytes`` overrides it."""
    total = request.card.total_bytes
    corrected = added(estimates.non_torch, known(request.correction_bytes, "exact"))
    estimates = estimates._replace(non_torch=corrected)
    # The cache is smallest when every cost is at its highest.
    usages = [_usage(total, utilization, estimates, end) for end in ("bytes", "high", "low")]
    budgets = [rule(usage) for usage in usages]
    if not all(isinstance(each, Budget) for each in budgets):
        raise InputError("an engine's rule must give a Budget; make one with usage.budget(...)")
    caches = [each.available_bytes if cache_bytes is None else cache_bytes for each in budgets]
    spare = [
        usage.free_bytes - usage.transient_bytes - usage.graph_bytes - cache
        for usage, cache in zip(usages, caches, strict=True)
    ]
    measured = estimates.weights.basis == "measured"
    basis: Basis = "measured" if measured and len(set(caches)) == 1 else "estimated"
    return Memory(
        total=known(total, "measured" if request.measured else "given"),
        requested=known(budgets[0].requested_bytes, "exact"),
        context=estimates.context,
        weights=estimates.weights,
        activations=added(estimates.workspaces, estimates.transient),
        non_torch=added(estimates.non_torch, known(estimates.unused_bytes, "exact")),
        graphs=estimates.graphs,
        kv_cache=Figure(
            bytes=caches[0],
            low=min(caches),
            high=max(caches),
            basis=basis if cache_bytes is None else "given",
        ),
        headroom=Figure(
            bytes=spare[0],
            low=min(spare),
            high=max(spare),
            basis="measured" if measured and len(set(spare)) == 1 else "estimated",
        ),
    )


def _usage(total_bytes: int, utilization: float, estimates: Estimates, end: str) -> Usage:
    return Usage(
        total_bytes=total_bytes,
        utilization=utilization,
        context_bytes=getattr(estimates.context, end),
        weights_bytes=getattr(estimates.weights, end),
        workspace_bytes=getattr(estimates.workspaces, end),
        transient_bytes=getattr(estimates.transient, end),
        fragment_bytes=estimates.fragment_bytes,
        unused_bytes=estimates.unused_bytes,
        non_torch_bytes=getattr(estimates.non_torch, end),
        graph_bytes=getattr(estimates.graphs, end),
    )
