"""Memory that features take or free beside the start-up that is played, and how well it is known.

Each feature's module has a function ``allowances``, and is imported only when the feature is on.
"""

import importlib
from collections.abc import Iterable
from typing import Literal, NamedTuple

from kvbudget.models import Experts
from kvbudget.planning import Figure, Request
from kvbudget.planning.toolkit import Estimates
from kvbudget_vllm._features import Features
from kvbudget_vllm._release import Release
from kvbudget_vllm._settings import Settings

# A saved profile has measured the other terms.
_OUTSIDE_A_PROFILE = ("context", "graphs")


class Worker(NamedTuple):
    """A rank of the pipeline stage that has these ``layers``."""

    request: Request
    release: Release
    settings: Settings
    features: Features
    layers: range

    @property
    def is_last(self) -> bool:
        return self.layers.stop == len(self.features.model.layers)


class Allowance(NamedTuple):
    """``nbytes`` more of one term, which may then be so much lower or higher.

    The plan carries any ``note``.
    """

    note: str | None
    term: Literal["context", "weights", "workspaces", "transient", "non_torch", "graphs"]
    nbytes: int = 0
    below_bytes: int = 0
    above_bytes: int = 0


def allowances_of(worker: Worker) -> list[Allowance]:
    _, _, settings, features, _ = worker
    kernels = settings.moe_backend, settings.linear_backend
    routed = features.model.has(Experts)
    switched_on = {
        "_aiter": features.card.platform == "rocm",
        "_connectors": settings.has_connector,
        "_expert_parallel": settings.enable_eplb or (routed and settings.data_parallel_size > 1),
        "_kernel_flags": kernels != ("auto", "auto")
        or settings.attention_config
        or settings.kernel_config
        or settings.additional_config,
        "_lora": settings.enable_lora,
        "_multimodal": features.model.tower,
        "_offloading": settings.cpu_offload_gb,
        "_speculation.memory": features.speculation,
    }
    names = (f"kvbudget_vllm.{name}" for name, on in switched_on.items() if on)
    return [each for name in names for each in importlib.import_module(name).allowances(worker)]


def with_allowances(estimates: Estimates, allowances: Iterable[Allowance]) -> Estimates:
    measured = estimates.weights.basis == "measured"
    for _, term, nbytes, below, above in allowances:
        if (nbytes or below or above) and (term in _OUTSIDE_A_PROFILE or not measured):
            old: Figure = getattr(estimates, term)
            new = Figure(
                bytes=old.bytes + nbytes,
                low=max(0, old.low + nbytes - below),
                high=old.high + nbytes + above,
                basis="estimated",
            )
            estimates = estimates._replace(**{term: new})  # type: ignore[arg-type]
    return estimates
