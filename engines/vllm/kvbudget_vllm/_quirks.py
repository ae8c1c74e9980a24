"""Where vLLM's own model classes depart from what a family's config says."""

from typing import Literal, NamedTuple

from kvbudget.models import Attention, Kind, Model
from kvbudget_vllm._settings import Settings


class Quirks(NamedTuple):
    """The first five are of vLLM's own class for the family, and the rest of any class.

    ``ties`` ties or unties the embeddings whatever the config says, and ``ignores`` lists fields
    that the class does not read. With ``derives_head_size`` it may divide the hidden size instead
    of reading ``head_dim``. ``window_extra`` is added to the window, and ``some_windows`` says what
    becomes of a window on only some layers. With ``own_class_only``, transformers' class cannot
    run the family or has other shapes, and ``transformers_name`` is that class where vLLM
    spells it otherwise. ``state_dtype_field`` gives a recurrent state's dtype, and
    ``sinks`` may name the fields that give full and windowed layers attention sinks. With
    ``profiles_context``, latent attention expands a context in the profile run.
    """

    ties: bool | None = None
    ignores: tuple[str, ...] = ()
    derives_head_size: bool = False
    window_extra: int = 0
    some_windows: Literal["kept", "dropped", "refused"] = "kept"
    own_class_only: bool = False
    transformers_name: str | None = None
    refuses_float16: bool = False
    ignores_cache_dtype: bool = False
    needs_window: bool = False
    sinks: bool | tuple[str, str] = False
    state_dtype_field: str | None = None
    profiles_context: bool = True


class TowerQuirks(NamedTuple):
    """``architecture`` is a pattern for how the registered class's name begins.

    ``sharded`` says when the tower is split over the ranks. With ``image_prefix`` an image's tokens
    attend to one another, and so must be prefilled in one batch; a string names the field that says
    so. ``image_tokens`` is the largest item without video.
    """

    architecture: str = ""
    sharded: Literal["always", "by_default", "never"] = "by_default"
    image_prefix: bool | str = False
    prefix_in_windows_only: bool = False
    image_tokens: int | None = None


_UNTIED = Quirks(ties=False)
_OWN_CLASS = Quirks(own_class_only=True)
_OWN_UNTIED = Quirks(ties=False, own_class_only=True)
_OWN_LATENT = _OWN_UNTIED._replace(profiles_context=False)
_DERIVED_HEADS = Quirks(derives_head_size=True)
_QWEN2 = Quirks(derives_head_size=True, some_windows="refused")
_QWEN3_5 = Quirks(own_class_only=True, state_dtype_field="mamba_ssm_dtype")
FAMILIES = {
    "chatglm": _OWN_CLASS,
    "cohere": Quirks(ties=True),
    # Cohere's window leaves out the token itself, and vLLM's includes it.
    "cohere2": Quirks(ties=True, window_extra=1),
    "deepseek_v2": _UNTIED,
    "deepseek_v3": _UNTIED,
    "deepseek_v32": _OWN_LATENT,
    "deepseek_v4": Quirks(ties=False, own_class_only=True, needs_window=True),
    "falcon": Quirks(
        ignores=("ffn_hidden_size",),
        derives_head_size=True,
        own_class_only=True,
        ignores_cache_dtype=True,
    ),
    "gemma2": Quirks(ties=True, refuses_float16=True),
    "gemma3_text": Quirks(refuses_float16=True),
    "gemma4_text": Quirks(own_class_only=True, needs_window=True),
    "glm4": Quirks(refuses_float16=True),
    "glm4_moe": _UNTIED,
    "glm4_moe_lite": _UNTIED,
    "glm_moe_dsa": _OWN_LATENT,
    "gpt2": _OWN_CLASS,
    "gpt_oss": Quirks(ties=False, own_class_only=True, sinks=True),
    "granitemoe": _DERIVED_HEADS,
    "granitemoehybrid": Quirks(derives_head_size=True, own_class_only=True),
    "kimi_k2": _OWN_UNTIED,
    "kimi_linear": _OWN_LATENT._replace(state_dtype_field="mamba_ssm_dtype"),
    "llama4_text": _OWN_CLASS,
    "mimo": _QWEN2._replace(own_class_only=True),
    "mimo_v2_flash": Quirks(
        ties=False,
        own_class_only=True,
        needs_window=True,
        sinks=("add_full_attention_sink_bias", "add_swa_attention_sink_bias"),
    ),
    "minimax_m2": _UNTIED,
    "minimax_m3": _OWN_UNTIED,
    "minimax_m3_vl_text": _OWN_UNTIED,
    "nemotron_h": Quirks(
        ties=False, own_class_only=True, state_dtype_field="mamba_ssm_cache_dtype"
    ),
    "olmo": _DERIVED_HEADS,
    "olmo2": _DERIVED_HEADS,
    "olmo3": _DERIVED_HEADS,
    "olmoe": _DERIVED_HEADS,
    "opt": _OWN_CLASS,
    "phi": _DERIVED_HEADS,
    "phimoe": Quirks(ties=False, transformers_name="PhimoeForCausalLM"),
    "qwen2": _QWEN2,
    "qwen2_moe": _DERIVED_HEADS,
    "qwen3": Quirks(some_windows="dropped"),
    "qwen3_5_moe_text": _QWEN3_5,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_next": _OWN_UNTIED,
    "starcoder2": _DERIVED_HEADS,
}
TOWERS = {
    "gemma3": TowerQuirks("Gemma3", "always", image_prefix=True),
    "gemma4": TowerQuirks(
        "Gemma4",
        "never",
        image_prefix="use_bidirectional_attention",
        prefix_in_windows_only=True,
        image_tokens=280,
    ),
    "kimi_k25": TowerQuirks("KimiK25"),
    "kimi_k3": TowerQuirks("KimiK31?"),
    "llama4": TowerQuirks("Llama4"),
    "minimax_m3_vl": TowerQuirks("MiniMaxM3Sparse"),
    "mistral3": TowerQuirks("Mistral3|Pixtral", "always"),
    "pixtral": TowerQuirks("Mistral3|Pixtral", "always"),
    "qwen2_5_vl": TowerQuirks("Qwen2_5_VL"),
    "qwen2_vl": TowerQuirks("Qwen2VL"),
    "qwen3_5": TowerQuirks("Qwen3_5"),
    "qwen3_5_moe": TowerQuirks("Qwen3_5Moe"),
    "qwen3_vl": TowerQuirks("Qwen3VL"),
    "qwen3_vl_moe": TowerQuirks("Qwen3VLMoe"),
}
_SPLIT_TOKENS = (
    *("deepseek_v2", "deepseek_v3", "deepseek_v32", "deepseek_v4", "glm_moe_dsa"),
    *("kimi_k2", "kimi_linear", "llama4_text", "qwen3_5_moe_text", "qwen3_next"),
)
_SPLIT_TOKENS_FOR_MEGA_KERNELS = ("deepseek_v4", "kimi_linear", "minimax_m3", "minimax_m3_vl_text")
_EXCHANGES_OF_WHOLE_BATCHES = ("flashinfer_all2allv", "flashinfer_nvlink_two_sided")


def quirks(model: Model) -> Quirks:
    return FAMILIES.get(model.family_name, Quirks())


def tower_quirks(model: Model) -> TowerQuirks:
    return TOWERS.get(model.wrapper or "", TowerQuirks()) if model.tower else TowerQuirks()


def has_layers(model: Model, kind: Kind) -> bool:
    return any(isinstance(part, Attention) and part.kind == kind for part in model.parts)


def has_sinks(model: Model, windowed: bool) -> bool:
    sinks = quirks(model).sinks
    return model.config.flag(sinks[windowed]) if isinstance(sinks, tuple) else sinks


def has_usual_routing(model: Model) -> bool:
    """Whether its experts are gated by SiLU or squared ReLU, and weighted to a sum of one."""
    if model.family_name in ("gemma4_text", "gpt_oss", "phimoe"):
        return False
    usual = model.family_name not in ("deepseek_v2", "olmoe", "qwen2_moe", "qwen3_moe")
    return (
        usual if model.config.get("norm_topk_prob") is None else model.config.flag("norm_topk_prob")
    )


def attends_within_images(model: Model) -> bool:
    prefix = tower_quirks(model).image_prefix
    return model.config.get(prefix) == "vision" if isinstance(prefix, str) else prefix


def largest_item_tokens(model: Model, settings: Settings) -> int:
    images_alone = None if settings.accepts("video") else tower_quirks(model).image_tokens
    return images_alone or (model.tower.item_tokens if model.tower else 0)


def residual_streams(model: Model) -> int:
    return model.config.size("hc_mult") if model.family_name == "deepseek_v4" else 1


def has_rotary_table(model: Model) -> bool:
    """Beside Mamba-2 layers, attention mostly has no positions."""
    if model.family_name == "granitemoehybrid":
        return model.config.text("position_embedding_type") == "rope"
    return model.family_name != "nemotron_h"


def keeps_shared_experts_whole(model: Model, settings: Settings) -> bool:
    """Beside whole routed experts, a replica's ranks may each take a share of the tokens."""
    if not (settings.enable_expert_parallel and settings.tensor_parallel_size > 1):
        return False
    if "mega" in settings.moe_backend and model.family_name in _SPLIT_TOKENS_FOR_MEGA_KERNELS:
        return True
    gathers = settings.all2all_backend in _EXCHANGES_OF_WHOLE_BATCHES
    return settings.data_parallel_size > 1 and model.family_name in _SPLIT_TOKENS and not gathers
