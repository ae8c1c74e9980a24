"""vLLM's checks of its settings that belong to no one feature. A release lists those it makes."""

from typing import TYPE_CHECKING

from kvbudget.models import Experts, Indexer, LatentAttention
from kvbudget_vllm._hardware import cuda_major
from kvbudget_vllm._quirks import attends_within_images, has_usual_routing, largest_item_tokens
from kvbudget_vllm._settings import Settings

if TYPE_CHECKING:
    from kvbudget_vllm._features import Features


def nodes_share_ranks(features: "Features", settings: Settings) -> str | None:
    cards, replicas = features.parallel.cards, settings.data_parallel_size
    if cards % settings.nnodes:
        return f"--nnodes {settings.nnodes} does not divide the {cards} ranks; change either"
    if settings.data_parallel_size_local > replicas:
        return f"--data-parallel-size-local is above the {replicas} replicas in all; lower it"
    return None


def scheduler_limits(features: "Features", settings: Settings) -> str | None:
    length, sequences = features.context.length, features.batch.sequences
    if settings.long_prefill_token_threshold > length:
        return f"--long-prefill-token-threshold is above the context of {length}; lower it"
    if (settings.max_num_active_seqs or 0) > sequences:
        return f"--max-num-active-seqs is above the batch's {sequences} sequences; lower it"
    return None


def batch_holds_an_image(features: "Features", settings: Settings) -> str | None:
    if not attends_within_images(features.model):
        return None
    tokens = largest_item_tokens(features.model, settings)
    if features.batch.tokens >= tokens:
        return None
    return (
        f"this model reads an image or video of {tokens} tokens in one batch; pass "
        f"--max-num-batched-tokens {tokens} or more, or --language-model-only"
    )


def cache_has_models_dtype(features: "Features", settings: Settings) -> str | None:
    chosen, dtype = settings.kv_cache_dtype, features.dtypes.model
    if chosen in ("bfloat16", "float16") and chosen != dtype:
        return f"a {chosen} cache cannot serve a {dtype} model; drop --kv-cache-dtype"
    return None


def recurrent_caching_is_chunked(features: "Features", settings: Settings) -> str | None:
    caches = features.recurrent and settings.caches_prefixes
    if not caches or settings.enable_chunked_prefill:
        return None
    return (
        "recurrent layers cache prefixes only with chunked prefill; "
        "drop --no-enable-chunked-prefill, or pass --no-enable-prefix-caching"
    )


def stages_agree_on_layout(features: "Features", settings: Settings) -> str | None:
    """A stage without attention offers every layout, which up to 0.33 counts as disagreeing."""
    groups = [group for group in features.pool.groups if group.kind != "recurrent"]
    attending = {slot for group in groups for slot in group.page_bytes}
    if features.kernels.own_layouts and any(map(attending.isdisjoint, features.pool.stages)):
        return (
            "a pipeline stage has no attention layer, which this release refuses with "
            f"{features.kernels.names[0].upper()}; use fewer stages"
        )
    return None


def rounded_state_is_half(features: "Features", settings: Settings) -> str | None:
    if settings.enable_mamba_cache_stochastic_rounding and features.dtypes.state != "float16":
        return "stochastic rounding needs a float16 state; pass --mamba-ssm-cache-dtype float16"
    return None


def checkpoint_has_its_draft(features: "Features", settings: Settings) -> str | None:
    draft = features.speculation and features.speculation.draft
    if not (draft and draft.lacks):
        return None
    return (
        f"this checkpoint has no DSpark draft, as its config lacks {draft.lacks!r}; "
        "plan the checkpoint that has one, or use the method mtp"
    )


def indexer_has_kernels(features: "Features", settings: Settings) -> str | None:
    """The MI300 series has them only from AITER."""
    card, model = features.card, features.model
    if card.architecture != "gfx942":
        return None
    if features.variables.vllm_rocm_use_aiter or not (
        model.has(Indexer) and model.has(LatentAttention)
    ):
        return None
    return "this model's indexer needs AITER on this card; set VLLM_ROCM_USE_AITER=1"


def experts_take_the_dtype(features: "Features", settings: Settings) -> str | None:
    """Data-centre Blackwell's expert kernel is chosen whatever the dtype, and has only one."""
    model = features.model
    if features.dtypes.model == "bfloat16" or features.weights.quantization:
        return None
    if cuda_major(features.card) != 10 or settings.moe_backend != "auto" or not model.has(Experts):
        return None
    if not has_usual_routing(model):
        return None
    return (
        f"this card's expert kernel fails on {features.dtypes.model}; "
        "pass --dtype bfloat16, or --moe-backend triton"
    )


def graph_sizes_agree(features: "Features", settings: Settings) -> str | None:
    compilation, tokens = features.compilation, features.batch.tokens
    if not (compilation.captures and compilation.sizes and compilation.largest_size):
        return None
    if max((size for size in compilation.sizes if size <= tokens), default=0) == (
        compilation.largest_size
    ):
        return None
    return "--max-cudagraph-capture-size is not the largest of the listed capture sizes; drop it"
