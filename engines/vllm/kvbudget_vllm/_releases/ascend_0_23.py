"""vllm-ascend 0.23, the stable release."""

import attrs

from kvbudget_vllm import _rules
from kvbudget_vllm._batch import smallest_defaults
from kvbudget_vllm._releases import v0_33
from kvbudget_vllm._tensors import plain_sampler

RELEASE = attrs.evolve(
    v0_33.RELEASE,
    name="vllm-ascend-0.23",
    platforms=("ascend",),
    block_size=128,
    block_size_is_forced=True,
    rule=_rules.additive,
    reserves_graphs=False,
    compiles=False,
    batch_defaults=smallest_defaults,  # The platform declines to report its total memory.
    quantized_cache=False,
    sampler=plain_sampler,
    checkpoints_delta_nets=None,
)
