"""vLLM 0.36, which leaves the peak of compiling out of its profile."""

import attrs

from kvbudget import GiB
from kvbudget_vllm._releases import v0_35

RELEASE = attrs.evolve(
    v0_35.RELEASE,
    name="vllm-0.36",
    charges_compile_peak=False,
    by_platform={"rocm": {"block_size": 16, "margin_floor_bytes": 2 * GiB}},
)
