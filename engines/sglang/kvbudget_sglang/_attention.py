"""The attention backend, and what follows from it: the page, the cache's dtype and the window."""

from typing import NamedTuple

from kvbudget import InputError
from kvbudget.models import Attention, Mamba2
from kvbudget_sglang._hardware import Hardware
from kvbudget_sglang._model import Loaded
from kvbudget_sglang._releases import Release
from kvbudget_sglang._settings import Settings
from kvbudget_sglang._variables import Variables

_LATENT_ON_TRTLLM = (
    "DeepseekV3ForCausalLM",
    "KimiK25ForConditionalGeneration",
    "KimiK3ForConditionalGeneration",
)
_GATED_DELTA = (
    "Qwen3NextForCausalLM",
    "Qwen3_5ForConditionalGeneration",
    "Qwen3_5MoeForConditionalGeneration",
)
_ALWAYS_WINDOWED = ("gpt_oss", "gemma4_text", "mimo_v2_flash")
# These count a window without the token that attends.
_EXCLUSIVE_WINDOWS = ("gemma2", "gemma3_text", "gemma4_text", "gpt_oss", "olmo3")
_ACCEPTED = {
    "gpt_oss": ("aiter", "fa3", "fa4", "triton", "trtllm_mha"),
    "llama4_text": ("aiter", "fa3", "triton", "trtllm_mha"),
}


class Kernels(NamedTuple):
    """``window`` is the length of windowed layers that have a pool of their own, or 0.

    ``packed_latents`` means FP8 latents with scales, beside rotary parts of 16 bits.
    ``chosen_page`` is the user's or the model's, before a backend insists on its own.
    """

    backend: str
    prefill: str
    decode: str
    page: int
    chosen_page: int
    cache_dtype: str
    window: int
    packed_latents: bool

    @property
    def element_bytes(self) -> int:
        return element_bytes(self.cache_dtype)


class Choice(NamedTuple):
    """What the choice of kernels depends on."""

    release: Release
    hardware: Hardware
    loaded: Loaded
    settings: Settings
    variables: Variables

    @property
    def family(self) -> str:
        return self.loaded.model.family_name

    @property
    def head_sizes(self) -> set[tuple[int, int]]:
        parts = self.loaded.model.parts
        return {(p.head_dim, p.value_dim) for p in parts if isinstance(p, Attention)}


def element_bytes(dtype: str) -> int:
    return 1 if dtype.startswith("fp8") else 4 if dtype == "float32" else 2


def choose_kernels(choice: Choice, model_dtype: str) -> Kernels:
    settings = choice.settings
    backend, chosen_page = _for_the_model(choice)
    prefill, decode = settings.prefill_attention_backend, settings.decode_attention_backend
    backend = prefill if prefill and prefill == decode else backend or _usual(choice)
    first_choice = {prefill or backend, decode or backend}
    page = _page(choice, chosen_page, backend)
    if backend == "fa3" and settings.kv_cache_dtype == "fp8_e5m2":
        backend = "triton"
    prefill, decode = prefill or backend, decode or backend
    _check(choice, first_choice)
    cache_dtype = _cache_dtype(choice, model_dtype)
    return Kernels(
        backend=backend,
        prefill=prefill,
        decode=decode,
        page=page,
        chosen_page=chosen_page or 1,
        cache_dtype=cache_dtype,
        window=_window(choice, first_choice),
        packed_latents=choice.loaded.sparse and _packs_latents(choice, cache_dtype),
    )


def _usual(choice: Choice) -> str:
    hardware, settings = choice.hardware, choice.settings
    if choice.loaded.latent:
        if hardware.amd:
            heads = choice.loaded.model.config.size("num_key_value_heads", 1) // settings.tp_size
            return "aiter" if heads in (16, 128) else "triton"
        return "fa3" if hardware.hopper else "flashinfer" if hardware.sm100 else "triton"
    branches, algorithm = settings.speculative_eagle_topk, settings.speculative_algorithm
    chain = branches is None or (branches == 1 and settings.page_size in (None, 1))
    if hardware.hopper and chain:
        return "fa3"
    sizes, checked = choice.head_sizes, choice.release.checks_head_sizes
    if hardware.sm100 and chain and (algorithm in (None, "dflash") or branches):
        if any(key != value for key, value in sizes):
            return "fa4"
        if not checked or all(key in (64, 128, 256, 512) for key, _ in sizes):
            return "trtllm_mha"
        return "fa4" if all(key <= 128 and key % 8 == 0 for key, _ in sizes) else "triton"
    if hardware.amd:
        return "aiter"
    sinks = choice.family == "gpt_oss" or choice.loaded.model.config.get(
        "add_swa_attention_sink_bias"
    )
    odd = checked and any(key % 64 or value % 64 for key, value in sizes)
    return "triton" if sinks or odd else "flashinfer"


def _for_the_model(choice: Choice) -> tuple[str | None, int | None]:
    """The backend and the page once the model's own defaults are in. None leaves either open."""
    hardware, loaded, settings = choice.hardware, choice.loaded, choice.settings
    given, page, family = settings.attention_backend, settings.page_size, choice.family
    if loaded.compressed:
        return "dsv4", 256
    unset = not (given or settings.prefill_attention_backend or settings.decode_attention_backend)
    if loaded.sparse:
        return "dsa" if unset else given, 1 if hardware.amd and not choice.variables.aiter else 64
    if loaded.block_sparse:
        return _for_minimax(choice, unset)
    by_card = "trtllm_mha" if hardware.sm100 else "fa3" if hardware.hopper else "triton"
    if (family == "gpt_oss" and unset) or (family == "llama4_text" and not given):
        return "aiter" if hardware.amd else by_card, page
    if family == "gemma4_text" and not given:
        return "trtllm_mha" if hardware.sm100 else "triton", page
    if loaded.architecture == "Olmo2ForCausalLM" and not given:
        on_fa3 = hardware.generation in choice.release.olmo2_on_fa3
        return "fa3" if on_fa3 else by_card, page
    if family == "nemotron_h" and hardware.blackwell and unset:
        if not settings.speculative_algorithm:
            return "trtllm_mha" if hardware.sm100 else None, page
        chain = hardware.sm100 and settings.speculative_eagle_topk in (None, 1)
        return ("trtllm_mha", page or 64) if chain else ("triton", page)
    return _on_sm100(choice, unset) if hardware.sm100 and not given else (given, page)


def _on_sm100(choice: Choice, unset: bool) -> tuple[str | None, int | None]:
    loaded, settings = choice.loaded, choice.settings
    page = settings.page_size
    if loaded.architecture in _GATED_DELTA:
        # Pages above one token need the extra buffer, unless no prefixes are kept.
        paged = settings.mamba_radix_cache_strategy.startswith("extra_buffer")
        paged = paged or settings.disable_radix_cache or bool(settings.speculative_algorithm)
        return ("trtllm_mha", 64) if paged and _usual(choice) == "trtllm_mha" else ("triton", 1)
    if choice.family == "granitemoehybrid" and loaded.model.has(Mamba2):
        return "flashinfer", page
    if unset and loaded.architecture in _LATENT_ON_TRTLLM:
        return "trtllm_mla", page
    return "fa4" if unset and choice.family == "mimo_v2_flash" else None, page


def _for_minimax(choice: Choice, unset: bool) -> tuple[str | None, int | None]:
    """Where the kernels are paged, a page is one of its sparse blocks."""
    hardware, settings = choice.hardware, choice.settings
    backend = settings.attention_backend
    paged: tuple[str, ...] = ()
    if hardware.amd:
        return "triton" if unset else backend, settings.page_size
    if hardware.sm100:
        usual = "trtllm_mha" if settings.kv_cache_dtype == "fp8_e4m3" else "fa4"
        backend, paged = usual if unset else backend, ("fa4", "trtllm_mha")
    elif hardware.hopper:
        backend, paged = "fa3" if unset else backend, ("fa3",)
    return backend, settings.page_size or (128 if backend in paged else None)


def _page(choice: Choice, page: int | None, backend: str) -> int:
    settings = choice.settings
    decoding = {backend, settings.decode_attention_backend}
    named = decoding | {settings.prefill_attention_backend}
    if "flashmla" in decoding:
        page = 64
    if ("trtllm_mla" in decoding or "cutedsl_mla" in named) and page not in (32, 64):
        page = 64
    if "trtllm_mha" in named and page not in (16, 32, 64, 128):
        page = 64
    chain = (settings.speculative_eagle_topk or 0) <= 1
    if "fa4" in named and choice.hardware.sm100 and chain and not choice.loaded.latent:
        page = 128
    return page or 1


def _check(choice: Choice, backends: set[str]) -> None:
    hardware = choice.hardware
    if choice.settings.enable_deepseek_v4_fp4_indexer and not (
        hardware.blackwell or hardware.gfx950
    ):
        raise InputError("--enable-deepseek-v4-fp4-indexer needs a Blackwell or gfx950 card")
    accepted = (_ACCEPTED | {"gemma4_text": choice.release.gemma4_backends}).get(choice.family)
    for backend in sorted(backends):
        if accepted and backend not in accepted:
            raise InputError(f"this model's --attention-backend is one of {', '.join(accepted)}")
        if backend == "flashinfer" and choice.loaded.architecture == "Olmo2ForCausalLM":
            raise InputError("SGLang does not run OLMo 2 on flashinfer; drop --attention-backend")
        if backend == "trtllm_mla" and not hardware.blackwell:
            raise InputError("--attention-backend trtllm_mla needs a Blackwell card")
        if backend == "trtllm_mha" and hardware.generation < 9:
            raise InputError("--attention-backend trtllm_mha needs a Hopper or Blackwell card")
        if backend == "trtllm_mla" and choice.settings.kv_cache_dtype == "fp8_e5m2":
            raise InputError("trtllm_mla has no fp8_e5m2 cache; give --kv-cache-dtype fp8_e4m3")


def missing_kernels(kernels: Kernels, hardware: Hardware, loaded: Loaded) -> str | None:
    """SGLang makes its backends, and so finds this out, only after it has sized the pools."""
    latent = loaded.latent or loaded.compressed
    for backend in kernels.prefill, kernels.decode:
        if backend in ("aiter", "wave") and not hardware.amd:
            return f"The {backend} attention backend needs an AMD card."
        if backend == "fa3" and hardware.generation not in ((9,) if latent else (8, 9)):
            return "The fa3 attention backend needs Hopper, or Ampere or Ada without latents."
        if backend in ("flashmla", "trtllm_mla", "cutedsl_mla") and not latent:
            return f"The {backend} attention backend needs a model with latent attention."
        if backend == "trtllm_mha" and latent:
            return "The trtllm_mha attention backend needs a model without latent attention."
    return None


def _cache_dtype(choice: Choice, model_dtype: str) -> str:
    loaded, hardware, settings = choice.loaded, choice.hardware, choice.settings
    given = settings.kv_cache_dtype
    if given == "fp8_e5m2" and (loaded.sparse or loaded.compressed):
        raise InputError("this model has no fp8_e5m2 cache; give --kv-cache-dtype fp8_e4m3")
    if given == "bf16" and loaded.compressed:
        raise InputError("for DeepSeek-V4, SGLang takes --kv-cache-dtype bfloat16 and not bf16")
    if given != "auto":
        return "bfloat16" if given == "bf16" else given
    if loaded.sparse:
        backends = {settings.dsa_prefill_backend, settings.dsa_decode_backend}
        on_amd = choice.release.sparse_fp8_on_gfx950 and hardware.gfx950 and choice.variables.aiter
        on_amd = on_amd and backends <= {None, "tilelang", "triton"}
        return "fp8_e4m3" if hardware.blackwell or on_amd else "bfloat16"
    return "fp8_e4m3" if loaded.asks_for_fp8_cache or loaded.compressed else model_dtype


def _packs_latents(choice: Choice, cache_dtype: str) -> bool:
    """FlashMLA's FP8 layout. TensorRT-LLM's, TileLang's and AMD's kernels read plain FP8."""
    hardware, settings = choice.hardware, choice.settings
    usual = "trtllm" if hardware.blackwell else "flashmla_kv"
    if hardware.amd:
        usual = "triton"
    elif hardware.generation == 12 and choice.family == "glm_moe_dsa":
        usual = "flashinfer_sparse_mla"
    prefill, decode = settings.dsa_prefill_backend or usual, settings.dsa_decode_backend or usual
    if not hardware.amd and "triton" in (prefill, decode):
        raise InputError("the triton backend for sparse attention is for AMD cards")
    if cache_dtype != "fp8_e4m3":
        return False
    if hardware.amd:
        return not {prefill, decode} & {"aiter", "tilelang", "triton", "trtllm"}
    if (prefill == "tilelang") != (decode == "tilelang"):
        raise InputError("with an FP8 cache, tilelang must serve both prefills and decoding")
    serving = {"prefill": (prefill,), "decode": (decode,)}
    used = serving.get(settings.disaggregation_mode, (prefill, decode))
    return "trtllm" not in used and prefill != "tilelang"


def _window(choice: Choice, backends: set[str]) -> int:
    loaded, family = choice.loaded, choice.family
    if loaded.compressed:
        if choice.settings.disable_hybrid_swa_memory:
            raise InputError("DeepSeek-V4 needs its window pool; drop --disable-hybrid-swa-memory")
        return loaded.model.config.size("sliding_window")
    parts = [part for part in loaded.attention if isinstance(part, Attention)]
    span = max((part.span for part in parts if part.kind != "full"), default=0)
    if choice.settings.disable_hybrid_swa_memory or not span:
        return 0
    if family not in _ALWAYS_WINDOWED and loaded.model.wrapper != "llama4":
        mixed = {part.kind for part in parts} == {"full", "sliding"}
        whole = {"aiter", "flex_attention", "wave", *["fa3"] * (family == "gemma3_text")}
        if not (choice.release.windows_by_layer_types and mixed) or backends & whole:
            return 0
    return span - (family in _EXCLUSIVE_WINDOWS)
