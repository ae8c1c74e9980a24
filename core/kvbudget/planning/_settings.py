"""The engine settings that a plan models, under vLLM's names, as values or as typed flags."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from kvbudget import rules
from kvbudget._errors import InputError, UnsupportedError
from kvbudget._units import checked_bytes, parse_size

Reader = Callable[[Any], Any]

_MOST_TOKENS = 1 << 27
_MOST_RANKS = 4096


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_args(changes: Mapping[str, object]) -> tuple[str, ...]:
    """Write settings as the flags that vLLM takes."""
    args: list[str] = []
    for name, value in changes.items():
        if isinstance(value, bool):
            args.append(flag(name if value else f"no_{name}"))
        else:
            args += [flag(name), str(value)]
    return tuple(args)


def _count(most: int) -> Reader:
    def read(value: Any) -> int:
        if isinstance(value, str) and re.fullmatch(r"[\d_]{1,12}(\.\d+)?[kKmM]?", value.strip()):
            value = parse_size(value)  # As in vLLM, 32k is 32,000 and 32K is 32,768.
        if type(value) is not int or not 1 <= value <= most:
            raise InputError(f"must be a whole number from 1 to {most:,}, not {value!r}")
        return value

    return read


def _length(value: Any) -> int:
    return -1 if str(value).strip().lower() in ("-1", "auto") else int(_count(_MOST_TOKENS)(value))


def _size(value: Any) -> int:
    return checked_bytes(parse_size(value) if isinstance(value, str) else value, "it", least=1)


def _utilization(value: Any) -> float:
    try:
        share = float(value) if isinstance(value, str) else value
    except ValueError:
        raise InputError(f"must be a fraction such as 0.9, not {value!r}") from None
    rules.requested(0, share)
    return float(share)


def read_switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"must be True or False, not {value!r}")
    return value


def _choice(*choices: str, **synonyms: str) -> Reader:
    def read(value: Any) -> str:
        name = str(value).strip().lower()
        if name not in (*choices, *synonyms):
            raise UnsupportedError(f"{value!r} is not modelled; choose from {', '.join(choices)}")
        return synonyms.get(name, name)

    return read


def read_object(value: Any) -> dict[str, Any]:
    try:
        fields = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, Mapping):
        raise InputError(f"must be a JSON object, in single quotes in a shell, not {value!r:.60}")
    return dict(fields)


def _setting(read: Reader, summary: str, default: Any = None) -> Any:
    return attrs.field(default=default, metadata={"read": read, "summary": summary})


@attrs.frozen(kw_only=True, repr=False, eq=False)
class Settings:
    """What the user chose. None leaves a setting to the engine."""

    max_model_len: int | None = _setting(_length, "context length; -1 takes the longest that fits")
    tensor_parallel_size: int = _setting(_count(_MOST_RANKS), "cards that split each layer", 1)
    pipeline_parallel_size: int = _setting(_count(_MOST_RANKS), "pipeline stages", 1)
    data_parallel_size: int = _setting(_count(_MOST_RANKS), "replicas of a dense model", 1)
    enable_expert_parallel: bool = _setting(read_switch, "give each rank whole experts", False)
    gpu_memory_utilization: float | None = _setting(_utilization, "this engine's share of a card")
    kv_cache_memory_bytes: int | None = _setting(_size, "the cache's size on each rank")
    num_gpu_blocks_override: int | None = _setting(_count(1 << 32), "the cache's size in blocks")
    kv_tokens: int | None = _setting(_count(1 << 32), "size the cache for N tokens (not vLLM's)")
    max_num_seqs: int | None = _setting(_count(1 << 20), "requests in a batch")
    max_num_batched_tokens: int | None = _setting(_count(_MOST_TOKENS), "tokens in a batch")
    dtype: str = _setting(
        _choice("auto", "bfloat16", "float16", "float32", half="float16", float="float32"),
        "the dtype of unquantized weights and of activations",
        "auto",
    )
    kv_cache_dtype: str = _setting(
        _choice(
            *("auto", "bfloat16", "float16", "fp8", "fp8_e4m3", "fp8_e5m2"),
            *("fp8_per_token_head", "int8_per_token_head"),
        ),
        "the dtype of the cache",
        "auto",
    )
    quantization: str | None = _setting(str, "fp8 quantizes an unquantized checkpoint on loading")
    block_size: int | None = _setting(_count(1 << 20), "tokens in a block")
    enforce_eager: bool = _setting(read_switch, "no compilation and no graphs", False)
    max_cudagraph_capture_size: int | None = _setting(_count(1 << 16), "tokens in a graph")
    optimization_level: str = _setting(
        _choice("0", "1", "2", "3"), "0 neither compiles nor captures; 1 has no full graphs", "2"
    )
    compilation_config: Mapping[str, Any] | None = _setting(
        read_object, "its mode, and its fields on graphs, are read"
    )
    enable_prefix_caching: bool = _setting(read_switch, "on by default", True)
    enable_chunked_prefill: bool = _setting(read_switch, "on by default", True)
    async_scheduling: bool = _setting(read_switch, "on by default", True)
    async_scheduling_depth: int = _setting(_count(64), "batches in flight", 2)
    enable_extensible_kv_cache: bool | None = _setting(read_switch, "size the cache after warm-up")
    disable_hybrid_kv_cache_manager: bool = _setting(read_switch, "free no window blocks", False)
    disable_sliding_window: bool = _setting(read_switch, "cap the context at the window", False)
    mamba_cache_dtype: str = _setting(
        _choice("auto", "bfloat16", "float16", "float32"), "the dtype of recurrent state", "auto"
    )
    mamba_ssm_cache_dtype: str = _setting(
        _choice("auto", "bfloat16", "float16", "float32"), "the same, convolution apart", "auto"
    )
    performance_mode: str = _setting(
        _choice("balanced", "interactivity", "throughput"), "scales batch defaults", "balanced"
    )
    attention_backend: str = _setting(
        _choice(
            *("auto", "flash_attn", "flashinfer", "triton_attn"),
            *("cutlass_mla", "flash_attn_mla", "flashinfer_mla", "flashmla", "triton_mla"),
        ),
        "the attention kernels",
        "auto",
    )
    language_model_only: bool = _setting(read_switch, "leave out the vision tower", False)
    limit_mm_per_prompt: Mapping[str, Any] | None = _setting(
        read_object, "all zero means text only"
    )
    mm_encoder_tp_mode: str = _setting(
        _choice("weights", "data"), "data puts the whole tower on each rank", "weights"
    )
    skip_mm_profiling: bool = _setting(read_switch, "profile without the vision tower", False)
    hf_overrides: Mapping[str, Any] | None = _setting(read_object, "fields to change in the config")
    revision: str | None = _setting(str, "a branch, tag or commit on the Hub")

    def accepts(self, modality: str) -> bool:
        limit = (self.limit_mm_per_prompt or {}).get(modality)
        count = limit.get("count") if isinstance(limit, dict) else limit
        return not self.language_model_only and count != 0


def read_settings(given: Mapping[str, Any]) -> Settings:
    """Check each setting, naming its flag in any error."""
    fields = attrs.fields_dict(Settings)
    values = {}
    for name, value in given.items():
        if name not in fields:
            raise UnsupportedError(f"the setting {name!r} is not modelled; see docs/planning.md")
        try:
            if value is not None:
                values[name] = fields[name].metadata["read"](value)
        except (InputError, UnsupportedError) as error:
            raise type(error)(f"{flag(name)}: {error}") from None
    return Settings(**values)
