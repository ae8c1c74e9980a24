"""vLLM 0.34, which maps its cache after warm-up and by default takes all free memory."""

import attrs

from kvbudget import GiB
from kvbudget_vllm._releases import v0_33

RELEASE = attrs.evolve(
    v0_33.RELEASE,
    name="vllm-0.34",
    extensible=True,
    block_size=64,
    by_platform={"rocm": {"block_size": 16, "margin_floor_bytes": 3 * GiB}},
)
