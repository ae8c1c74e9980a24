"""What a plan assumed, and what its reader should beware of."""

from collections.abc import Iterator, Mapping

from kvbudget._units import MiB, format_size
from kvbudget.planning._models.parts import LatentAttention
from kvbudget.planning._planner import Outcome


def notes(outcome: Outcome) -> Iterator[str]:
    plan, deployment = outcome.plan, outcome.deployment
    request, settings, startup = deployment.request, deployment.settings, outcome.tightest.startup
    if not (settings.max_num_seqs and settings.max_num_batched_tokens):
        entry = "LLM()" if request.offline else "the server"
        yield (
            f"Batches of {deployment.batch_tokens:,} tokens and {deployment.sequences:,} "
            f"sequences, from the defaults of {entry} on this card."
        )
    if deployment.extensible and settings.gpu_memory_utilization is None:
        yield f"{plan.engine} takes all free memory by default, less a margin."
    if request.card.used_bytes is None:
        yield f"A context of {format_size(plan.memory.context.bytes)} is assumed for this card."
    if startup.compile_bytes >= 16 * MiB:
        yield (
            f"A first start compiles, which adds {format_size(startup.compile_bytes)} to the peak; "
            "--compile-cache warm plans later starts."
        )
    if not startup.measured:
        weights = deployment.weights
        source = "the safetensors headers" if weights.checkpoint else "the config"
        form = weights.quantization.name if weights.quantization else deployment.dtype
        tower = ", with the vision tower" if deployment.model.tower else ""
        yield f"Weights ({form}) are counted from {source}{tower}."
        if weights.spare_head_bytes:
            yield (
                "The checkpoint's lm_head is taken to be a copy of its tied embedding. If it "
                f"differs, vLLM keeps it too: {format_size(weights.spare_head_bytes)} more in all."
            )
    if settings.kv_cache_dtype == "auto" and deployment.cache_dtype == "fp8":
        yield "The checkpoint's quantization config selects an fp8 cache."
    if settings.kv_cache_dtype not in ("auto", deployment.cache_dtype):
        yield f"vLLM ignores --kv-cache-dtype for {deployment.model.family_name}."
    if plan.cache.state_bytes:
        yield (
            f"Blocks hold {plan.cache.block_size:,} tokens, to match a recurrent state. Each "
            f"request takes {format_size(plan.cache.state_bytes)} of state, however short it is."
        )
    elif settings.block_size not in (None, plan.cache.block_size):
        yield f"{plan.engine} replaces --block-size with {plan.cache.block_size}."
    elif (
        not settings.block_size
        and settings.attention_backend == "auto"
        and deployment.model.has(LatentAttention)
    ):
        yield "Some latent-attention kernels pick a larger block; --block-size settles it."
    if settings.data_parallel_size > 1:
        yield f"The figures are for each of the {settings.data_parallel_size} replicas."
    if plan.fits and request.card.basis != "measured":
        yield from _instances(outcome)


def _instances(outcome: Outcome) -> Iterator[str]:
    """Each instance pays for a context, which its utilization does not cover."""
    memory = outcome.plan.memory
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


def warnings(outcome: Outcome) -> Iterator[str]:
    plan, request = outcome.plan, outcome.deployment.request
    card, engine = request.card, request.engine
    yield from request.files.warnings
    checkpoint, layer_count = request.files.checkpoint, len(outcome.deployment.model.layers)
    if checkpoint and not checkpoint.holds_layers(layer_count):
        yield (
            "Weights are counted from the config: the safetensors files lack some of its "
            f"{layer_count} layers."
        )
    if request.files.quantization and request.files.quantization.anonymous:
        yield (
            "The quantization config has no 'quant_method', so vLLM may not apply it; pass "
            f"--quantization modelopt --kv-cache-dtype {outcome.deployment.cache_dtype}."
        )
    if request.files.quantization and request.files.quantization.unknown:
        yield (
            f"Weights ({request.files.quantization.unknown}) are taken to load at their saved "
            f"size. Whether {engine.name} can load that format was not checked."
        )
    if outcome.deployment.cache_dtype.startswith("fp8") and not outcome.deployment.has_fp8_kernel:
        yield (
            f"{engine.name} will probably refuse an fp8 cache for this model on {card.info.name}: "
            "its kernels need compute capability 8.9. Plan with "
            f"--kv-cache-dtype {outcome.deployment.dtype}."
        )
    if not engine.aligns_all_stages and any(
        group.kind == "recurrent" and group.span for group in outcome.deployment.pool().groups
    ):
        yield (
            f"A pipeline stage has no attention layer, so {engine.name} gives its recurrent layers "
            "groups of their own, which can halve the blocks or worse; prefer fewer stages."
        )
    if card.info.platform != engine.platform and card.used_bytes is not None:
        yield f"These are {engine.name}'s rules for {engine.platform}, not this card's."
    if card.info.unified_memory:
        yield "This card shares the host's memory, so the estimates may be out by several GiB."
    if outcome.tightest.startup.measured:
        yield from _doubts_of_profile(outcome.tightest.startup.profile.labels, card.info.name)
    headroom = min((rank.memory.headroom for rank in outcome.ranks), key=lambda spare: spare.low)
    if plan.fits and headroom.bytes < 0:
        yield (
            f"{engine.name} reserves nothing for graphs, which may need "
            f"{format_size(-headroom.bytes)} more than is left; give the engine a smaller share "
            "or cache, or pass --enforce-eager."
        )
    elif plan.fits and headroom.low < 0:
        yield (
            f"The headroom of {format_size(headroom.bytes)} is less than the estimates' error, so "
            "start-up may run out of memory; give the engine a smaller share or cache."
        )
    elif plan.marginal:
        yield (
            "At the low end of the estimates the cache would not hold one request; "
            "--max-model-len -1 lets the engine take the longest that does fit."
        )


def _doubts_of_profile(labels: Mapping[str, str], card_name: str) -> Iterator[str]:
    if "model" not in labels:
        yield "The profile has no labels, so it was not checked against this model and batch."
    if labels.get("emulated") == "True":
        yield (
            "The profile comes from a fake device, so it lacks the non-torch memory that a real "
            "card's libraries take."
        )
    elif labels.get("device", card_name) != card_name:
        yield f"The profile comes from another card, {labels['device']}, whose kernels may differ."
    if labels.get("idle_tower") == "True":
        yield "The profile ran text only, so it lacks the vision tower's activations."
