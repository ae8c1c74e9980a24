"""Experts that replicas share: the buffers that carry tokens to them, and copies for balance."""

from collections import Counter
from collections.abc import Iterator

from kvbudget import GiB, InputError, MiB, UnsupportedError, format_size
from kvbudget.models import Config, Experts, ceil_div
from kvbudget_vllm._allowances import Allowance, Worker
from kvbudget_vllm._estimates import exchange_buffers
from kvbudget_vllm._hardware import cuda_major
from kvbudget_vllm._matrices import stored_matrices

_GATHERING = ("auto", "allgather_reducescatter", "naive", "pplx")
_WITH_BUFFERS = (
    *("deepep_high_throughput", "deepep_low_latency", "deepep_v2", "flashinfer_all2allv"),
    *("flashinfer_nvlink_one_sided", "flashinfer_nvlink_two_sided", "mooncake_ep", "mori"),
    *("mori_high_throughput", "mori_low_latency", "nixl_ep"),
)


def allowances(worker: Worker) -> Iterator[Allowance]:
    settings = worker.settings
    if settings.enable_eplb:
        yield from _balancing(worker)
    if settings.data_parallel_size > 1 and _exchanges_over_nvlink(worker):
        yield _exchanging(worker)
        return
    if settings.data_parallel_size == 1 or settings.all2all_backend in _GATHERING:
        return
    if settings.all2all_backend not in _WITH_BUFFERS:
        raise UnsupportedError(f"--all2all-backend {settings.all2all_backend:.60} is not modelled")
    if settings.enable_expert_parallel:
        yield _dispatching(worker)


def _exchanges_over_nvlink(worker: Worker) -> bool:
    _, release, settings, features, _ = worker
    if not settings.enable_expert_parallel or features.card.platform != "cuda":
        return False
    if settings.all2all_backend != "auto":
        return settings.all2all_backend == "flashinfer_nvlink_one_sided"
    is_local = settings.data_parallel_size_local in (0, settings.data_parallel_size)
    linked = "multi_node_nvlink" in features.card.features or (settings.nnodes == 1 and is_local)
    return release.prefers_nvlink_exchange and cuda_major(features.card) == 10 and linked


def _exchanging(worker: Worker) -> Allowance:
    features, split = worker.features, worker.features.parallel.split
    ranks = split.ranks * split.expert_replicas
    size = exchange_buffers(ranks, features.batch.tokens, features.model.hidden)
    note = f"Sending tokens to experts over NVLink takes about {format_size(size.bytes)} a rank."
    return Allowance(note, "non_torch", size.bytes, size.bytes - size.low, size.high - size.bytes)


def _dispatching(worker: Worker) -> Allowance:
    """Every rank must have room for a whole batch from each of the others."""
    features, name = worker.features, worker.settings.all2all_backend
    split = features.parallel.split
    experts = next(part for part in features.model.parts if isinstance(part, Experts))
    batch_bytes = features.batch.tokens * features.model.hidden * features.dtypes.element_bytes
    least, most = 0, 2 * batch_bytes * split.ranks * split.expert_replicas
    if name.startswith("deepep") and name != "deepep_v2":
        least = features.variables.vllm_deepep_buffer_size_mb * MiB
        most = least
    if name in ("deepep_low_latency", "mooncake_ep", "nixl_ep"):  # A batch for every expert, twice.
        most = 4 * batch_bytes * experts.count
    note = f"The buffers of --all2all-backend {name} are not sized, so the range is wider."
    return Allowance(note, "non_torch", least, above_bytes=most + GiB)


def _balancing(worker: Worker) -> Iterator[Allowance]:
    request, _, settings, features, layers = worker
    split = features.parallel.split
    sharers = split.ranks * split.expert_replicas
    if not settings.enable_expert_parallel or sharers == 1:
        raise InputError("--enable-eplb needs --enable-expert-parallel on several ranks; drop it")
    config = Config(settings.eplb_config or {}, name="--eplb-config")
    if config.get("initial_placement"):
        raise UnsupportedError("'initial_placement' in --eplb-config is not modelled")
    count = next(part.count for part in features.model.parts if isinstance(part, Experts))
    redundant = config.size("num_redundant_experts", -count % sharers, least=0)
    if (count + redundant) % sharers:
        raise InputError(
            f"{count} experts and {redundant} redundant ones do not divide among {sharers} ranks; "
            "change 'num_redundant_experts' in --eplb-config"
        )
    sizes: Counter[int] = Counter()  # One expert of each layer.
    for each in request.reuse(stored_matrices, features.weights, split, layers):
        sizes[each.layer] += each.routed * each.nbytes // each.matrix.copies
    held = (count + redundant) // sharers
    copies = (held - ceil_div(count, sharers)) * sizes.total()
    staging = held * max(sizes.values(), default=0)  # Experts move through a copy of one layer's.
    note = f"Balancing the experts takes {format_size(copies + staging)} on each rank."
    yield Allowance(note, "weights", copies)
    yield Allowance(None, "non_torch", staging)
