"""What can differ between releases of vLLM, and between platforms in one release."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs

from kvbudget import GiB
from kvbudget.cards import Card
from kvbudget.planning.toolkit import BudgetRule, Flags
from kvbudget_vllm._tensors import Sampler


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Release:
    """One release's defaults and rules. ``by_platform`` has the fields that a platform changes.

    ``rule`` sizes the cache after the profile run. Where it is ``extensible``, it is by default
    sized after warm-up instead, leaving at least ``margin_floor_bytes`` free. ``batch_defaults``
    gives a card's batched tokens and sequences, for the server or offline.

    ``checkpoints_delta_nets`` says whether a card's prefill kernel saves a gated delta net's state
    inside a chunk; it is None where recurrent layers follow rules that are not modelled.
    ``aligns_all_stages`` means that a pipeline stage with no attention layer still gets the block
    size that recurrent layers need. The families listed last keep an embedding, or that and an
    output head, on every pipeline stage.
    """

    name: str
    title: str
    platforms: tuple[str, ...]
    by_platform: Mapping[str, Mapping[str, Any]] = attrs.field(factory=dict)
    flags: Flags
    utilization: float
    rule: BudgetRule
    extensible: bool = False
    margin_floor_bytes: int = GiB
    reserves_graphs: bool = True
    compiles: bool = True
    charges_compile_peak: bool = True
    batch_defaults: Callable[[Card, bool], tuple[int, int]]
    sampler: Sampler
    block_size: int
    block_size_is_forced: bool = False
    quantized_cache: bool = True
    checkpoints_delta_nets: Callable[[Card], bool] | None
    aligns_all_stages: bool = True
    spare_embeddings: frozenset[str]
    spare_heads: frozenset[str]

    def on(self, card: Card) -> "Release":
        changes = self.by_platform.get(card.platform)
        return attrs.evolve(self, **changes) if changes else self
