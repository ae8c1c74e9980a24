"""What a rank takes outside the allocator in order to talk to its peers."""

from kvbudget.models import Experts
from kvbudget.planning import Figure
from kvbudget.planning.toolkit import added, estimate_communicator, estimate_multicast, known
from kvbudget_vllm._features import Features
from kvbudget_vllm._hardware import cuda_major

_NOTHING = known(0, "exact")


def count_at_start(features: Features) -> int:
    """Each group of several ranks has one. Experts have a group, whether split or not."""
    settings, split = features.settings, features.parallel.split
    spread = features.model.has(Experts) and split.ranks * split.expert_replicas > 1
    sizes = (
        split.ranks,
        len(features.parallel.stages),
        split.expert_replicas,
        settings.decode_context_parallel_size,
    )
    return sum(size > 1 for size in sizes) + spread * (1 + settings.enable_eplb)


def before_sizing(features: Features) -> Figure:
    """Compiling fuses all-reduce with the norms, for which FlashInfer makes its buffer."""
    return _all_reduce_buffer(features) if features.compilation.compiles else _NOTHING


def in_warm_up(features: Features) -> Figure:
    """Stages make two more communicators as they first pass on states and sampled tokens."""
    buffer = _NOTHING if features.compilation.compiles else _all_reduce_buffer(features)
    if len(features.parallel.stages) == 1 or features.card.platform == "ascend":
        return buffer
    return added(buffer, *[estimate_communicator(features.card, first=False)] * 2)


def _all_reduce_buffer(features: Features) -> Figure:
    """Only Blackwell's NVLink reaches another node, so earlier cards across nodes make none."""
    ranks = features.parallel.split.ranks
    on_one_node = ranks * features.settings.nnodes <= features.parallel.cards
    linked = on_one_node or (cuda_major(features.card) or 0) >= 10
    return estimate_multicast(features.card, int(ranks > 1 and linked))
