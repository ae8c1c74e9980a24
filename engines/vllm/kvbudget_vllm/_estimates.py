"""How far a played start-up may be from the real one."""

import attrs

from kvbudget import GiB, MiB
from kvbudget.models import DeltaAttention, GatedDeltaNet, Indexer, LatentAttention, Mamba2, Model
from kvbudget.planning import Figure
from kvbudget.planning.toolkit import around, known
from kvbudget_vllm._features import Features
from kvbudget_vllm._tensors import Logits

_USUAL_HCCL_MIB = 200


def weights(features: Features, nbytes: int, unpadded_bytes: int, padding_bytes: int) -> Figure:
    """Other expert kernels would take ``unpadded_bytes`` less, or ``padding_bytes`` more."""
    source, split = features.weights, features.parallel.split
    tower = source.model.tower
    # Headers give a tower's size, but not which of its tensors every rank holds whole.
    counted_whole = source.checkpoint and split.tower_ranks == 1
    error = 0 if tower is None or counted_whole else tower.elements // 5
    if source.quantization:  # Kernels repack weights and scales as they load them.
        return around(
            nbytes, error + 0.005 * nbytes + unpadded_bytes, error + 0.02 * nbytes + padding_bytes
        )
    # Workspaces and copies that are made with these layers count too.
    unsure = (Indexer, DeltaAttention)
    on_ascend = (GatedDeltaNet, LatentAttention) * (features.card.platform == "ascend")
    if any(map(source.model.has, (*unsure, *on_ascend))):
        error += nbytes // 200
    if error or padding_bytes or unpadded_bytes:
        return around(nbytes, error + unpadded_bytes, error + padding_bytes)
    return known(nbytes, "exact")


def transient(model: Model, nbytes: int) -> Figure:
    """Kernels' scratch memory is not played, and the start-up logs cover dense text models."""
    if model.tower or any(map(model.has, (GatedDeltaNet, Indexer, Mamba2))):
        return around(nbytes, 0.5 * nbytes, 0.5 * nbytes + GiB / 2)
    return around(nbytes, 0.2 * nbytes, 0.15 * nbytes + 128 * MiB)


def without_flashinfer(peak: Figure, logits: Logits) -> Figure:
    """Where FlashInfer cannot compile its sampler, vLLM does without two float32 copies."""
    spared = 2 * logits._replace(element_bytes=4).nbytes
    return attrs.evolve(peak, low=min(peak.low, max(peak.bytes - spared, logits.nbytes)))


def hccl_buffers(size_mib: int | None, ranks: int) -> Figure:
    """What HCCL_BUFFSIZE adds. A communicator takes twice it, and a rank has up to three in use."""
    extra = 2 * MiB * max(0, (size_mib or 0) - _USUAL_HCCL_MIB) * (ranks > 1)
    return around(extra, 0, 2 * extra) if extra else known(0, "exact")


def exchange_buffers(ranks: int, tokens: int, hidden: int) -> Figure:
    """FlashInfer's hold each rank's batch: as sent, in 4 to 16 bits, and as returned, in 16."""
    values = ranks * tokens * hidden
    return around(3 * values, values, values)


def workspaces(nbytes: int) -> Figure:
    """These are the Triton expert kernels' buffers; other kernels need less."""
    return around(nbytes, 0.6 * nbytes, 0.25 * nbytes)
