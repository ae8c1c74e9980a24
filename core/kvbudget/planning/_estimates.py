"""The memory that tensor shapes do not predict, and how far each estimate may be out.

docs/planning-estimates.md gives the observations behind every constant here.
"""

from kvbudget._units import GiB, MiB
from kvbudget.planning._deployment import Deployment
from kvbudget.planning._models.parts import Attention, Experts, GatedDeltaNet, Mamba2
from kvbudget.planning._records import Basis, Figure

_CONTEXT_BYTES = 512 * MiB
_UNIFIED_MEMORY_BYTES = 2 * GiB
_FLASHINFER_WORKSPACE_BYTES = 394 * MiB
_LARGEST_GRAPH = 512


def known(nbytes: int, basis: Basis) -> Figure:
    return Figure(bytes=nbytes, low=nbytes, high=nbytes, basis=basis)


def around(nbytes: int, below: float, above: float) -> Figure:
    low, high = max(0, nbytes - int(below)), nbytes + int(above)
    return Figure(bytes=nbytes, low=min(low, nbytes), high=high, basis="estimated")


def context(deployment: Deployment) -> Figure:
    """What is in use when the engine takes its baseline: a context, and any communicators."""
    card, settings = deployment.request.card, deployment.settings
    # Both grow with the card: a context with its multiprocessors, a communicator with its links.
    used = card.used_bytes
    if used is None:
        used = min(_CONTEXT_BYTES, card.total_bytes // 64)
    communicators = 0
    if settings.tensor_parallel_size * settings.pipeline_parallel_size > 1:
        usual = deployment.request.engine.overheads.communicator_bytes
        communicators = min(usual, card.total_bytes // 80)
    if card.basis == "measured" and not communicators:
        return known(used, "measured")
    doubt = (0 if card.basis == "measured" else used // 4) + communicators // 2
    return around(used + communicators, doubt, doubt)


def weights(deployment: Deployment, nbytes: int) -> Figure:
    source = deployment.weights
    if deployment.split.pad_experts:  # How far experts are padded depends on the kernel.
        return around(nbytes, 0.08 * nbytes, 0.01 * nbytes)
    tower = deployment.model.tower
    # Headers give a tower's size, but not which of its tensors every rank holds whole.
    counted_whole = source.checkpoint and deployment.split.tower_ranks == 1
    doubt = 0 if tower is None or counted_whole else tower.elements // 5
    if source.quantization:  # Kernels repack weights and scales as they load them.
        return around(nbytes, doubt + 0.005 * nbytes, doubt + 0.02 * nbytes)
    return around(nbytes, doubt, doubt) if doubt else known(nbytes, "exact")


def library_bytes(deployment: Deployment) -> int:
    """What kernels, library handles and collectives take outside the allocator."""
    overheads = deployment.request.engine.overheads
    unified = _UNIFIED_MEMORY_BYTES * deployment.request.card.info.unified_memory
    return overheads.library_bytes + _collective_bytes(deployment) + unified


def _collective_bytes(deployment: Deployment) -> int:
    doublings = (deployment.split.ranks * len(deployment.stages) - 1).bit_length()
    return deployment.request.engine.overheads.collective_bytes * doublings


def non_torch(deployment: Deployment, nbytes: int) -> Figure:
    collectives = _collective_bytes(deployment)
    unified = _UNIFIED_MEMORY_BYTES * deployment.request.card.info.unified_memory
    return around(nbytes, 192 * MiB + collectives + unified, 192 * MiB + 2 * collectives + unified)


def transient(deployment: Deployment, nbytes: int) -> Figure:
    """Kernels' scratch memory is not played, and the start-up logs cover dense text models."""
    model = deployment.model
    if model.tower or model.has(GatedDeltaNet) or model.has(Mamba2):
        return around(nbytes, 0.5 * nbytes, 0.5 * nbytes + GiB / 2)
    return around(nbytes, 0.2 * nbytes, 0.15 * nbytes + 128 * MiB)


def workspaces(nbytes: int) -> Figure:
    """These are the Triton expert kernels' buffers; other kernels need less."""
    return around(nbytes, 0.6 * nbytes, 0.25 * nbytes)


def graphs(deployment: Deployment, layer_count: int) -> Figure:
    """Captured graphs, and the attention workspace that is first needed to capture them."""
    overheads = deployment.request.engine.overheads
    sizes = _capture_sizes(deployment)
    piecewise, full = deployment.compilation.piecewise_graphs, deployment.compilation.full_graphs
    count = len(sizes) * piecewise + full * sum(size <= deployment.sequences for size in sizes)
    nbytes = 0
    if count:
        nbytes = overheads.graph_base_bytes + overheads.graph_layer_bytes * layer_count * count
        nbytes += overheads.graph_sequence_bytes * deployment.sequences * full
    if (count or deployment.extensible) and _uses_flashinfer(deployment):
        nbytes += _FLASHINFER_WORKSPACE_BYTES
    if not nbytes:
        return known(0, "exact")
    low, high = overheads.graph_range
    # Data-centre Blackwell also captures prefill graphs of up to 8,192 tokens, which go uncounted.
    if deployment.request.card.major == 10 or any(
        map(deployment.model.has, (Experts, GatedDeltaNet, Mamba2))
    ):
        high *= 2
    return around(nbytes, (1 - low) * nbytes, (high - 1) * nbytes)


def _capture_sizes(deployment: Deployment) -> list[int]:
    chosen = deployment.compilation
    usual = _LARGEST_GRAPH * (2 if deployment.request.card.major == 10 else 1)
    largest = chosen.largest_size or min(2 * deployment.sequences, usual)
    ladder = [1, 2, 4, *range(8, 256, 8), *range(256, min(largest, 1 << 16) + 1, 16)]
    sizes = chosen.sizes or [size for size in ladder if size <= largest]
    return [size for size in sizes if size <= deployment.batch_tokens]


def _uses_flashinfer(deployment: Deployment) -> bool:
    """It is the default on data-centre Blackwell, and for an fp8 cache anywhere but on Hopper."""
    card, backend = deployment.request.card, deployment.settings.attention_backend
    if backend != "auto":
        return backend == "flashinfer"
    if deployment.request.engine.platform != "cuda" or not deployment.model.has(Attention):
        return False
    return card.major == 10 or (deployment.cache_dtype.startswith("fp8") and card.major != 9)
