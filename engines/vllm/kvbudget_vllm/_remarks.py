"""What a plan assumed, and what its reader should beware of."""

from collections.abc import Iterator

from kvbudget import MiB, format_size
from kvbudget.planning import Memory, Request
from kvbudget.planning.toolkit import profile_warnings
from kvbudget_vllm._checks import may_lack_blocks_for_graphs
from kvbudget_vllm._former_flags import dropped_forms
from kvbudget_vllm._planner import Outcome
from kvbudget_vllm._release import Release
from kvbudget_vllm._variables import unread_variables


def notes(request: Request, release: Release, outcome: Outcome) -> Iterator[str]:
    plan, settings, features, _, (startup, cost, _, own_notes) = outcome
    model, dtypes = features.model, features.dtypes
    if not (settings.max_num_seqs and settings.max_num_batched_tokens):
        entry = "LLM()" if request.offline else "the server"
        yield (
            f"Batches of {features.batch.tokens:,} tokens and {features.batch.sequences:,} "
            f"sequences, from the defaults of {entry} on this card."
        )
    if features.sizing.extensible and settings.gpu_memory_utilization is None:
        yield f"{plan.engine} takes all free memory by default, less a margin."
    if request.card.context_bytes is None:
        yield f"A context of {format_size(plan.memory.context.bytes)} is assumed for this card."
    if startup.compile_bytes >= 16 * MiB:
        yield (
            f"A first start compiles, which adds {format_size(startup.compile_bytes)} to the peak; "
            "--compile-cache warm plans later starts."
        )
    if not request.profile:
        weights = features.weights
        source = "the safetensors headers" if weights.checkpoint else "the config"
        form = weights.quantization.name if weights.quantization else dtypes.model
        tower = ", with the vision tower" if model.tower else ""
        yield f"Weights ({form}) are counted from {source}{tower}."
        if weights.spare_head_bytes:
            yield (
                "The checkpoint's lm_head is taken to be a copy of its tied embedding. If it "
                f"differs, vLLM keeps it too: {format_size(weights.spare_head_bytes)} more in all."
            )
    if settings.kv_cache_dtype == "auto" and dtypes.cache == "fp8":
        yield "The checkpoint's quantization config selects an fp8 cache."
    elif settings.kv_cache_dtype == "auto" and dtypes.quantized_cache:
        yield f"vLLM gives this model a cache of {dtypes.cache} on this card."
    if settings.kv_cache_dtype not in ("auto", dtypes.cache):
        yield f"vLLM ignores --kv-cache-dtype for {model.family_name}."
    if plan.cache.state_bytes:
        yield (
            f"Blocks hold {plan.cache.block_size:,} tokens, to match a recurrent state. Each "
            f"request takes {format_size(plan.cache.state_bytes)} of state, however short it is."
        )
    elif features.pool.packed:
        yield (
            f"Blocks hold {features.kernels.block_size} tokens of the compressed caches, and as "
            f"few as {plan.cache.block_size} of the others."
        )
    elif settings.block_size not in (None, plan.cache.block_size):
        yield f"{release.name} replaces --block-size with {plan.cache.block_size}."
    if cost.usable_share < 1:
        yield (
            f"{release.name} gives each layer a buffer of its own, so only {cost.usable_share:.0%} "
            "of the budget counts as cache. The rest is shown as non-torch memory."
        )
    yield from own_notes
    if settings.max_model_len != -1 and features.speculation:
        length = features.context.length
        if length == features.speculation.longest_context != settings.max_model_len:
            yield f"The draft's positions end at {length:,}, so vLLM shortens the context to that."
    if dropped := dropped_forms(settings):
        yield (
            f"{release.name} would reject {', '.join(dropped)}; the plan follows what that meant "
            "in earlier releases."
        )
    if unread := unread_variables(request.environment, release.variables):
        yield f"{release.name} does not read {', '.join(unread)}."
    if settings.data_parallel_size > 1:
        yield f"The figures are for each of the {settings.data_parallel_size} replicas."
    if plan.fits and not request.measured:
        yield from _instances(plan.memory)


def _instances(memory: Memory) -> Iterator[str]:
    """Each instance pays for a context, which its utilization does not cover."""
    footprint = memory.total.bytes - memory.headroom.bytes
    count = memory.total.bytes // footprint
    # Beside a fixed cache, the utilization only sets how much must be free at the start.
    percent = 100 * (footprint - memory.context.bytes) // memory.total.bytes
    if count > 1 and percent:
        fixed = memory.kv_cache.basis == "given"
        yield (
            f"An instance takes {format_size(footprint)} in all, so {count} fit on a card if "
            f"started in turn{f' with --gpu-memory-utilization {percent / 100:g}' * fixed}."
        )


def warnings(request: Request, release: Release, outcome: Outcome) -> Iterator[str]:
    plan, settings, features, _, _ = outcome
    card, dtypes, quantization = request.card, features.dtypes, features.files.quantization
    yield from features.files.warnings
    if features.model.family_name == "minimax_m3":
        yield (
            "vLLM reads MiniMax-M3 only as 'minimax_m3_vl', with these fields as its "
            "'text_config'. That is what is planned, without a vision tower."
        )
    if features.weights.mismatch:
        yield f"Weights are counted from the config: {features.weights.mismatch}."
    if quantization and quantization.anonymous:
        yield (
            "The quantization config has no 'quant_method', so vLLM may not apply it; pass "
            f"--quantization modelopt --kv-cache-dtype {dtypes.cache}."
        )
    if quantization and quantization.unknown:
        yield (
            f"Weights ({quantization.unknown}) are taken to load at their saved "
            f"size. Whether {release.name} has kernels for them was not checked."
        )
    if settings.kv_cache_memory_bytes and not release.reads_cache_bytes:
        yield (
            f"{release.name} ignores --kv-cache-memory-bytes on {card.name}; "
            "--num-gpu-blocks-override fixes its cache."
        )
    if plan.fits and not plan.cache.resident_requests:
        yield (
            f"{release.name} starts, but its check forgets the block that is never handed out, so "
            "a request of full length would wait for ever; shorten the context by a block."
        )
    if not release.aligns_all_stages and any(
        group.kind == "recurrent" and group.span for group in features.pool.groups
    ):
        yield (
            f"A pipeline stage has no attention layer, so {release.name} gives its recurrent "
            "layers groups of their own, which can halve the blocks or worse; prefer fewer stages."
        )
    if card.unified_memory:
        yield "This card shares the host's memory, so the estimates may be out by several GiB."
    if request.profile:
        yield from profile_warnings(request.profile, card.name)
    headroom = min((rank.memory.headroom for rank in outcome.ranks), key=lambda spare: spare.low)
    if plan.fits and headroom.bytes < 0:
        yield (
            f"{release.name} reserves nothing for graphs, which may need "
            f"{format_size(-headroom.bytes)} more than is left; give the engine a smaller share "
            "or cache, or pass --enforce-eager."
        )
    elif plan.fits and headroom.low < 0:
        yield (
            f"The headroom of {format_size(headroom.bytes)} is less than the estimates' error, so "
            "start-up may run out of memory; give the engine a smaller share or cache."
        )
    elif plan.fits and may_lack_blocks_for_graphs(features, outcome.ranks):
        yield (
            f"At the low end of the estimates there would be fewer blocks than the "
            f"{features.batch.sequences:,} sequences of a decode graph; lower --max-num-seqs."
        )
    elif plan.marginal:
        yield (
            "At the low end of the estimates the cache would not hold one request; "
            "--max-model-len -1 lets the engine take the longest that does fit."
        )
