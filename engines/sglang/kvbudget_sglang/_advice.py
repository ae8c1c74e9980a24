"""The flags with which a server starts, and holds a full-length request."""

import bisect
from collections.abc import Iterable, Iterator
from typing import Any

import attrs

from kvbudget.models import Experts
from kvbudget.planning import Advice, Plan, Request
from kvbudget.planning.toolkit import Search, as_args
from kvbudget_sglang import _remarks
from kvbudget_sglang._planner import Outcome, solve
from kvbudget_sglang._releases import Release
from kvbudget_sglang._settings import Settings

Changes = dict[str, Any]
_FRACTIONS = [percent / 100 for percent in range(1, 101)]
_TENSOR_SIZES, _PIPELINE_SIZES = (2, 4, 8), (2, 3, 4, 6, 8)
_SHORTEST_CONTEXT = 1024


def advised_plan(request: Request, release: Release, settings: Settings) -> Plan:
    outcome = solve(request, release, settings)
    plan, pools = outcome.plan, outcome.pools
    pin = {"max_total_tokens": pools.tokens}
    if pools.slots:
        pin["max_mamba_cache_size"] = pools.slots * outcome.deployment.settings.attn_dp_size
    wanted = request.advice and not _serves(plan)
    return attrs.evolve(
        plan,
        notes=tuple(_remarks.notes(request, outcome)),
        warnings=tuple(_remarks.warnings(settings, outcome)),
        pin_args=as_args(pin) if plan.fits else (),
        advice=_Adviser(request, outcome, settings).advise() if wanted else (),
    )


def _serves(plan: Plan) -> bool:
    return plan.fits and plan.cache.resident_requests > 0 and plan.memory.headroom.bytes >= 0


class _Adviser:
    def __init__(self, request: Request, outcome: Outcome, given: Settings) -> None:
        self._deployment = deployment = outcome.deployment

        def replan(changes: Changes) -> Plan:
            return solve(request, deployment.release, attrs.evolve(given, **changes)).plan

        self._search = Search(replan, outcome.plan)

    def advise(self) -> tuple[Advice, ...]:
        """Each lever alone, or else with the fraction, and with a shorter context at the last."""
        levers: list[list[Changes]] = [[{}], *self._levers()]
        found = [self._first(map(self._with_fraction, lever)) for lever in levers]
        found.insert(1, self._shortened({}))
        if not any(found):
            found = [self._first(map(self._shortened, lever)) for lever in levers[1:]]
        return tuple(self._search.describe(changes) for changes in found if changes)

    def _levers(self) -> Iterator[list[Changes]]:
        settings, loaded = self._deployment.settings, self._deployment.loaded
        if settings.max_total_tokens:
            yield [{"max_total_tokens": self._deployment.context + self._deployment.kernels.page}]
        if settings.max_mamba_cache_size or settings.max_running_requests:
            name = (
                "max_mamba_cache_size" if settings.max_mamba_cache_size else "max_running_requests"
            )
            count = getattr(settings, name)
            yield [{name: count >> halvings} for halvings in range(1, count.bit_length())]
        if self._deployment.kernels.element_bytes > 1:
            yield [{"kv_cache_dtype": "fp8_e4m3"}]
        if not loaded.quantization:
            yield [{"quantization": "fp8"}]
        ranks = max(settings.tp_size, _TENSOR_SIZES[-1])
        wider = {"tp_size": ranks} if ranks > settings.tp_size else {}
        splits: list[Changes] = [{"tp_size": n} for n in _TENSOR_SIZES if n > settings.tp_size]
        splits += [wider | {"pp_size": n} for n in _PIPELINE_SIZES if n > settings.pp_size]
        yield list(map(self._with_whole_experts, splits))

    def _with_whole_experts(self, changes: Changes) -> Changes:
        """Narrow experts cannot be sliced over many ranks."""
        if self._search.attempt(changes) or not self._deployment.loaded.model.has(Experts):
            return changes
        return changes | {"ep_size": changes.get("tp_size", self._deployment.settings.tp_size)}

    @staticmethod
    def _first(candidates: Iterable[Changes | None]) -> Changes | None:
        return next(filter(None, candidates), None)

    def _serves(self, changes: Changes) -> bool:
        plan = self._search.attempt(changes)
        return plan is not None and _serves(plan)

    def _highest_fraction(self, base: Changes) -> Changes | None:
        """The largest pools that leave room for graphs and a batch, even if those prove large."""

        def crowded(index: int) -> bool:
            plan = self._search.attempt(base | {"mem_fraction_static": _FRACTIONS[index]})
            return plan is None or plan.memory.headroom.low < 0

        index = bisect.bisect_left(range(len(_FRACTIONS)), True, key=crowded)
        return base | {"mem_fraction_static": _FRACTIONS[index - 1]} if index else None

    def _with_fraction(self, base: Changes) -> Changes | None:
        if self._serves(base):
            return base
        highest = self._highest_fraction(base)
        return highest if highest and self._serves(highest) else None

    def _shortened(self, base: Changes) -> Changes | None:
        """A context that even the smallest pool within the estimates holds."""
        for changes in (base, self._highest_fraction(base)):
            plan = None if changes is None else self._search.attempt(changes)
            if changes is None or plan is None or not plan.fits:
                continue
            cache = plan.memory.kv_cache
            tokens = plan.cache.kv_tokens * max(0, cache.low) // cache.bytes
            length = tokens // _SHORTEST_CONTEXT * _SHORTEST_CONTEXT
            shortened = changes | {"context_length": length}
            if 0 < length < self._deployment.context and self._serves(shortened):
                return shortened
        return None
