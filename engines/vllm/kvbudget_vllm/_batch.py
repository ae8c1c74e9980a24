"""The context length and the batch, with vLLM's defaults."""

from collections.abc import Mapping
from typing import NamedTuple

from kvbudget import GiB, InputError
from kvbudget.cards import Card
from kvbudget.models import Model
from kvbudget_vllm._hardware import cuda_generation
from kvbudget_vllm._quirks import has_windows, quirks, tower_quirks
from kvbudget_vllm._settings import Settings

_LENGTH_FIELDS = ("max_position_embeddings", "max_seq_len", "seq_length", "max_sequence_length")
# These kinds of scaling are already included in max_position_embeddings.
_SCALING_INCLUDED = ("su", "longrope", "llama3", "yarn", "deepseek_yarn", "deepseek_llama_scaling")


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


def choose_context(model: Model, settings: Settings, environment: Mapping[str, str]) -> Context:
    """``model`` is as configured, since its window caps the context once windows are disabled."""
    usual, longest = _lengths(model)
    if settings.disable_sliding_window and has_windows(model):
        window = model.config.size("sliding_window", longest) - quirks(model).window_extra
        usual, longest = min(usual, window), min(longest, window)
    chosen = settings.max_model_len
    if chosen is None or chosen == -1:
        return Context(usual, longest)
    allowed = environment.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "").lower() in ("1", "true")
    if chosen > longest and not allowed:
        raise InputError(
            f"--max-model-len {chosen} is above the model's limit of {longest}; "
            "lower it, or raise max_position_embeddings with --hf-overrides"
        )
    return Context(chosen, max(chosen, longest))


def _lengths(model: Model) -> tuple[int, int]:
    config = model.config
    length = config.optional_size("model_max_length") or min(
        config.size(key) for key in _LENGTH_FIELDS if config.get(key) is not None
    )
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    kind = rope.text("rope_type") or rope.text("type")
    if kind not in _SCALING_INCLUDED and model.family_name != "gemma3_text":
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
    if model.tower and tower_quirks(model).unsplit_items:
        tokens = max(tokens, model.tower.item_tokens)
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
