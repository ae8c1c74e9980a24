"""From one rank's profile to its memory figures, by the engine's own budget rule."""

from typing import NamedTuple

from kvbudget import rules
from kvbudget._budget import kv_budget
from kvbudget.planning import _estimates
from kvbudget.planning._deployment import Deployment
from kvbudget.planning._estimates import known
from kvbudget.planning._records import Basis, Figure, Memory
from kvbudget.planning._startup import Startup


class _Scenario(NamedTuple):
    """The estimates at one point of their ranges."""

    context: int
    held: int
    transient: int
    graphs: int


def size_rank(
    deployment: Deployment, startup: Startup, layer_count: int, given_bytes: int | None
) -> Memory:
    """``given_bytes`` is the cache's size if the user fixed it."""
    card, engine, measured = deployment.request.card, deployment.request.engine, startup.profile
    requested = rules.requested(card.total_bytes, deployment.utilization)
    charged = sum(kv_budget(measured, cap_bytes=requested, rule=engine.rule).costs.values())
    peak, passing = measured.peak_increase_bytes or 0, measured.transient_bytes or 0
    rest = charged - startup.parameter_bytes - peak
    growth = startup.reserved_growth_bytes
    if startup.measured:
        weights, kept, transient, non_torch = (
            known(nbytes, "measured")
            for nbytes in (startup.parameter_bytes, peak - passing, passing, rest)
        )
    else:
        weights = _estimates.weights(deployment, startup.parameter_bytes)
        kept = _estimates.workspaces(peak - passing)
        transient = _estimates.transient(deployment, max(passing, growth))
        non_torch = _estimates.non_torch(deployment, rest)
    context = _estimates.context(deployment)
    graphs = _estimates.graphs(deployment, layer_count)
    held = _total(weights, kept, non_torch)

    def cache_bytes(at: _Scenario) -> int:
        if deployment.extensible:
            consumed = at.held + at.graphs
            return rules.after_warmup(
                requested_bytes=requested,
                consumed_bytes=consumed,
                free_bytes=card.total_bytes - at.context - consumed,
                transient_bytes=max(0, passing + at.transient - transient.bytes),
                reserved_growth_bytes=at.transient,
                margin_floor_bytes=engine.margin_floor_bytes,
            )
        budget = kv_budget(
            measured,
            cap_bytes=requested,
            rule=engine.rule,
            reserves={"graphs": at.graphs} if engine.reserves_graphs else None,
            transient_bytes=at.transient,
        )
        return budget.available_bytes - (at.held - held.bytes)

    # The cache is smallest when every cost is at its highest.
    scenarios = [
        _Scenario(*(getattr(figure, end) for figure in (context, held, transient, graphs)))
        for end in ("bytes", "high", "low")
    ]
    caches = [cache_bytes(at) if given_bytes is None else given_bytes for at in scenarios]
    spare = [card.total_bytes - sum(at) - each for at, each in zip(scenarios, caches, strict=True)]
    basis: Basis = "estimated" if caches[1] != caches[2] else "measured"
    return Memory(
        total=known(card.total_bytes, card.basis),
        requested=known(requested, "exact"),
        context=context,
        weights=weights,
        activations=_total(kept, transient),
        non_torch=non_torch,
        graphs=graphs,
        kv_cache=Figure(
            bytes=caches[0],
            low=caches[1],
            high=caches[2],
            basis=basis if given_bytes is None else "given",
        ),
        headroom=Figure(
            bytes=spare[0],
            low=min(spare),
            high=max(spare),
            basis="measured" if startup.measured and len(set(spare)) == 1 else "estimated",
        ),
    )


def _total(*figures: Figure) -> Figure:
    return Figure(
        bytes=sum(figure.bytes for figure in figures),
        low=sum(figure.low for figure in figures),
        high=sum(figure.high for figure in figures),
        basis=figures[-1].basis,
    )
