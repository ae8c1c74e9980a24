"""The slots of recurrent state, which are taken out of the budget before any token."""

from typing import NamedTuple

from kvbudget import GiB, InputError
from kvbudget.models import GatedDeltaNet, Mamba2, RecurrentState, Split
from kvbudget_sglang._attention import element_bytes
from kvbudget_sglang._deployment import Deployment

_CONVOLUTION_BYTES, _FLOAT32 = 2, 4
_SLOTS_WITH_PREFIXES = 3


class State(NamedTuple):
    slots: int
    rest_gib: float


class StatePool(NamedTuple):
    """``given_slots`` replace the ``ratio`` of state to tokens.

    To verify a draft, each running request has ``scratch_bytes``: a state for each of its
    ``draft_tokens``, or a shorter record.
    """

    slot_bytes: int
    slots_per_request: int
    ratio: float
    given_slots: int | None
    request_limit: int | None
    draft_tokens: int
    scratch_bytes: int
    transfer_slots: int | None

    def size(self, budget_gib: float) -> State:
        slots = self.given_slots
        if slots is None:
            slots = self._slots_within(budget_gib * self.ratio / (1 + self.ratio) * GiB)
        if self.scratch_bytes:
            budget_gib -= (self._running(slots) + 1) * self.scratch_bytes / GiB
        held = slots
        if self.transfer_slots is not None:
            held = max(slots, max(1, self._running(slots)) + self.transfer_slots)
        return State(slots, budget_gib - (held + 1) * self.slot_bytes / GiB)

    def least_budget_bytes(self) -> int:
        """About what one request's slots need, or those that were asked for."""
        slots = max(self.given_slots or 0, self.slots_per_request)
        needed = (slots + 1) * self.slot_bytes + (self._running(slots) + 1) * self.scratch_bytes
        return needed if self.given_slots else int(needed * (1 + self.ratio) / self.ratio)

    def _running(self, slots: int) -> int:
        most = slots // self.slots_per_request
        return min(most, self.request_limit or most)

    def _slots_within(self, nbytes: float) -> int:
        slot, each, tokens = self.slot_bytes, self.slots_per_request, self.draft_tokens
        if not self.scratch_bytes:
            return int((nbytes - slot) // slot)
        slots = int((nbytes - slot * (1 + tokens)) // (slot * (1 + tokens / each)))
        # What a shorter record saves goes to more running requests, up to their limit.
        running = self._running(slots)
        saved = (running + 1) * (slot * tokens - self.scratch_bytes)
        more = min((self.request_limit or 0) - running, saved // (each * slot + self.scratch_bytes))
        return max(slots, each * (running + more))


def state_pool(deployment: Deployment) -> StatePool | None:
    """Every pipeline stage is charged for the one with the most recurrent layers."""
    model, settings = deployment.loaded.model, deployment.settings
    split = Split(ranks=deployment.attention_ranks)
    states = {
        part: cache
        for part in model.parts
        if isinstance(part, GatedDeltaNet | Mamba2)
        for cache in part.shard(model.hidden, split).caches
        if isinstance(cache, RecurrentState)
    }
    if not states:
        return None
    recurrent = [any(part in states for part in layer) for layer in model.layers]
    layers = sum(recurrent)
    share = max(sum(recurrent[index] for index in stage) for stage in deployment.stages) / layers
    part, state = next(iter(states.items()))
    dtype = settings.mamba_ssm_dtype or deployment.variables.state_dtype
    dtype = dtype or model.config.text("mamba_ssm_dtype") or "float32"
    layer_bytes = state.convolution * _CONVOLUTION_BYTES + state.state * element_bytes(dtype)
    slot_bytes = int(layer_bytes * layers * share)

    speculation, mode = deployment.speculation, settings.disaggregation_mode
    tokens = speculation.tokens if speculation and mode != "prefill" else 0
    scratch_bytes = slot_bytes * tokens
    if tokens and type(part) is GatedDeltaNet and _keeps_short_records(deployment):
        channels = state.convolution // (part.kernel - 1)
        heads = part.value_heads // deployment.attention_ranks
        record = heads * (part.value_dim + part.key_dim + 1) * tokens * _FLOAT32
        scratch_bytes = layers * (
            channels * (tokens + part.kernel - 2) * _CONVOLUTION_BYTES + record
        )

    given = deployment.request_limit if settings.disable_radix_cache else None
    if settings.max_mamba_cache_size:
        given = settings.max_mamba_cache_size // settings.attn_dp_size
    each = _slots_per_request(deployment)
    if given is not None and given < each:
        raise InputError(f"a request takes {each} state slots; raise --max-mamba-cache-size")
    transfers = mode == "decode" and deployment.release.slots_for_transfers
    return StatePool(
        slot_bytes=slot_bytes,
        slots_per_request=each,
        ratio=settings.mamba_full_memory_ratio,
        given_slots=given,
        request_limit=deployment.request_limit,
        draft_tokens=tokens,
        scratch_bytes=scratch_bytes,
        transfer_slots=deployment.transfer_slots if transfers else None,
    )


def _keeps_short_records(deployment: Deployment) -> bool:
    """Only Triton's kernel does, and SM100 takes FlashInfer's for a 16-bit state."""
    flashinfer = deployment.hardware.sm100 and deployment.settings.mamba_ssm_dtype == "bfloat16"
    chain = deployment.speculation is not None and deployment.speculation.branches == 1
    return deployment.release.compact_verification and chain and not flashinfer


def _slots_per_request(deployment: Deployment) -> int:
    """Keeping prefixes takes copies of a request's state, and the extra buffer one or two more."""
    settings, page = deployment.settings, deployment.kernels.chosen_page
    strategy, overlap = settings.mamba_radix_cache_strategy, not settings.disable_overlap_schedule
    if settings.disable_radix_cache:
        return 1
    if strategy == "auto":
        strategy = "extra_buffer" if overlap or page > 1 else "no_buffer"
    elif strategy == "no_buffer" and (overlap or page > 1):
        raise InputError("no_buffer needs --disable-overlap-schedule, and --page-size 1")
    if strategy == "extra_buffer_lazy" and not deployment.overlaps:
        raise InputError("extra_buffer_lazy needs the overlapping scheduler, and so no --pp-size")
    extra = {"no_buffer": 0, "extra_buffer": 1 + deployment.overlaps, "extra_buffer_lazy": 1}
    return _SLOTS_WITH_PREFIXES + extra[strategy]
