"""What captured graphs take: the driver's records, their pool, and attention's workspaces."""

from typing import NamedTuple

import attrs

from kvbudget import MiB
from kvbudget.models import Experts, GatedDeltaNet, Mamba2
from kvbudget.planning import Figure
from kvbudget.planning.toolkit import added, around, estimate_graphs
from kvbudget_vllm import _scratch
from kvbudget_vllm._features import Features
from kvbudget_vllm._hardware import blas_workspace_bytes, cuda_major
from kvbudget_vllm._release import Release
from kvbudget_vllm._startup import Work

_LARGEST_GRAPH = 512
_COMPILED_HIDDEN_STATES = 12  # What a gated MLP keeps alive.
_DECODE_WRAPPER_BYTES = 8 * MiB  # FlashInfer's own decode kernel has one for each size of graph.
_SEGMENT_BYTES = 20 * MiB
# The sizes of data-centre Blackwell's own graphs, of tokens to prefill and of requests to decode.
_PREFILL_SIZES = (
    *(1, 2, 4, *range(8, 64, 8), *range(64, 128, 16), *range(128, 256, 32)),
    *(*range(256, 512, 64), *range(512, 1024, 128), *range(1024, 8193, 256)),
)
_DECODE_SIZES = (
    *(*range(1, 6), *range(6, 16, 2), *range(16, 48, 4), *range(48, 128, 8)),
    *(*range(128, 352, 16), *range(352, 8193, 32)),
)


class _Sizes(NamedTuple):
    """The tokens in each graph of pieces, and the requests in each graph of a whole decode step."""

    pieces: list[int]
    whole: list[int]


def estimate_graph_memory(features: Features, release: Release, work: Work, layers: int) -> Figure:
    """Captured graphs, and the attention workspace that capture or warm-up first needs."""
    card, sizes = features.card, _capture_sizes(features, release)
    count, played = len(sizes.pieces) + len(sizes.whole), card.platform == "cuda"
    sequences = features.batch.sequences if sizes.whole and not played else 0
    figure = estimate_graphs(card, graphs=count, layers=layers, sequences=sequences)
    if count and played:
        figure = added(figure, _pool(features, work, sizes))
    workspace = features.kernels.workspace_bytes
    if workspace and (count or work.warms_up):
        figure = added(figure, around(workspace, workspace / 2, workspace / 4))
    if any(map(features.model.has, (Experts, GatedDeltaNet, Mamba2))):
        return attrs.evolve(figure, high=figure.high + figure.bytes // 2)
    return figure


def _pool(features: Features, work: Work, sizes: _Sizes) -> Figure:
    """It holds the largest graph's temporaries, and cuBLAS's workspace for their stream."""
    widest = max(sum(shard.temporaries) for shard in work.shards)
    row_bytes = ((4 * work.streams + work.kept_states) * work.hidden + widest) * work.element_bytes
    requests, tokens = max(sizes.whole, default=0), max(sizes.pieces, default=0)
    if requests and features.speculation:
        requests = min(features.decode_rows, max(tokens, _LARGEST_GRAPH))
    rows = max(requests, min(tokens, _LARGEST_GRAPH) if work.compiles else tokens)
    blas = blas_workspace_bytes(features.card)
    nbytes = blas + _SEGMENT_BYTES + rows * row_bytes + _scratch.in_graphs(features, requests)
    if work.compiles:
        larger = max(0, tokens - _LARGEST_GRAPH)
        nbytes += larger * _COMPILED_HIDDEN_STATES * work.hidden * work.element_bytes
    if "flashinfer" in features.kernels.names and cuda_major(features.card) == 8:
        nbytes += len(sizes.whole) * _DECODE_WRAPPER_BYTES
    return around(nbytes, nbytes / 2, nbytes / 2)


def _capture_sizes(features: Features, release: Release) -> _Sizes:
    compilation, batch = features.compilation, features.batch
    blackwell = cuda_major(features.card) == 10
    if (
        blackwell
        and release.captures_prefills
        and not (compilation.sizes or compilation.largest_size)
    ):
        pieces, whole = list(_PREFILL_SIZES), list(_DECODE_SIZES)
    else:
        usual = _LARGEST_GRAPH * (2 if blackwell or features.model.family_name == "gpt_oss" else 1)
        largest = compilation.largest_size or min(2 * batch.sequences, usual)
        ladder = [1, 2, 4, *range(8, 256, 8), *range(256, min(largest, 1 << 16) + 1, 16)]
        pieces = whole = compilation.sizes or [size for size in ladder if size <= largest]
    return _Sizes(
        [size for size in pieces if size <= batch.tokens and compilation.piecewise_graphs],
        [size for size in whole if size <= batch.sequences and compilation.full_graphs],
    )
