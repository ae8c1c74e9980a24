"""The dtypes of activations, of the cache and of recurrent state."""

from typing import NamedTuple

from kvbudget import InputError, UnsupportedError
from kvbudget.cards import Card
from kvbudget.models import Model, Quantization
from kvbudget_vllm._quirks import quirks
from kvbudget_vllm._release import Release
from kvbudget_vllm._settings import Settings

ELEMENT_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}


class Dtypes(NamedTuple):
    model: str
    cache: str
    convolution: str
    state: str
    indexer: str = ""

    @property
    def element_bytes(self) -> int:
        return ELEMENT_BYTES[self.model]

    @property
    def quantized_cache(self) -> bool:
        return self.cache not in ELEMENT_BYTES


def choose_dtypes(
    model: Model,
    quantization: Quantization | None,
    settings: Settings,
    release: Release,
    card: Card,
) -> Dtypes:
    dtype = _model_dtype(model, settings.dtype, card)
    cache = settings.kv_cache_dtype
    if cache == "auto":
        cache = "fp8" if quantization and quantization.fp8_cache else dtype
    if quirks(model).ignores_cache_dtype:
        cache = dtype
    if cache not in ELEMENT_BYTES and not release.quantized_cache:
        raise UnsupportedError(f"a {cache} cache is not modelled for {release.name}")
    convolution = dtype if settings.mamba_cache_dtype == "auto" else settings.mamba_cache_dtype
    configured = model.config.text(quirks(model).state_dtype_field or "")
    states = (settings.mamba_ssm_cache_dtype, configured, convolution)
    return Dtypes(dtype, cache, convolution, next(each for each in states if each in ELEMENT_BYTES))


def _model_dtype(model: Model, chosen: str, card: Card) -> str:
    refused = {}
    if "bfloat16" not in card.features:
        refused["bfloat16"] = f"{card.name} has no bfloat16"
    if quirks(model).refuses_float16:
        refused["float16"] = f"vLLM refuses float16 for {model.family_name}"
    usable = [dtype for dtype in ELEMENT_BYTES if dtype not in refused]
    if chosen in refused:
        raise InputError(f"{refused[chosen]}; pass --dtype {usable[0]}")
    if chosen != "auto":
        return chosen
    return model.dtype if model.dtype in usable and model.dtype != "float32" else usable[0]
