"""What vllm-ascend needs beyond vLLM's own stand-ins."""

import importlib.metadata
import sys
from functools import partial
from pathlib import Path
from typing import Any

from kvbudget.planning import Assumption
from kvbudget.planning.emulated import Host

_BUILDS = {"910b": "A2", "910c": "A3", "310p": "_310P"}


def _build_for_card(host: Host, build: Any) -> None:
    """A wheel is built for one kind of chip, by which its Python chooses what to run."""
    built, wanted = vars(build).get("__device_type__"), _BUILDS.get(host.card.architecture or "")
    if built and wanted and built != wanted:
        build.__device_type__ = wanted
        text = f"vllm-ascend was built for {built}, and ran as if for {wanted.strip('_')}."
        host.assume(Assumption(text=text))


def prepare(host: Host) -> None:
    simulation = host.simulation
    simulation.on_import("vllm_ascend._build_info", partial(_build_for_card, host))
    for name in "weak_ref_tensor", "get_npu_view_from_cpu_tensor":
        simulation.add_rule(f"_C_ascend::{name}", lambda call: simulation.borrow(call[0]))
    # An Ascend host has a build of vLLM with no extensions.
    folder = Path(str(importlib.metadata.distribution("vllm").locate_file("vllm")))
    for extension in folder.glob("*.so"):
        sys.modules[f"vllm.{extension.name.partition('.')[0]}"] = None  # type: ignore[assignment]
