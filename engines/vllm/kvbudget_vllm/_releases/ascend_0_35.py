"""vllm-ascend 0.35, which gives each layer its own buffer when there are several cache groups."""

from kvbudget import Budget
from kvbudget.models import GatedDeltaNet
from kvbudget.planning.toolkit import Usage
from kvbudget.protocols import CachedAllocation
from kvbudget_vllm import _ascend
from kvbudget_vllm._features import Features
from kvbudget_vllm._quantization import METHODS
from kvbudget_vllm._releases import v0_35
from kvbudget_vllm._settings import Settings
from kvbudget_vllm._tensors import Logits, spike, widening_sampler


def _only_tensor_parallel(features: Features, settings: Settings) -> str | None:
    if features.parallel.cards > settings.tensor_parallel_size or settings.enable_expert_parallel:
        return "the 310P splits a model only by --tensor-parallel-size; drop the other parallelism"
    return None


def _sampler(device: CachedAllocation, logits: Logits) -> None:
    """Its categorical sampler takes a second float32 copy."""
    widening_sampler(device, logits)
    floats = logits._replace(element_bytes=4).nbytes
    spike(device, logits.nbytes, floats, floats)


def _sampler_on_310p(device: CachedAllocation, logits: Logits) -> None:
    """Without Triton, penalties take two counts in int64, their masks and five float32 copies."""
    floats = logits._replace(element_bytes=4).nbytes
    spike(device, logits.nbytes, floats, *[2 * floats, floats // 4] * 2, *[floats] * 5)


def _on_310p(usage: Usage) -> Budget:
    costs = {"consumed": usage.consumed_bytes, "transient": usage.transient_bytes}
    return _ascend.halved(usage.budget("default", costs))


RELEASE = _ascend.plugged_into(
    v0_35.RELEASE,
    name="vllm-ascend-0.35",
    variables=_ascend.variables(v0_35.RELEASE.variables).revised(
        harmless="VLLM_MINIMAX_M3_DECODE_INDEX_SCORE_KQ"
    ),
    quantizations=_ascend.METHODS | {name: METHODS[name] for name in ("modelopt MXFP8", "mxfp8")},
    copies_latent_weights=True,
    sampler=_sampler,
    groups_share_memory=lambda model: (
        model.family_name == "gemma4_text" or model.has(GatedDeltaNet)
    ),
).vary(
    "310p",
    rule=_on_310p,
    sampler=_sampler_on_310p,
    refusals=(*v0_35.RELEASE.refusals, _only_tensor_parallel),
    groups_share_memory=lambda model: False,
)
