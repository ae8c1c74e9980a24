"""Flags that change the largest image or video, or the kernels that encode it."""

from collections.abc import Iterator

from kvbudget import GiB
from kvbudget_vllm._allowances import Allowance, Worker

_ITEM_SIZES = {"width", "height", "num_frames", "length"}


def allowances(worker: Worker) -> Iterator[Allowance]:
    """The blocks are unchanged, and only the model's processor knows what an item becomes."""
    settings = worker.settings
    if worker.layers.start or settings.skip_mm_profiling:
        return
    limits = (settings.limit_mm_per_prompt or {}).values()
    sized = any(isinstance(limit, dict) and _ITEM_SIZES & limit.keys() for limit in limits)
    given = {
        "--mm-processor-kwargs": settings.mm_processor_kwargs,
        "--limit-mm-per-prompt": sized,
        "--mm-encoder-attn-backend": settings.mm_encoder_attn_backend,
    }
    if flags := [flag for flag, value in given.items() if value]:
        note = (
            f"What {' and '.join(flags)} does to the tower's peak is not sized; the range is wider."
        )
        yield Allowance(note, "transient", below_bytes=GiB, above_bytes=2 * GiB)
