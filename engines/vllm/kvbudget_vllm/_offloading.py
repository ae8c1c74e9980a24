"""--cpu-offload-gb: the first layers' tensors stay in pinned host memory, up to that size."""

from collections.abc import Iterator

from kvbudget import GiB, UnsupportedError, format_size
from kvbudget.models import Split, Weights
from kvbudget_vllm._allowances import Allowance, Worker
from kvbudget_vllm._matrices import stored_matrices


def allowances(worker: Worker) -> Iterator[Allowance]:
    request, _, settings, features, layers = worker
    if features.card.unified_memory or features.card.platform not in ("cuda", "rocm"):
        raise UnsupportedError(f"--cpu-offload-gb is not modelled on {features.card.name}")
    split, wanted = features.parallel.split, int(settings.cpu_offload_gb * GiB)
    sizes = request.reuse(_sizes, features.weights, split, layers, settings.cpu_offload_params)
    moved = largest = 0
    for nbytes in sizes:  # The tensor that crosses the limit goes too.
        if moved >= wanted:
            break
        moved, largest = moved + nbytes, max(largest, nbytes)
    note = f"{format_size(moved)} of each rank's weights stay in pinned host memory."
    # Which tensor that is depends on the order in which the layer makes them.
    yield Allowance(note, "weights", -moved, largest * (moved >= wanted), max(0, moved - wanted))
    if features.variables.vllm_weight_offloading_disable_uva:
        yield Allowance(None, "transient", sum(sizes) // len(layers))


def _sizes(weights: Weights, split: Split, layers: range, names: tuple[str, ...]) -> list[int]:
    if not names:
        return list(weights.on_rank(layers, split))
    stored = stored_matrices(weights, split, layers)
    # vLLM's own names for fused matrices are not known here, but those of whole blocks are.
    blocks = {word for each in stored for word in each.matrix.name.split(".")[:-1]}
    if unknown := [name for name in names if not blocks.issuperset(name.split("."))]:
        raise UnsupportedError(
            f"--cpu-offload-params {unknown[0]!r:.60} is not modelled; those that are: "
            f"{', '.join(sorted(blocks - {'0'}))}"
        )
    return [
        each.nbytes
        for each in stored
        if any(f".{name}." in f".{each.matrix.name}." for name in names)
    ]
