"""What vLLM learns of the machines around a card, answered from the card and the command."""

from typing import Any

import torch.distributed as dist

from kvbudget.planning import Assumption
from kvbudget.planning.emulated import Host

_USUAL_NODE = {"cuda": 8, "ascend": 16}
_node_ranks = 0  # Zero puts all ranks on one node.


def describe_hosts(host: Host) -> None:
    """vLLM knows a rack of GB200s by its Arm hosts, and that NVLink joins them by IMEX."""
    is_rack = "multi_node_nvlink" in host.card.features

    def name_processor(module: Any) -> None:
        kind = module.CpuArchEnum.ARM if is_rack else module.CpuArchEnum.X86
        module.Platform.get_cpu_architecture = classmethod(lambda _: kind)

    def open_channel(module: Any) -> None:
        module.imex_channel_available = lambda: is_rack

    if host.card.platform == "cuda":
        host.simulation.on_import("vllm.platforms.interface", name_processor)
        host.simulation.on_import("vllm.utils.vmm_driver", open_channel)


def place_ranks(host: Host, config: Any) -> None:
    global _node_ranks
    parallel = config.parallel_config
    ranks = parallel.world_size * parallel.data_parallel_size
    local = parallel.world_size * (parallel.data_parallel_size_local or parallel.data_parallel_size)
    _node_ranks = min(local, max(1, ranks // parallel.nnodes))
    usual = _USUAL_NODE[host.card.platform]
    if _node_ranks > usual and (parallel.world_size > usual or config.model_config.is_moe):
        text = f"{_node_ranks} ranks were taken to share one node; if they do not, give --nnodes."
        host.assume(Assumption(text=text, figure="non_torch"))


def in_the_same_node_as(group: Any, source_rank: int = 0) -> list[bool]:
    nodes = [
        each // _node_ranks if _node_ranks else 0 for each in dist.get_process_group_ranks(group)
    ]
    return [each == nodes[source_rank] for each in nodes]
