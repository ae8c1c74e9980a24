"""What ROCm's optional libraries take: AITER's kernels, and quick all-reduce."""

from collections.abc import Iterator

from kvbudget import GiB, MiB, format_size
from kvbudget_vllm._allowances import Allowance, Worker

_QUICK_REDUCE_REGIMES = ("FP", "INT8", "INT6", "INT4", "INT3")
_QUICK_REDUCE_MIB = 2048


def allowances(worker: Worker) -> Iterator[Allowance]:
    _, _, settings, features, _ = worker
    variables, ranks = features.variables, features.parallel.split.ranks
    if variables.vllm_rocm_use_aiter or any("aiter" in name for name in features.kernels.names):
        note = "AITER's workspaces and padding are not sized, so the range is wider."
        yield Allowance(note, "non_torch", above_bytes=2 * GiB)
    regime = variables.vllm_rocm_quick_reduce_quantization
    served = ranks in ((2,) if regime == "INT3" else (2, 4, 8))
    served &= (features.card.architecture or "").startswith(("gfx94", "gfx95"))
    served &= features.dtypes.model != "float32" and not settings.disable_custom_all_reduce
    if regime in _QUICK_REDUCE_REGIMES and served:
        # It has two stages, each as large as the largest message, and is made with the group.
        nbytes = 2 * MiB * (variables.vllm_rocm_quick_reduce_max_size_bytes_mb or _QUICK_REDUCE_MIB)
        note = (
            f"Quick all-reduce takes {format_size(nbytes)}, which counts as context; "
            "VLLM_ROCM_QUICK_REDUCE_MAX_SIZE_BYTES_MB sets half of that."
        )
        yield Allowance(note, "context", nbytes)
