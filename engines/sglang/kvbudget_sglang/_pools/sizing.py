"""SGLang's budget, and its division between recurrent state and tokens.

The arithmetic is in floats, and in GiB, where SGLang's is: its rounding can move the last token.
"""

from typing import NamedTuple

from kvbudget import GiB, format_size
from kvbudget_sglang._deployment import Deployment
from kvbudget_sglang._pools.compressed import compressed_pool
from kvbudget_sglang._pools.state import State, StatePool, state_pool
from kvbudget_sglang._pools.tokens import TokenPool, token_pool

_FEWEST_REQUESTS, _MOST_REQUESTS = 2048, 4096


class Pools(NamedTuple):
    """``nbytes`` is all that they take on the tightest rank, or below zero what they lack."""

    nbytes: int
    tokens: int = 0
    window_tokens: int = 0
    slots: int = 0
    requests: int = 0
    problem: str | None = None
    shortfall_bytes: int = 0


class Sizer:
    """The pools of a deployment, whatever the readings. ``stages`` has each one's token pool."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        make = compressed_pool if deployment.loaded.compressed else token_pool
        self.stages: list[TokenPool] = [make(deployment, each) for each in deployment.stages]
        self.state: StatePool | None = state_pool(deployment)

    def size(self, before_bytes: int, after_bytes: int) -> Pools:
        """Memory is free ``before`` and ``after`` the weights load, on the tightest rank."""
        deployment = self._deployment
        set_aside = before_bytes / GiB * (1 - deployment.fraction)
        budget = after_bytes / GiB - set_aside - deployment.image_reserve_bytes / GiB
        if budget <= 0:
            problem = "The weights leave no memory for the KV cache within the static fraction."
            return _failed(int(budget * GiB), problem, int(-budget * GiB))
        state = self.state.size(budget) if self.state else State(0, budget)
        if self.state and (state.slots < self.state.slots_per_request or state.rest_gib <= 0):
            needed = self.state.least_budget_bytes()
            problem = (
                f"Recurrent state needs a budget above {format_size(needed)}, and the static "
                f"fraction leaves {format_size(int(budget * GiB))}."
            )
            return _failed(int(budget * GiB), problem, needed - int(budget * GiB))
        return self._with_tokens(int(budget * GiB), int(state.rest_gib * GiB), state.slots)

    def _with_tokens(self, budget_bytes: int, rest_bytes: int, slots: int) -> Pools:
        """Every pipeline stage takes the fewest tokens that any holds."""
        deployment, page = self._deployment, self._deployment.kernels.page
        capacities = [stage.tokens_within(rest_bytes) // page * page for stage in self.stages]
        most = min(*capacities, deployment.settings.max_total_tokens or max(capacities))
        tokens = max(0, most) // page * page
        least = max(stage.least_tokens for stage in self.stages)
        if tokens < least:
            needed = max(stage.nbytes(least) for stage in self.stages)
            problem = (
                f"The smallest pools that SGLang starts with have {least:,} tokens, in "
                f"{format_size(needed)}; these would have {tokens:,}."
            )
            return _failed(budget_bytes, problem, needed - rest_bytes)
        first, lowered = self.stages[0], most != capacities[0]
        state_bytes = budget_bytes - rest_bytes
        return Pools(
            nbytes=state_bytes + max(stage.nbytes(tokens) for stage in self.stages),
            tokens=tokens,
            window_tokens=first.window_tokens(tokens, most if lowered else None),
            slots=slots,
            requests=self._requests(tokens, slots),
        )

    def _requests(self, tokens: int, slots: int) -> int:
        deployment = self._deployment
        usual = max(min(int(tokens / deployment.context * 512), _MOST_REQUESTS), _FEWEST_REQUESTS)
        limit = min(deployment.request_limit or usual, tokens // 2)
        return min(limit, slots // self.state.slots_per_request) if self.state else limit

    def resident_requests(self, pools: Pools, length: int) -> int:
        """The requests of this length that every pool holds at once."""
        page = self._deployment.kernels.page
        counts = [pools.tokens // (length + -length % page)]
        if per_request := max(stage.window_per_request for stage in self.stages):
            counts.append(pools.window_tokens // min(per_request, length + -length % page))
        if self.state:
            counts.append(pools.slots // self.state.slots_per_request)
        return min(counts)


def _failed(nbytes: int, problem: str, shortfall_bytes: int) -> Pools:
    return Pools(nbytes, problem=problem, shortfall_bytes=max(0, shortfall_bytes))
