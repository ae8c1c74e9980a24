"""The model families, by ``model_type``. A new family is one entry here.

Defaults are those of the family's configuration class in transformers, for the fields that
published configs leave out.
"""

from typing import Any

import attrs

from kvbudget.planning._models import irregular, patterns
from kvbudget.planning._models.family import Family
from kvbudget.planning._models.patterns import all_but_every
from kvbudget.planning._models.transformer import Mixture, Transformer


def _defaults(
    context: int,
    *,
    kv_heads: int | None = None,
    tied: bool = False,
    window: int | None = None,
    **others: Any,
) -> dict[str, Any]:
    return {
        "max_position_embeddings": context,
        "num_key_value_heads": kv_heads,
        "tie_word_embeddings": tied,
        "sliding_window": window,
        **others,
    }


_LLAMA = Transformer(local_layers=patterns.always)
_BIASED = Transformer(
    input_bias=True, output_bias=True, mlp_bias=True, gated_mlp=False, norm_vectors=4
)
_QWEN2 = Transformer(
    local_layers=patterns.past_window_layers,
    window_switch="use_sliding_window",
    input_bias=True,
    output_bias=False,
)
_QWEN3 = attrs.evolve(
    _QWEN2, input_bias="attention_bias", output_bias="attention_bias", qk_norm="shared"
)
_QWEN_EXPERTS = Mixture(
    layers=patterns.qwen_routed, shared_width="shared_expert_intermediate_size", shared_gate=True
)
_QWEN_HYBRID = Transformer(
    local="recurrent",
    local_layers=all_but_every("full_attention_interval", 4),
    gated_attention="attn_output_gate",
    qk_norm="shared",
)
_QWEN_HYBRID_DEFAULTS = _defaults(32768, kv_heads=2, head_dim=256, attn_output_gate=True)
_QWEN3_5 = Family(
    architecture="Qwen3_5",
    layers=_QWEN_HYBRID,
    defaults=_QWEN_HYBRID_DEFAULTS | {"num_key_value_heads": 4},
    state_dtype_field="mamba_ssm_dtype",
)
_DEEPSEEK_EXPERTS = Mixture(
    layers=patterns.deepseek_routed,
    shared_name="shared_experts",
    shared_width="moe_intermediate_size",
    shared_count="n_shared_experts",
)
_GLM_EXPERTS = attrs.evolve(_DEEPSEEK_EXPERTS, float32_router=True)
_DEEPSEEK = Transformer(latent=True, mixture=_DEEPSEEK_EXPERTS)
_DEEPSEEK_V3 = Family(
    architecture="DeepseekV3",
    ties=False,
    layers=_DEEPSEEK,
    defaults=_defaults(4096, q_lora_rank=1536, first_k_dense_replace=3, n_shared_experts=1),
)
_MIXTRAL_EXPERTS = Mixture(name="block_sparse_moe", width="intermediate_size")
_GEMMA = _defaults(8192, kv_heads=4, tied=True, window=4096, head_dim=256, vocab_size=256000)
_GLM = _defaults(131072, kv_heads=2, head_dim=128, attention_bias=True)
_COHERE = Transformer(norm_vectors=1, qk_norm="per_head", qk_norm_switch="use_qk_norm")
_OLMO2 = Transformer(qk_norm="per_head")

FAMILIES: dict[str, Family] = {
    "chatglm": Family(
        architecture="ChatGLM",
        layers=irregular.chatglm,
        defaults=_defaults(2048),
    ),
    "cohere": Family(architecture="Cohere", ties=True, layers=_COHERE, defaults=_defaults(8192)),
    "cohere2": Family(
        architecture="Cohere2",
        # Cohere's window leaves out the token itself, and vLLM's includes it.
        layers=attrs.evolve(
            _COHERE, local_layers=all_but_every("sliding_window_pattern", 4), window_extra=1
        ),
        defaults=_defaults(8192, tied=True, window=4096),
    ),
    "deepseek_v2": Family(
        architecture="DeepseekV2",
        ties=False,
        layers=_DEEPSEEK,
        defaults=_defaults(2048, q_lora_rank=1536, n_shared_experts=2),
    ),
    "deepseek_v3": _DEEPSEEK_V3,
    "falcon": Family(
        architecture="Falcon",
        layers=irregular.falcon,
        defaults=_defaults(2048, tied=True, multi_query=True, parallel_attn=True),
        ignores_cache_dtype=True,
        final_norm_vectors=2,
    ),
    "gemma": Family(
        architecture="Gemma",
        layers=Transformer(),
        defaults=_GEMMA | {"num_key_value_heads": 16, "sliding_window": None},
    ),
    "gemma2": Family(
        architecture="Gemma2",
        ties=True,
        layers=Transformer(local_layers=patterns.even, norm_vectors=4),
        defaults=_GEMMA,
        refuses_float16=True,
    ),
    "gemma3_text": Family(
        architecture="Gemma3",
        layers=Transformer(
            local_layers=all_but_every("sliding_window_pattern", 6),
            qk_norm="shared",
            norm_vectors=4,
        ),
        defaults=_GEMMA
        | {"max_position_embeddings": 131072, "num_attention_heads": 8, "vocab_size": 262208},
        refuses_float16=True,
    ),
    "gemma4_text": Family(
        architecture="Gemma4",
        layers=irregular.gemma4,
        defaults=_defaults(
            131072, kv_heads=4, tied=True, window=512, head_dim=256, hidden_size_per_layer_input=256
        ),
        beyond_flashinfer=True,
    ),
    "glm": Family(architecture="Glm", layers=Transformer(output_bias=False), defaults=_GLM),
    "glm4": Family(
        architecture="Glm4",
        layers=Transformer(output_bias=False, norm_vectors=4),
        defaults=_GLM,
        refuses_float16=True,
    ),
    "glm4_moe": Family(
        architecture="Glm4Moe",
        ties=False,
        layers=Transformer(
            output_bias=False,
            qk_norm="shared",
            qk_norm_switch="use_qk_norm",
            mixture=_GLM_EXPERTS,
        ),
        defaults=_defaults(131072, kv_heads=8, first_k_dense_replace=1, n_shared_experts=1),
    ),
    "glm4_moe_lite": Family(
        architecture="Glm4MoeLite",
        ties=False,
        layers=Transformer(latent=True, mixture=_GLM_EXPERTS),
        defaults=_defaults(202752, q_lora_rank=768, first_k_dense_replace=1, n_shared_experts=1),
    ),
    "gpt2": Family(
        architecture="GPT2",
        layers=attrs.evolve(_BIASED, attention_name="attn", mlp_widening=4),
        defaults=_defaults(1024, tied=True),
        final_norm_vectors=2,
        position_offset=0,
    ),
    "gpt_neox": Family(
        architecture="GPTNeoX",
        layers=attrs.evolve(_BIASED, input_bias="attention_bias", output_bias="attention_bias"),
        defaults=_defaults(2048, attention_bias=True),
        final_norm_vectors=2,
    ),
    "gpt_oss": Family(
        architecture="GptOss",
        ties=False,
        layers=Transformer(
            local_layers=patterns.even, mixture=Mixture(width="intermediate_size", bias=True)
        ),
        defaults=_defaults(131072, kv_heads=8, window=128, head_dim=64, attention_bias=True),
        beyond_flashinfer=True,
    ),
    "granite": Family(architecture="Granite", layers=_LLAMA, defaults=_defaults(2048)),
    "granitemoe": Family(
        architecture="GraniteMoe",
        layers=attrs.evolve(_LLAMA, mixture=_MIXTRAL_EXPERTS),
        defaults=_defaults(2048),
    ),
    "granitemoehybrid": Family(
        architecture="GraniteMoeHybrid",
        layers=irregular.granite_hybrid,
        defaults=_defaults(
            2048, mamba_num_heads=128, mamba_n_groups=1, mamba_d_state=256, num_experts=8
        ),
    ),
    "kimi_k2": _DEEPSEEK_V3,
    "llama": Family(architecture="Llama", layers=_LLAMA, defaults=_defaults(2048)),
    "llama4_text": Family(
        architecture="Llama4",
        layers=Transformer(
            local="chunked",
            local_layers=patterns.with_rope,
            mlp_name="feed_forward",
            mlp_width="intermediate_size_mlp",
            mixture=Mixture(
                layers=patterns.llama4_routed,
                name="feed_forward",
                width="intermediate_size",
                shared_width="intermediate_size",
            ),
        ),
        defaults=_defaults(131072, kv_heads=8, head_dim=128, attention_chunk_size=8192),
    ),
    "mimo": Family(architecture="MiMo", layers=_QWEN2, defaults=_defaults(32768, kv_heads=32)),
    "mimo_v2_flash": Family(
        architecture="MiMoV2Flash", ties=False, layers=irregular.mimo_v2, defaults=_defaults(32768)
    ),
    "minimax_m2": Family(
        architecture="MiniMaxM2",
        ties=False,
        layers=Transformer(
            qk_norm="per_head", mixture=attrs.evolve(_MIXTRAL_EXPERTS, float32_router=True)
        ),
        defaults=_defaults(196608, kv_heads=8, head_dim=128),
    ),
    "ministral": Family(
        # transformers gives this type to a Mistral config that lists its layers.
        architecture="Mi(ni)?stral",
        layers=_LLAMA,
        defaults=_defaults(131072, kv_heads=8, window=4096),
    ),
    "ministral3": Family(
        architecture="Ministral3",
        layers=_LLAMA,
        defaults=_defaults(262144, kv_heads=8, head_dim=128),
    ),
    "mistral": Family(
        architecture="Mistral", layers=_LLAMA, defaults=_defaults(131072, kv_heads=8, window=4096)
    ),
    "mixtral": Family(
        architecture="Mixtral",
        layers=Transformer(mixture=_MIXTRAL_EXPERTS),
        defaults=_defaults(131072, kv_heads=8, num_experts=8, num_experts_per_tok=2),
    ),
    "nemotron_h": Family(
        architecture="NemotronH",
        ties=False,
        layers=irregular.nemotron_h,
        defaults=_defaults(
            4096,
            kv_heads=8,
            head_dim=128,
            mamba_n_groups=8,
            mamba_d_state=128,
            mamba_ssm_cache_dtype="float32",
            n_shared_experts=1,
        ),
        state_dtype_field="mamba_ssm_cache_dtype",
    ),
    "olmo": Family(
        architecture="Olmo",
        layers=Transformer(norm_vectors=0),
        defaults=_defaults(2048),
        final_norm_vectors=0,
    ),
    "olmo2": Family(architecture="Olmo2", layers=_OLMO2, defaults=_defaults(2048)),
    "olmo3": Family(
        architecture="Olmo3",
        layers=attrs.evolve(_OLMO2, local_layers=all_but_every("sliding_window_pattern", 4)),
        defaults=_defaults(2048, window=4096),
    ),
    "olmoe": Family(
        architecture="Olmoe",
        layers=attrs.evolve(_OLMO2, mixture=Mixture(width="intermediate_size")),
        defaults=_defaults(4096),
    ),
    "opt": Family(
        architecture="OPT",
        layers=_BIASED,
        defaults=_defaults(2048, tied=True),
        final_norm_vectors=2,
        position_offset=2,
    ),
    "phi": Family(
        architecture="Phi",
        layers=attrs.evolve(_BIASED, norm_vectors=2),
        defaults=_defaults(2048),
        final_norm_vectors=2,
        head_bias=True,
    ),
    "phi3": Family(architecture="Phi3", layers=Transformer(), defaults=_defaults(4096)),
    "phimoe": Family(
        architecture="PhiMoE",
        ties=False,
        layers=Transformer(norm_vectors=4, mixture=_MIXTRAL_EXPERTS),
        defaults=_defaults(131072, kv_heads=8),
        final_norm_vectors=2,
        head_bias=True,
    ),
    "qwen2": Family(
        architecture="Qwen2", layers=_QWEN2, defaults=_defaults(32768, kv_heads=32, window=4096)
    ),
    "qwen2_moe": Family(
        architecture="Qwen2Moe",
        layers=attrs.evolve(
            _QWEN2, local_layers=patterns.even_window_layers, mixture=_QWEN_EXPERTS
        ),
        defaults=_defaults(32768, kv_heads=16, window=4096, shared_expert_intermediate_size=5632),
    ),
    "qwen3": Family(
        architecture="Qwen3",
        layers=_QWEN3,
        defaults=_defaults(32768, kv_heads=32, window=4096, head_dim=128),
    ),
    "qwen3_5_moe_text": attrs.evolve(
        _QWEN3_5,
        architecture="Qwen3_5Moe",
        layers=attrs.evolve(_QWEN_HYBRID, mixture=_QWEN_EXPERTS),
        defaults=_QWEN_HYBRID_DEFAULTS,
    ),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_moe": Family(
        architecture="Qwen3Moe",
        layers=attrs.evolve(_QWEN3, local_layers=None, mixture=_QWEN_EXPERTS),
        defaults=_defaults(32768, kv_heads=4, window=4096),
    ),
    "qwen3_next": Family(
        architecture="Qwen3Next",
        ties=False,
        layers=attrs.evolve(_QWEN_HYBRID, mixture=_QWEN_EXPERTS),
        defaults=_QWEN_HYBRID_DEFAULTS,
    ),
    "seed_oss": Family(
        architecture="SeedOss",
        layers=Transformer(output_bias="attention_out_bias"),
        defaults=_defaults(524288, kv_heads=8, head_dim=128, attention_bias=True),
    ),
    "smollm3": Family(
        architecture="SmolLM3",
        layers=Transformer(local_layers=patterns.without_rope, window_switch="use_sliding_window"),
        defaults=_defaults(32768, kv_heads=4, tied=True),
    ),
    "starcoder2": Family(
        architecture="Starcoder2",
        layers=attrs.evolve(
            _BIASED, input_bias="use_bias", output_bias="use_bias", mlp_bias="use_bias"
        ),
        defaults=_defaults(4096, kv_heads=2, tied=True, use_bias=True),
        final_norm_vectors=2,
    ),
}
