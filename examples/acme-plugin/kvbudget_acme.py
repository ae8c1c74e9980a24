"""An imaginary card, and a vLLM fork that gives its cache a share of what is free at the peak."""

from kvbudget import Budget, GiB, MiB
from kvbudget.cards import Card, Overheads
from kvbudget.planning.toolkit import Usage
from kvbudget_vllm import engines


def cards() -> list[Card]:
    x1 = Card(
        key="acme-x1",
        name="Acme X1",
        platform="acme",
        total_bytes=94 * GiB,
        context_bytes=GiB,
        overheads=Overheads(library_bytes=256 * MiB),
    )
    return [x1]


def share_of_free(usage: Usage) -> Budget:
    spare = usage.free_bytes - usage.transient_bytes
    return usage.budget("share_of_free", {}, requested_bytes=int(spare * usage.utilization))


engine = engines[0].fork("vllm-acme", "acme", rule=share_of_free, utilization=0.8, block_size=128)
