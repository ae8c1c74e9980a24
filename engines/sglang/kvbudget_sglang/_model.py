"""A model as SGLang reads it."""

import json
from collections.abc import Sequence
from typing import NamedTuple

import attrs

from kvbudget import InputError, UnsupportedError
from kvbudget.models import (
    Attention,
    CompressedAttention,
    Config,
    Format,
    Indexer,
    LatentAttention,
    Location,
    Model,
    ModelFiles,
    Quantization,
    read_files,
    read_model,
)
from kvbudget.planning import Request
from kvbudget_sglang._hardware import Hardware
from kvbudget_sglang._releases import Release
from kvbudget_sglang._settings import Settings

_LENGTHS = (
    *("max_sequence_length", "seq_length", "max_seq_len", "model_max_length"),
    "max_position_embeddings",
)
_TEXT_ONLY_BY_DEFAULT = ("gemma3", "llama4")
_ONLINE_FP8 = Quantization(name="fp8", default=Format(8))

AnyAttention = Attention | LatentAttention


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Loaded:
    """``attention`` has each layer's, or None. ``longest`` is the config's context."""

    files: ModelFiles
    model: Model
    quantization: Quantization | None
    attention: tuple[AnyAttention | None, ...]
    longest: int

    @property
    def architecture(self) -> str:
        return self.model.architecture or ""

    @property
    def asks_for_fp8_cache(self) -> bool:
        """For FP8 weights, SGLang does not read a scheme that early ModelOpt gave as a name."""
        fields = Config(self.files.config).section("quantization_config")
        named = fields.text("kv_cache_quant_algo").upper() == "FP8"
        if named or not (self.quantization and self.quantization.fp8_cache):
            return named
        early = isinstance(fields.get("kv_cache_scheme"), str)
        return not (early and self.quantization.name == "modelopt FP8")

    @property
    def compressed(self) -> bool:
        """Whether it is DeepSeek-V4, whose caches keep one entry for several tokens."""
        return self.model.has(CompressedAttention)

    @property
    def latent(self) -> bool:
        return self.model.has(LatentAttention) and not self.compressed

    @property
    def sparse(self) -> bool:
        """Whether it has DeepSeek's sparse attention, which chooses latents by an index."""
        return self.latent and self.model.has(Indexer)

    @property
    def block_sparse(self) -> bool:
        """Whether it has MiniMax's sparse attention, which chooses blocks of keys and values."""
        return self.model.has(Indexer) and not self.model.has(LatentAttention)


class Vision(NamedTuple):
    """Whether the server takes images, and whether it loads the tower."""

    multimodal: bool
    loads_tower: bool


def load(request: Request, settings: Settings) -> Loaded:
    saved_as = "mistral" if settings.load_format == "mistral" else "auto"
    location = Location(request.model, settings.revision, saved_as, saved_as)
    files = request.reuse(read_files, location)
    overrides = json.dumps(dict(settings.json_model_override_args or {}))
    return request.reuse(read, files, overrides, settings.quantization)


def read(files: ModelFiles, overrides: str = "{}", method: str | None = None) -> Loaded:
    files = files.overridden(json.loads(overrides))
    model = read_model(files.config)
    quantization = files.quantization
    if method and not quantization:
        if method not in ("fp8", "w8a8_fp8"):
            raise UnsupportedError(
                f"--quantization {method} of an unquantized checkpoint is not modelled; plan the "
                "quantized checkpoint, or with fp8"
            )
        quantization = _ONLINE_FP8
        files = attrs.evolve(files, checkpoint=None)
    return Loaded(
        files=files,
        model=model,
        quantization=quantization,
        attention=attention_by_layer(model),
        longest=_longest(model.config, nested=model.family_name == "gemma3_text"),
    )


def attention_by_layer(model: Model) -> tuple[AnyAttention | None, ...]:
    return tuple(
        next((part for part in layer if isinstance(part, AnyAttention)), None)
        for layer in model.layers
    )


def _longest(config: Config, *, nested: bool) -> int:
    """A rotary factor stretches the context, unless the config has already counted it."""
    length = config.size(next(filter(config.get, _LENGTHS), _LENGTHS[-1]))
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    kind = rope.text("rope_type") or rope.text("type")
    # transformers fills in the original length for these kinds, and nests Gemma 3's by layer type.
    counted = kind in ("llama3", "longrope", "yarn") or nested
    if counted or "original_max_position_embeddings" in rope.fields:
        return length
    return max(1, int(length * rope.number("factor", 1)))


def check_quantization(
    loaded: Loaded, settings: Settings, hardware: Hardware, release: Release
) -> None:
    if not (quantization := loaded.quantization):
        return
    if quantization.method == "fbgemm-fp8":
        raise InputError("SGLang does not load FBGEMM's FP8; plan another FP8 checkpoint")
    name = quantization.name
    converted = settings.quantization in ("petit_nvfp4", "quark_mxfp4")
    on_gfx950 = hardware.gfx950 and name in release.formats_on_gfx950
    if hardware.amd and name.startswith(("modelopt", "mxfp4")) and not (converted or on_gfx950):
        raise InputError(
            f"SGLang does not load {name} weights on this card; plan another checkpoint"
        )


def context_length(loaded: Loaded, settings: Settings, *, may_exceed: bool) -> int:
    length = settings.context_length or loaded.longest
    if length > loaded.longest and not may_exceed:
        raise InputError(
            f"--context-length {length:,} is above the model's {loaded.longest:,}; lower it, or "
            "set SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN=1"
        )
    return length


def model_dtype(loaded: Loaded, settings: Settings) -> str:
    """A float32 checkpoint, or one that names no dtype, is narrowed to 16 bits."""
    model, quantization = loaded.model, loaded.quantization
    if quantization and quantization.name == "mxfp4" and model.family_name == "gpt_oss":
        return "bfloat16"
    if settings.dtype != "auto":
        return settings.dtype
    if model.dtype in ("bfloat16", "float16"):
        return model.dtype
    return "bfloat16" if model.family_name.startswith("gemma") else "float16"


def vision(loaded: Loaded, settings: Settings, text_only_forms: Sequence[str]) -> Vision:
    wrapper = loaded.model.wrapper
    if settings.language_model_only and not (wrapper in text_only_forms or loaded.compressed):
        raise InputError("SGLang has no --language-model-only for this model; leave it out")
    if (
        not wrapper
        or settings.language_model_only
        or loaded.files.config.get("language_model_only")
    ):
        return Vision(multimodal=False, loads_tower=False)
    wanted = settings.enable_multimodal
    multimodal = wrapper not in _TEXT_ONLY_BY_DEFAULT if wanted is None else wanted
    return Vision(multimodal, loads_tower=multimodal or wrapper != "llama4")
