"""What vllm-ascend needs beyond vLLM's own stand-ins."""

import importlib.metadata
import sys
from pathlib import Path

from kvbudget.planning.emulated import Host


def prepare(host: Host) -> None:
    simulation = host.simulation
    for name in "weak_ref_tensor", "get_npu_view_from_cpu_tensor":
        simulation.add_rule(f"_C_ascend::{name}", lambda call: simulation.borrow(call[0]))
    # An Ascend host has a build of vLLM with no extensions.
    folder = Path(str(importlib.metadata.distribution("vllm").locate_file("vllm")))
    for extension in folder.glob("*.so"):
        sys.modules[f"vllm.{extension.name.partition('.')[0]}"] = None  # type: ignore[assignment]
