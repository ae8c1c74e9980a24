"""The environment variables that a plan models, and the refusal of others that move memory."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import attrs

from kvbudget import InputError, MiB, UnsupportedError
from kvbudget.planning.toolkit import setting
from kvbudget_vllm._options import Option, Options


def _number(text: str) -> int:
    if not re.fullmatch(r"\s*\d{1,15}\s*", text):
        raise InputError("must be a whole number")
    return int(text)


def _switch(text: str) -> bool:
    return bool(_number(text))


def _one(text: str) -> bool:
    return text == "1"


def _word(text: str) -> bool:
    return text.strip().lower() in ("1", "true")


@attrs.frozen(kw_only=True, repr=False, eq=False)
class Variables:
    """Each field is a variable's name in lower case, and is read as vLLM reads it."""

    vllm_pp_layer_partition: str = setting(str, "the layers of each stage", "")
    vllm_allow_long_max_model_len: bool = setting(_word, "exceed the model's limit", False)
    vllm_mla_disable: bool = setting(_switch, "cache whole keys and values", False)
    vllm_allow_chunked_local_attn_with_hybrid_kv_cache: bool = setting(
        _switch, "free the blocks behind a chunk", True
    )
    vllm_memory_profiler_estimate_cudagraphs: bool = setting(_switch, "reserve for graphs", True)
    vllm_flashinfer_workspace_buffer_size: int = setting(_number, "in bytes", 394 * MiB)
    vllm_use_flashinfer_sampler: bool = setting(_switch, "it takes more than Triton's", True)
    vllm_use_breakable_cudagraph: bool | None = setting(_switch, "graphs without compiling")
    vllm_use_aot_compile: bool | None = setting(_one, "compile before the profile run")
    vllm_disable_compile_cache: bool = setting(_switch, "compile at every start", False)
    vllm_rocm_use_aiter: bool = setting(_word, "AMD's own kernels", False)
    vllm_rocm_use_aiter_mha: bool = setting(_word, "those for attention", True)
    vllm_rocm_use_aiter_mla: bool = setting(_word, "those for latent attention", True)
    vllm_rocm_quick_reduce_quantization: str = setting(str, "turns quick all-reduce on", "NONE")
    vllm_rocm_quick_reduce_max_size_bytes_mb: int | None = setting(_number, "half its buffer")
    vllm_deepep_buffer_size_mb: int = setting(_number, "each of DeepEP's buffers", 1024)
    vllm_dcp_q_replicate: bool = setting(_switch, "as --dcp-q-replicate", False)
    vllm_weight_offloading_disable_uva: bool = setting(_switch, "copy layers back to run", False)
    ascend_launch_blocking: bool = setting(_one, "run each operator to its end", False)
    hccl_buffsize: int | None = setting(_number, "half a communicator's buffers, in MiB")


_READERS = {field.name.upper(): field.metadata["read"] for field in attrs.fields(Variables)}
MODELLED = frozenset(_READERS)


@functools.cache
def _unmodelled(table: Options) -> dict[str, Option]:
    return table.unmodelled(MODELLED)


def read_variables(environment: Mapping[str, str], table: Options, platform: str) -> Variables:
    """Values are never shown, since a variable may hold a secret."""
    values: dict[str, Any] = {}
    for name in filter(table.has, environment):
        if platform != "rocm" and name.startswith("VLLM_ROCM_"):
            continue
        if name in _READERS:
            try:
                values[name.lower()] = _READERS[name](environment[name])
            except InputError as error:
                raise InputError(f"{name} {error}; change or unset it") from None
        else:
            _check_harmless(name, environment, _unmodelled(table)[name])
    return Variables(**values)


def _check_harmless(name: str, environment: Mapping[str, str], option: Option) -> None:
    """A manifest may leave a value to the cluster, so one that cannot matter is not read."""
    neutral = f"|{option.neutral or ''}"
    if option.feature and not re.fullmatch(neutral, environment[name].strip(), re.I | re.DOTALL):
        raise UnsupportedError(
            f"this value of {name} is for {option.feature}, whose memory is not modelled"
        )


def unread_variables(environment: Mapping[str, str], table: Options) -> list[str]:
    """Those that look like vLLM's, but that this release does not read."""
    ours = (name for name in environment if re.fullmatch(r"VLLM_\w{1,80}", name))
    return sorted(name for name in ours if not table.has(name))
