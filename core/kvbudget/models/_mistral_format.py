"""Mistral's own ``params.json``, put in the terms of a ``config.json``."""

from collections.abc import Mapping
from typing import Any

from kvbudget._errors import UnsupportedError
from kvbudget.models._config import Config

_USUAL_CONTEXT = 128_000
_SIZES = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "hidden_dim": "intermediate_size",
    "vocab_size": "vocab_size",
}
_OPTIONAL_SIZES = ("head_dim", "q_lora_rank", "kv_lora_rank", "max_seq_len")
_LATENT_SIZES = ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
_EXPERT_FIELDS = {
    "num_experts": "num_experts",
    "num_experts_per_tok": "num_experts_per_tok",
    "expert_hidden_dim": "moe_intermediate_size",
    "num_shared_experts": "n_shared_experts",
    "first_k_dense_replace": "first_k_dense_replace",
    "route_every_n": "moe_layer_freq",
}


def as_transformers_config(params: Mapping[str, Any], beside: Mapping[str, Any]) -> dict[str, Any]:
    """``beside`` is the repository's ``config.json``, which fills in the context and the dtype."""
    own, other = Config(params, name="params.json"), Config(beside)
    multimodal = own.section("multimodal")
    if own.get("dsa") or own.get("model_type") == "mamba" or multimodal.get("whisper_model_args"):
        raise UnsupportedError(
            "a params.json with sparse attention, Mamba layers or audio is not modelled"
        )
    other_text = other.section("text_config") if other.get("text_config") else other
    context = other_text.size("max_position_embeddings", _USUAL_CONTEXT)
    text = {
        **{name: own.size(key) for key, name in _SIZES.items()},
        **{key: own.optional_size(key) for key in (*_OPTIONAL_SIZES, *_LATENT_SIZES)},
        **_experts(own.section("moe")),
        **_windows(own),
        "num_key_value_heads": own.size("n_kv_heads", own.size("n_heads")),
        "max_position_embeddings": own.size("max_position_embeddings", context),
        "tie_word_embeddings": own.flag("tied_embeddings"),
    }
    shared = {
        "dtype": own.text("dtype") or other.text("dtype") or other.text("torch_dtype"),
        "quantization_config": _quantization(own) or other.get("quantization_config"),
    }
    vision = multimodal.get("vision_encoder_args") or own.get("vision_encoder")
    if vision:
        return {"model_type": "pixtral", "text_config": text, "vision_config": vision} | shared
    return text | shared


def _experts(moe: Config) -> dict[str, Any]:
    if not moe.fields:
        return {"model_type": "mistral"}
    family = "deepseek_v3" if moe.get("num_shared_experts") else "mixtral"
    fields = {name: moe.get(key) for key, name in _EXPERT_FIELDS.items()}
    return {"model_type": family} | fields


def _windows(params: Config) -> dict[str, Any]:
    """A list is a pattern that repeats, in which null stands for full attention."""
    window = params.get("sliding_window")
    if not (window and isinstance(window, list)):
        return {"sliding_window": params.optional_size("sliding_window")}
    kinds = ["sliding_attention" if each else "full_attention" for each in window]
    layer_count = params.checked_size("num_hidden_layers", params.size("n_layers"))
    return {
        "sliding_window": next(filter(None, window), None),
        "layer_types": kinds * (layer_count // len(kinds)),
    }


def _quantization(params: Config) -> Any:
    own = params.section("quantization")
    if own.text("qformat_weight") != "fp8_e4m3":
        return own.fields or params.get("quantization_config")
    blocked = own.text("qscheme_weight") == "BLOCK"
    tile = [own.size("block_size_out"), own.size("block_size_in")] if blocked else None
    return {"quant_method": "fp8", "weight_block_size": tile}
