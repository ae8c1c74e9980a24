"""What is in use before SGLang's first reading, and what comes out of the part set aside."""

from typing import NamedTuple

from kvbudget import GiB, MiB
from kvbudget.models import Model, Split, shards
from kvbudget.planning import Figure, Request
from kvbudget.planning.toolkit import (
    added,
    around,
    estimate_context,
    estimate_graphs,
    estimate_non_torch,
    known,
)
from kvbudget_sglang._attention import element_bytes
from kvbudget_sglang._deployment import Deployment
from kvbudget_sglang._pools.sizing import Pools
from kvbudget_sglang._pools.tokens import uncharged_draft_bytes

# Logs show 1.3 to 3.8 GiB for the communicators of four and eight Instinct cards.
_RCCL_PEER_BYTES = 480 * MiB
# On a card that shares the host's memory, the system and SGLang's own processes count as in use.
# Two logs of a GB10 show 9.1 and 10.6 GiB, with the context.
_HOST_BYTES = 9 * GiB
_WORKSPACE_BYTES = 384 * MiB
_LOGIT_BYTES, _INDEX_BYTES = 4, 4
_RESIDUALS = 3


class Outside(NamedTuple):
    """``table_bytes`` of ``non_torch`` are certain: each request's row of token indices."""

    activations: Figure
    non_torch: Figure
    graphs: Figure
    table_bytes: int


def estimate_baseline(request: Request, deployment: Deployment) -> Figure:
    """SGLang reads free memory once its communicators are made."""
    card, settings = request.card, deployment.settings
    ranks = settings.tp_size * settings.pp_size
    # Logs show 0.9 to 2.0 GiB for four and eight Hopper cards, which is about two communicators.
    context = estimate_context(request, ranks, communicators=1 + (ranks > 2))
    if deployment.hardware.amd and ranks > 1:
        peers = _RCCL_PEER_BYTES * (min(ranks, 8) - 1)
        context = added(estimate_context(request, 1), _roughly(peers, 0.4))
    if card.unified_memory and not request.measured:
        context = added(context, _roughly(_HOST_BYTES, 0.5))
    return context


def estimate_outside(request: Request, deployment: Deployment, pools: Pools) -> Outside:
    settings, batch, model = deployment.settings, deployment.batch, deployment.loaded.model
    requests = max(1, pools.requests)
    rows = requests + deployment.transfer_slots + 1
    table = rows * deployment.context * _INDEX_BYTES * bool(pools.tokens)
    certain = table + pools.tokens * uncharged_draft_bytes(deployment)
    libraries = estimate_non_torch(request.card, settings.tp_size)
    if request.card.unified_memory:
        libraries = _roughly(request.card.overheads.library_bytes, 1)

    token_bytes = request.reuse(_token_elements, model, deployment.attention_ranks)
    token_bytes *= element_bytes(deployment.dtype)
    tokens = deployment.chunk if deployment.chunk > 0 else settings.max_prefill_tokens
    if settings.disaggregation_mode == "decode":
        tokens = requests
    decoded = min(batch.decode_size, requests) * batch.decode_graphs
    logits = max(decoded, 1) * model.vocab * _LOGIT_BYTES
    graphs = estimate_graphs(
        request.card,
        graphs=batch.prefill_shapes + (decoded and 4 + decoded // 8),
        layers=max(map(len, deployment.stages)),
        sequences=decoded,
    )
    # The graphs keep one peak of their own: that of their largest batch.
    captured = batch.prefill_size * token_bytes + logits * bool(decoded)
    return Outside(
        activations=_roughly(tokens * token_bytes + 2 * logits, 1),
        non_torch=added(libraries, _roughly(_WORKSPACE_BYTES, 1), known(certain, "exact")),
        graphs=added(graphs, _roughly(captured, 1)) if graphs.bytes else graphs,
        table_bytes=table,
    )


def _roughly(nbytes: int, error: float) -> Figure:
    return around(nbytes, error * nbytes, error * nbytes)


def _token_elements(model: Model, ranks: int) -> int:
    """The most that one token has alive in a layer."""
    split = Split(ranks, expert_parallel=True)
    held = shards(model, split).values()
    peak = max(sum(shard.temporaries) + sum(shard.workspaces) for shard in held)
    return peak + _RESIDUALS * model.hidden
