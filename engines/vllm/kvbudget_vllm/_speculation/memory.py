"""What speculation takes on the last stage: the draft's weights, and the speculator's buffers."""

from collections.abc import Iterator
from typing import Literal

from kvbudget import MiB, format_size
from kvbudget.cards import Card
from kvbudget.models import CompressedAttention, Split, Weights, count_weights, shards, vocab_rows
from kvbudget.models.drafts import Draft
from kvbudget_vllm._allowances import Allowance, Worker
from kvbudget_vllm._features import Features
from kvbudget_vllm._loading import as_allocated
from kvbudget_vllm._quirks import residual_streams
from kvbudget_vllm._speculation.choice import Speculation
from kvbudget_vllm._startup import Work

_TOKEN_ID_BYTES = 4
# Top-k and top-p keep a float32 for every 16 and every 256 logits of a row, and some histograms.
_MOST_FILTERED_ROWS, _FILTER_ROW_BYTES = 4096, 50 * 1024
# The fixed part is fitted to dry runs.
_MOST_GRAPH_SEQUENCES, _GRAPH_POOL_BYTES = 512, 192 * MiB


def allowances(worker: Worker) -> Iterator[Allowance]:
    features = worker.features
    speculation, batch = features.speculation, features.batch
    assert speculation is not None
    draft, element = speculation.draft, features.dtypes.element_bytes
    # The runner makes its buffers before the model loads, which vllm-ascend's budget leaves out.
    buffers: Literal["non_torch", "graphs"] = "non_torch"
    if not worker.release.charges_token_counts:
        buffers = "graphs"
    if worker.is_last and worker.release.reserves_filter_buffers:
        rows = min(batch.tokens, batch.sequences * (1 + speculation.tokens), _MOST_FILTERED_ROWS)
        row_bytes = features.model.vocab * 17 // 64 + _FILTER_ROW_BYTES
        yield Allowance(None, "workspaces", rows * row_bytes)
    if draft is None:  # It looks for repeats in every request's tokens, which so move to the card.
        history = batch.sequences * features.context.length * _TOKEN_ID_BYTES
        note = f"Looking tokens up ({speculation.method}) keeps {format_size(history)} of history."
        yield Allowance(note, buffers, history, above_bytes=history // 4)
    elif worker.is_last:
        yield _weights(worker, speculation, draft)
        states = batch.tokens * draft.model.hidden * element * min(1, draft.hidden_states)
        states *= residual_streams(features.model)
        if speculation.in_parallel and features.compilation.captures:
            # Graphs read the target's states from a buffer of their own.
            rows = min(batch.tokens, batch.sequences * (1 + speculation.tokens))
            states += rows * draft.hidden_states * features.model.hidden * element
        yield Allowance(None, buffers, states)
        rows = batch.sequences * speculation.tokens * speculation.keeps_logits
        yield Allowance(None, "weights", rows * features.model.vocab * element)
        if features.compilation.captures:  # The draft's graphs also score and choose its tokens.
            pool = min(batch.sequences, _MOST_GRAPH_SEQUENCES) * features.model.vocab * 8
            pool += _GRAPH_POOL_BYTES
            yield Allowance(None, "graphs", pool, pool // 2, pool + 256 * MiB)


def _weights(worker: Worker, speculation: Speculation, draft: Draft) -> Allowance:
    request, _, _, features, layers = worker
    element, model = features.dtypes.element_bytes, draft.model
    split = features.parallel.split
    weights = request.reuse(count_weights, model, element, draft.quantization, None)
    nbytes = _layers_bytes(weights, split, features.card)
    error = nbytes // 50 if draft.quantization else 0
    head = vocab_rows(model, split) * model.hidden * element

    embedding = vocab_rows(features.model, split) * model.hidden * element
    # A later stage has no embedding to share.
    own_embedding = True if layers.start else draft.own_embedding
    tables = {"output head": (head, draft.own_head), "embedding": (embedding, own_embedding)}
    nbytes += sum(size for size, own in tables.values() if own)
    nbytes += _rotary_bytes(draft, features.context.length, element)
    if model.has(CompressedAttention) and speculation.method == "dspark":
        # It has a list of chosen tokens of its own, though it chooses none.
        chosen = (
            part.top_k for part in features.model.parts if isinstance(part, CompressedAttention)
        )
        nbytes += max(chosen, default=0) * features.batch.tokens * _TOKEN_ID_BYTES
    unknown = {name: size for name, (size, own) in tables.items() if own is None}
    note = f"The draft ({speculation.method}) has {format_size(nbytes)} of the weights."
    if unknown:
        note += f" It is taken to share its target's {' and '.join(unknown)}."
    return Allowance(note, "weights", nbytes, error, error + sum(unknown.values()))


def _layers_bytes(weights: Weights, split: Split, card: Card) -> int:
    return sum(as_allocated(weights.on_rank(range(len(weights.model.layers)), split), card))


def _rotary_bytes(draft: Draft, length: int, element_bytes: int) -> int:
    """vLLM extends a draft's table of positions to its target's context."""
    positions = draft.model.config.size("max_position_embeddings")
    return draft.model.rotary_elements * max(length, positions) // positions * element_bytes


def speculating(work: Work, speculation: Speculation, features: Features) -> Work:
    """The last stage's start-up, in which the draft runs after its target."""
    sequences = work.logits.rows if work.logits else 0
    work = work._replace(verified_rows=min(work.tokens, sequences * (1 + speculation.tokens)))
    if (draft := speculation.draft) is None:
        return work
    sorts = dict.fromkeys(shards(draft.model, features.parallel.split).values())
    own = tuple(map(features.experts.running, sorts))
    # Several layers' states are kept to the end of the pass, and then joined.
    kept = draft.hidden_states if draft.hidden_states > 1 else 0
    return work._replace(shards=work.shards + own, kept_states=work.kept_states + kept)
