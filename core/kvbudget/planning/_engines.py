"""The engine releases. A new release, or a release on another platform, is one entry here."""

from collections.abc import Callable
from typing import Literal

import attrs

from kvbudget._budget import Rule
from kvbudget._errors import InputError
from kvbudget._units import GiB, MiB
from kvbudget.planning._cards import Card
from kvbudget.planning._tensors import Sampler, plain_sampler, widening_sampler


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Overheads:
    """Memory that no tensor shape predicts. docs/planning-estimates.md gives each one's source."""

    library_bytes: int
    collective_bytes: int
    communicator_bytes: int
    graph_layer_bytes: int
    graph_sequence_bytes: int
    graph_base_bytes: int
    graph_range: tuple[float, float]


_CUDA = Overheads(
    library_bytes=224 * MiB,
    collective_bytes=96 * MiB,
    communicator_bytes=GiB,
    graph_layer_bytes=100 << 10,
    graph_sequence_bytes=512 << 10,
    graph_base_bytes=48 * MiB,
    graph_range=(0.5, 1.5),
)
_CANN = Overheads(
    library_bytes=48 * MiB,
    collective_bytes=144 * MiB,
    communicator_bytes=0,
    graph_layer_bytes=860 << 10,
    graph_sequence_bytes=0,
    graph_base_bytes=48 * MiB,
    graph_range=(0.03, 1.3),
)


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Engine:
    """One release's defaults and rules on one platform.

    ``extensible`` means that the cache is by default sized after warm-up.
    ``checkpoints_delta_nets`` says whether a card's prefill kernel saves a gated delta net's state
    inside a chunk; it is None where recurrent layers follow rules that are not modelled.
    ``aligns_all_stages`` means that a pipeline stage with no attention layer still gets the block
    size that recurrent layers need. The families listed last keep an embedding, or that and an
    output head, on every pipeline stage.
    """

    name: str
    platform: str
    block_size: int
    block_size_is_forced: bool = False
    utilization: float = 0.92
    extensible: bool = False
    margin_floor_bytes: int = GiB
    rule: Rule = "default"
    reserves_graphs: bool = True
    compiles: bool = True
    batch_follows_card: bool = True
    quantized_cache: bool = True
    allocator: Literal["cuda", "ascend"] = "cuda"
    sampler: Sampler = widening_sampler
    overheads: Overheads = _CUDA
    checkpoints_delta_nets: Callable[[Card], bool] | None
    aligns_all_stages: bool = True
    spare_embeddings: frozenset[str]
    spare_heads: frozenset[str]

    def batch_defaults(self, card: Card, *, offline: bool) -> tuple[int, int]:
        """Batched tokens and sequences."""
        total = card.total_bytes if self.batch_follows_card else 0
        if total >= 160 * GiB:
            return 16384, 1024
        if (
            total >= 70 * GiB
            and "a100" not in card.info.name.lower()
            and card.generation != (12, 1)
        ):
            return 16384 if offline else 8192, 1024
        return 8192 if offline else 2048, 256


def _has_flashinfer_prefill(card: Card) -> bool:
    return card.major in (9, 10, 12)


def _families(names: str) -> frozenset[str]:
    return frozenset(names.split())


_VLLM_0_35 = Engine(
    name="vllm-0.35",
    platform="cuda",
    block_size=64,
    extensible=True,
    checkpoints_delta_nets=lambda card: True,
    spare_embeddings=_families("cohere cohere2 gemma2"),
    spare_heads=_families("chatglm falcon gemma4_text gpt2 granitemoe mixtral opt phimoe"),
)
_VLLM_0_33 = Engine(
    name="vllm-0.33",
    platform="cuda",
    block_size=16,
    checkpoints_delta_nets=_has_flashinfer_prefill,
    aligns_all_stages=False,
    spare_embeddings=_VLLM_0_35.spare_embeddings | _families("qwen3_5_moe_text qwen3_5_text"),
    spare_heads=_VLLM_0_35.spare_heads
    | _families(
        "gemma gemma3_text gpt_oss granitemoehybrid nemotron_h olmoe qwen2_moe qwen3_moe qwen3_next"
    ),
)

# The first entry for a platform is its default, and the first with a name serves other platforms.
ENGINES = [
    _VLLM_0_35,
    attrs.evolve(_VLLM_0_35, platform="rocm", block_size=16, margin_floor_bytes=3 * GiB),
    _VLLM_0_33,
    attrs.evolve(_VLLM_0_33, platform="rocm"),
    attrs.evolve(
        _VLLM_0_33,
        name="vllm-ascend",
        platform="ascend",
        block_size=128,
        block_size_is_forced=True,
        rule="additive",
        reserves_graphs=False,
        compiles=False,
        batch_follows_card=False,
        quantized_cache=False,
        allocator="ascend",
        sampler=plain_sampler,
        overheads=_CANN,
        checkpoints_delta_nets=None,
    ),
]


def engine_names() -> list[str]:
    return list(dict.fromkeys(engine.name for engine in ENGINES))


def choose_engine(name: str | None, platform: str | None) -> Engine:
    named = [engine for engine in ENGINES if name in (None, engine.name)]
    if not named:
        raise InputError(f"unknown engine {name!r}; choose from {', '.join(engine_names())}")
    return next((engine for engine in named if engine.platform == platform), named[0])
