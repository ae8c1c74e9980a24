"""What can differ between releases of vLLM, and between cards in one release."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from kvbudget import GiB
from kvbudget.cards import Card
from kvbudget.models import GatedDeltaNet, Model
from kvbudget.planning.toolkit import BudgetRule
from kvbudget_vllm._attention.backend import Backends
from kvbudget_vllm._implementations import Implementations
from kvbudget_vllm._options import Options
from kvbudget_vllm._quantization import Method
from kvbudget_vllm._settings import Settings
from kvbudget_vllm._tensors import Sampler
from kvbudget_vllm._variables import Variables

if TYPE_CHECKING:
    from kvbudget_vllm._features import Features

Refusal = Callable[["Features", Settings], str | None]
"""Why the engine would not start with these features, and what to change; None if it would."""


@attrs.frozen(kw_only=True, eq=False, repr=False, slots=False)
class Release:
    """One release's defaults and rules."""

    name: str
    title: str
    platforms: tuple[str, ...]
    # The fields that differ on a card with this platform or architecture.
    by_card: Mapping[str, Mapping[str, Any]] = attrs.field(factory=dict)
    # The oldest NVIDIA cards for which its wheels have kernels.
    least_capability: tuple[int, int] = (0, 0)
    flags: Options
    variables: Options
    refusals: Sequence[Refusal]
    # What it does not check, and fails on once it runs. The plan then does not fit.
    faults: Sequence[Refusal] = ()

    implementations: Implementations
    # None where a fork's methods are not known, and so not checked.
    quantizations: Mapping[str, Method] | None
    # Whether FlashInfer runs unquantized experts on Hopper, rather than Triton.
    fuses_hopper_experts: bool = False
    copies_latent_weights: bool = False
    # Whether an unquantized model's embedding and head each keep a second copy, in another layout.
    copies_embeddings: bool = False
    # Whether data-centre Blackwell sends tokens to experts over NVLink unless told otherwise.
    prefers_nvlink_exchange: bool = False
    yarn_extends_context: bool
    # A card's batched tokens and sequences, for the server or offline.
    batch_defaults: Callable[[Card, bool], tuple[int, int]]
    batches_in_flight: Callable[[Settings], int]
    sampler: Sampler
    # Takes that one's place on some cards, by the kernels that they have.
    card_sampler: Callable[[Card, Variables], Sampler | None] = lambda card, variables: None
    # Whether a count of each token in each sequence, for penalties, is charged to the budget.
    charges_token_counts: bool = False
    compiles: bool = True
    charges_compile_peak: bool = True
    # The families whose graphs it captures in pieces without compiling them.
    uncompiled_families: frozenset[str] = frozenset()

    # Whether data-centre Blackwell has graphs of its own sizes, for large prefills too.
    captures_prefills: bool = False
    # Whether a step of its warm-up has a prompt in every sequence.
    spreads_prompts: bool = False

    utilization: float
    # Sizes the cache after the profile run. An extensible cache is sized after warm-up instead.
    rule: BudgetRule
    extensible: bool = False
    margin_floor_bytes: int = GiB
    reserves_graphs: bool = True
    reads_cache_bytes: bool = True
    counts_null_block: bool
    # Whether a model's cache groups overlay one another in one buffer, or each layer has its own.
    groups_share_memory: Callable[[Model], bool] = lambda model: True

    backends: Backends
    # Whether layers that attend only to earlier tokens are spared an image's demands on backends.
    image_prefix_by_layer: bool = False
    block_size: int
    # Whether several backends get a block size that they all prefer, as one alone does.
    backends_share_a_preference: bool = False
    block_size_is_forced: bool = False
    window_blocks_divide: bool = False
    quantized_cache: bool = True
    # The parts of layers for which it has rules of its own, that are not modelled.
    unmodelled_parts: Mapping[type, str] = attrs.field(factory=dict)
    # Whether a card's prefill kernel saves a gated delta net's state inside a chunk.
    checkpoints_delta_nets: Callable[[Card, GatedDeltaNet], bool]
    # Whether it plans recurrent layers as vllm-ascend 0.23 does: the state fills the keys' half of
    # a page, the convolution's is added to the page, and prefixes are cached only if asked.
    states_fill_keys: bool = False
    # Whether a stage with no attention layer still gets the block size that recurrent layers need.
    aligns_all_stages: bool
    # Whether a draft has its own rules: for its windows, and for its pages beside recurrent layers.
    drafts_apart: bool = False
    # Whether the profile run reserves the buffers in which verified logits are filtered.
    reserves_filter_buffers: bool = False
    # Whether a recurrent layer keeps one more state under decode context parallelism.
    holds_dealt_states: bool = False

    def on(self, card: Card) -> "Release":
        return _varied(self, card.platform, card.architecture)

    def refusals_but(self, dropped: Refusal) -> list[Refusal]:
        return [refusal for refusal in self.refusals if refusal is not dropped]

    def vary(self, key: str, **changes: Any) -> "Release":
        """Change some fields on the cards of one platform or architecture."""
        varied = {**self.by_card.get(key, {}), **changes}
        return attrs.evolve(self, by_card={**self.by_card, key: varied})


@functools.lru_cache(maxsize=64)
def _varied(release: Release, *keys: str | None) -> Release:
    for changes in filter(None, (release.by_card.get(key or "") for key in keys)):
        release = attrs.evolve(release, **changes)
    return release
