"""What engines use on Ascend besides torch_npu's own shape rules."""

from types import SimpleNamespace
from typing import Any

import torch

from kvbudget.planning.emulated import Simulation
from kvbudget_fake._simulating.ascend import extensions, operators


def install(simulation: Simulation) -> None:
    extensions.install(simulation)
    operators.install(simulation)
    simulation.on_import("torch_npu", _describe_groups)


class _GroupOptions:
    """Engines share one communicator between groups only if their options have nothing else."""

    def __init__(self) -> None:
        self.hccl_config: dict[str, object] = {}


def _describe_groups(torch_npu: Any) -> None:
    torch_npu._C._distributed_c10d.ProcessGroupHCCL = SimpleNamespace(Options=_GroupOptions)
    torch._C._distributed_c10d.FakeProcessGroup.get_hccl_comm_name = lambda *_, **__: "fake"
