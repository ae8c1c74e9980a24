"""vllm-ascend 0.23, the stable release. It runs vLLM 0.23's older model runner."""

from kvbudget import Budget
from kvbudget.models import Indexer
from kvbudget.planning.toolkit import Usage
from kvbudget_vllm import _ascend, _rules
from kvbudget_vllm._features import Features
from kvbudget_vllm._releases import base_0_23
from kvbudget_vllm._settings import Settings

_VARIABLES = _ascend.variables(base_0_23.RELEASE.variables).revised(
    harmless="""MSMONITOR_USE_DAEMON VLLM_ASCEND_BALANCE_SCHEDULING VLLM_ASCEND_ENABLE_MLAPO
        VLLM_ASCEND_ENABLE_MATMUL_ALLREDUCE VLLM_ASCEND_ENABLE_NZ
        VLLM_ASCEND_FUSION_OP_TRANSPOSE_KV_CACHE_BY_BLOCK""",
    features={
        "graphs": "ASCEND_LAUNCH_BLOCKING",
        "sequence parallelism": "VLLM_ASCEND_FLASHCOMM2_PARALLEL_SIZE=0",
        "fused expert kernels": "VLLM_ASCEND_ENABLE_FUSED_MC2=0",
        "expert load balancing": "DYNAMIC_EPLB=0|false",
    },
)


def _graphs_can_be_captured(features: Features, settings: Settings) -> str | None:
    if features.variables.ascend_launch_blocking and features.compilation.captures:
        return "graphs cannot be captured with ASCEND_LAUNCH_BLOCKING=1; unset it"
    return None


def _on_310p(usage: Usage) -> Budget:
    """This worker also charges what was in use before its baseline."""
    costs = {**_rules.additive(usage).costs, "context": usage.context_bytes}
    return _ascend.halved(usage.budget("additive_with_context", costs))


RELEASE = _ascend.plugged_into(
    base_0_23.RELEASE,
    name="vllm-ascend-0.23",
    variables=_VARIABLES,
    states_fill_keys=True,
    unmodelled_parts=_ascend.UNMODELLED | {Indexer: "sparse attention"},
    refusals=(*base_0_23.RELEASE.refusals, _graphs_can_be_captured),
).vary("310p", rule=_on_310p)
