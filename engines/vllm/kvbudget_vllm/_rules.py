"""How vLLM turns what a rank uses into a budget."""

from kvbudget import Budget
from kvbudget.planning.toolkit import BudgetRule, Usage


def after_profile(usage: Usage) -> Budget:
    costs = {"consumed": usage.consumed_bytes, "transient": usage.transient_bytes}
    return usage.budget("default", costs, reserves={"graphs": usage.graph_bytes})


def without_graphs(rule: BudgetRule, usage: Usage) -> Budget:
    return rule(usage._replace(graph_bytes=0))


def after_warmup(usage: Usage, *, margin_floor_bytes: int) -> Budget:
    """The extensible cache, which is mapped once the graphs exist."""
    costs = {"consumed": usage.consumed_bytes, "transient": usage.transient_bytes}
    margin = max(margin_floor_bytes, (usage.transient_bytes - usage.fragment_bytes) * 3 // 4)
    reserves = {"graphs": usage.graph_bytes}
    return usage.budget("after_warmup", costs, reserves=reserves, margin_bytes=margin)


def additive(usage: Usage) -> Budget:
    """vllm-ascend's, which charges neither graphs nor what the allocator holds unused."""
    costs = {
        "weights": usage.weights_bytes,
        "peak_increase": usage.workspace_bytes + usage.transient_bytes,
        "non_torch": usage.non_torch_bytes,
    }
    return usage.budget("additive", costs)
