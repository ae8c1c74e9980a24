"""The context length and the batch, with vLLM's defaults."""

from typing import NamedTuple

from kvbudget import GiB, InputError
from kvbudget.cards import Card
from kvbudget.models import Model
from kvbudget_vllm._hardware import cuda_generation
from kvbudget_vllm._quirks import attends_within_images, has_layers, largest_item_tokens, quirks
from kvbudget_vllm._settings import Settings
from kvbudget_vllm._variables import Variables

_LENGTH_FIELDS = (
    *("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "seq_len"),
    *("max_target_positions", "max_sequence_length", "max_seq_length"),
)
# These kinds of scaling are already included in max_position_embeddings.
_SCALING_INCLUDED = ("su", "longrope", "llama3", "proportional")
_YARN = ("yarn", "deepseek_yarn", "deepseek_llama_scaling")


class Context(NamedTuple):
    """The length that is served, and the longest that could be."""

    length: int
    longest: int


class Batch(NamedTuple):
    tokens: int
    sequences: int


def defaults_by_memory(card: Card, offline: bool) -> tuple[int, int]:
    if card.total_bytes >= 160 * GiB:
        return 16384, 1024
    slow = "a100" in card.name.lower() or cuda_generation(card) == (12, 1)
    if card.total_bytes >= 70 * GiB and not slow:
        return 16384 if offline else 8192, 1024
    return smallest_defaults(card, offline)


def smallest_defaults(card: Card, offline: bool) -> tuple[int, int]:
    return 8192 if offline else 2048, 256


def one_batch_a_stage(settings: Settings) -> int:
    """The batches in flight under the older model runner, which overlaps only on one stage."""
    return max(settings.pipeline_parallel_size, 1 + settings.async_scheduling)


def overlapped_batches(settings: Settings) -> int:
    overlapped = settings.async_scheduling_depth - 1 if settings.async_scheduling else 0
    return settings.pipeline_parallel_size + overlapped


def choose_context(
    model: Model, settings: Settings, variables: Variables, *, yarn_extends: bool
) -> Context:
    """``model`` is as configured, since its window caps the context once windows are disabled."""
    window = None
    if settings.disable_sliding_window and has_layers(model, "sliding"):
        window = model.config.optional_size("sliding_window")
    usual, longest = _lengths(model, window and window - quirks(model).window_extra, yarn_extends)
    chosen = settings.max_model_len
    if chosen is None or chosen == -1:
        return Context(usual, longest)
    if chosen > longest and not variables.vllm_allow_long_max_model_len:
        raise InputError(
            f"--max-model-len {chosen} is above the model's limit of {longest}; "
            "lower it, or raise max_position_embeddings with --hf-overrides"
        )
    return Context(chosen, max(chosen, longest))


def model_limit(model: Model) -> int:
    return _lengths(model, None, yarn_extends=False)[0]


def _lengths(model: Model, window: int | None, yarn_extends: bool) -> tuple[int, int]:
    config = model.config
    length = config.optional_size("model_max_length") or min(
        config.size(key) for key in _LENGTH_FIELDS if config.get(key) is not None
    )
    length = min(length, window or length)
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    kind = rope.text("rope_type") or rope.text("type")
    included = _SCALING_INCLUDED + _YARN * (not yarn_extends)
    if kind not in included and model.family_name != "gemma3_text":
        if kind == "yarn":
            length = rope.size("original_max_position_embeddings", length)
        length = config.checked_size("rope_scaling", int(length * rope.number("factor", 1)))
    if kind in ("longrope", "su"):
        return config.size("original_max_position_embeddings", length), length
    return length, length


def choose_batch(model: Model, settings: Settings, length: int, defaults: tuple[int, int]) -> Batch:
    tokens, sequences = defaults
    if settings.performance_mode == "throughput":
        tokens, sequences = 2 * tokens, 2 * sequences
    if not settings.enable_chunked_prefill:
        tokens = max(tokens, length)
    if attends_within_images(model):
        tokens = max(tokens, largest_item_tokens(model, settings))
    sequences = settings.max_num_seqs or sequences
    tokens = settings.max_num_batched_tokens or min(tokens, sequences * length)
    sequences = settings.max_num_seqs or min(sequences, tokens)
    if tokens < sequences:
        raise InputError(
            f"--max-num-seqs {sequences} is above the {tokens} batched tokens; "
            "lower it, or raise --max-num-batched-tokens"
        )
    if tokens < length and not settings.enable_chunked_prefill:
        raise InputError(
            f"without chunked prefill a batch must hold a request of {length} tokens; "
            "raise --max-num-batched-tokens, or lower --max-model-len"
        )
    return Batch(tokens, sequences)
