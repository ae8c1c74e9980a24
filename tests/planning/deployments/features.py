"""Deployments that use vLLM's features, and drafts written from published architecture facts."""

import json

from tests.planning.deployments.deployment import Deployment
from tests.planning.models import CONFIGS

EAGLE = CONFIGS["llama"] | {"num_hidden_layers": 1}
EAGLE3 = EAGLE | {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 32000}
LATENT_EAGLE3 = CONFIGS["deepseek-v3"] | {
    "model_type": "kimi_k2",
    "architectures": ["Eagle3DeepseekV2ForCausalLM"],
    "num_hidden_layers": 1,
    "q_lora_rank": 1536,
}
DFLASH = CONFIGS["qwen3"] | {
    "architectures": ["DFlashDraftModel"],
    "num_hidden_layers": 5,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "intermediate_size": 6144,
    "vocab_size": 128256,
    "tie_word_embeddings": False,
    "dflash_config": {"mask_token_id": 5, "target_layer_ids": [1, 2, 3, 4, 5]},
}
SPECULATOR = {
    "architectures": ["Eagle3Speculator"],
    "speculators_model_type": "eagle3",
    "draft_vocab_size": 32000,
    "transformer_layer_config": {
        key: value for key, value in EAGLE.items() if key != "architectures"
    }
    | {"head_dim": 128, "hidden_act": "silu", "rms_norm_eps": 1e-5, "attention_bias": False}
    | {"mlp_bias": False, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
    "speculators_config": {
        "algorithm": "eagle3",
        "proposal_methods": [{"speculative_tokens": 3}],
        "verifier": {"name_or_path": "owner/target"},
    },
}
_WINDOWS = {"use_sliding_window": True, "sliding_window": 2048}
_MTP = {"num_nextn_predict_layers": 1}
_DSPARK = {
    "dspark_block_size": 5,
    "dspark_markov_rank": 256,
    "dspark_noise_token_id": 5,
    "dspark_target_layer_ids": [4, 5, 6],
}
_FP8 = {
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
}
_FEW = "--max-num-seqs 64"
_EAGER = "--enforce-eager"
_TEXT = "--language-model-only"
_V4 = "-tp 4 --kv-cache-dtype fp8 --block-size 256"


def speculating(method, tokens, **fields):
    if method not in ("mtp", "ngram", "suffix"):
        fields.setdefault("model", "DRAFT")
    fields = {"method": method, "num_speculative_tokens": tokens, **fields}
    return f"-sc '{json.dumps(fields, separators=(',', ':'))}'"


def connected(name):
    return f'--kv-transfer-config \'{{"kv_connector":"{name}","kv_role":"kv_both"}}\''


def _built_in():
    for config, card, tokens, flags, changes in (
        ("deepseek-v3", "h200", 2, _FEW, _MTP),
        (
            "deepseek-v3",
            "b200",
            1,
            f"-tp 2 {_EAGER}",
            _MTP | _FP8 | {"moe_intermediate_size": 2048},
        ),
        ("glm4-moe", "h200", 1, f"-pp 2 {_EAGER}", _MTP),
        ("qwen3-next", "h200", 2, f"-tp 2 --no-enable-prefix-caching {_FEW}", {}),
        ("qwen3.5-moe", "h200", 3, f"{_FEW} {_EAGER}", {}),
        ("nemotron-h", "h200", 3, f"{_FEW} {_EAGER}", _MTP | {"mtp_hybrid_override_pattern": "*E"}),
        ("mimo-v2", "h200", 1, _EAGER, {}),
        ("deepseek-v3.2", "h200", 1, f"-tp 8 {_EAGER}", _FP8),
        ("glm-5.2", "b200", 3, f"-tp 8 --kv-cache-dtype fp8 {_EAGER}", {}),
        ("deepseek-v4", "b200", 2, f"{_V4} {_EAGER}", {}),
        ("minimax-m3", "h200", 1, f"-tp 4 --block-size 128 {_TEXT} {_EAGER}", {}),
    ):
        yield Deployment(config, card, f"{speculating('mtp', tokens)} {flags}", changes=changes)
    dspark = speculating("dspark", 7, model=None, draft_sample_method="probabilistic")
    yield Deployment("deepseek-v4", "h200", f"{dspark} {_V4} {_FEW} {_EAGER}", "dspark", _DSPARK)
    yield Deployment("llama", "h200", f"{speculating('ngram', 4)} {_EAGER}")
    yield Deployment("qwen3-next", "b200", f"{speculating('ngram', 2)} {_FEW} {_EAGER}")


def _drafts():
    eagle3, dflash = speculating("eagle3", 3), speculating("dflash", 7)
    hybrid = DFLASH | {"hidden_size": 2048, "vocab_size": 151936}
    mixed = _WINDOWS | {"layer_types": [*["sliding_attention"] * 4, "full_attention"]}
    whole_heads = EAGLE3 | {"vocab_size": 129280, "num_key_value_heads": 32}
    beside_m3 = EAGLE3 | {"hidden_size": 6144, "num_attention_heads": 64, "head_dim": 128}
    beside_m3 |= {"vocab_size": 200064, "draft_vocab_size": 200064, "num_key_value_heads": 4}
    beside_m3 |= {"eagle_aux_hidden_state_layer_ids": [1, 2, 3]}
    beside_oss = EAGLE3 | {"hidden_size": 2880, "num_attention_heads": 64, "head_dim": 64}
    for config, card, flags, variant, draft in (
        ("llama", "h200", f"{speculating('eagle', 3)} {_FEW}", "", EAGLE),
        ("llama", "h200", f"{eagle3} -tp 2 {_EAGER}", "", EAGLE3),
        ("llama", "b200", f"{eagle3} -pp 2 {_EAGER}", "speculators", SPECULATOR),
        ("gpt-oss", "h200", f"{eagle3} {_EAGER}", "", beside_oss | {"vocab_size": 201088}),
        ("deepseek-v3", "b200", f"{eagle3} -tp 2 {_EAGER}", "latent", LATENT_EAGLE3),
        ("deepseek-v3", "h200", f"{eagle3} -tp 4 {_EAGER}", "whole heads", whole_heads),
        ("minimax-m3", "b200", f"{eagle3} -tp 4 --block-size 128 {_TEXT} {_EAGER}", "", beside_m3),
        ("llama", "h200", f"{speculating('draft_model', 3)} {_EAGER}", "", CONFIGS["llama-tied"]),
        ("llama", "b200", f"{dflash} {_FEW} {_EAGER}", "", DFLASH),
        ("llama", "h200", f"{dflash} {_FEW} {_EAGER}", "windows", DFLASH | mixed),
        ("qwen3-next", "h200", f"{dflash} {_FEW} {_EAGER}", "windows", hybrid | mixed),
    ):
        yield Deployment(config, card, flags, variant, draft=draft)


def _others():
    eplb = "--enable-eplb --eplb-config.num_redundant_experts 4 --eplb-config.use_async false"
    for config, card, flags in (
        ("qwen3-moe", "h200", "-dp 2"),
        ("deepseek-v3", "h200", f"-dp 4 -ep {_EAGER}"),
        ("deepseek-v3", "h200", f"-dp 2 -tp 2 -ep {_EAGER}"),
        ("minimax-m2", "b200", f"-dp 2 -ep --all2all-backend allgather_reducescatter {_EAGER}"),
        ("minimax-m2", "b200", f"-dp 4 -ep {_EAGER}"),
        ("qwen3-moe", "h200", f"-tp 4 -ep {eplb} {_EAGER}"),
        ("deepseek-v3", "h200", f"-tp 4 -dcp 4 {_EAGER}"),
        ("qwen3-moe", "h200", f"-tp 8 -dcp 2 {_EAGER}"),
        ("qwen3-next", "h200", f"-tp 4 -dcp 2 {_FEW} {_EAGER}"),
        ("mistral", "h200", f"--enable-lora --max-loras 4 --max-lora-rank 64 {_EAGER}"),
        ("qwen3-moe", "h200", f"--enable-lora --max-loras 2 -tp 2 --fully-sharded-loras {_EAGER}"),
        ("mixtral", "h200", f"--cpu-offload-gb 4 {_EAGER}"),
        ("gpt-oss", "h200", f"{connected('NixlConnector')} {_EAGER}"),
        ("gemma3", "h200", f"{connected('LMCacheConnectorV1')} {_EAGER}"),
        ("gemma3", "b200", f"--kv-offloading-size 8 {_EAGER}"),
        ("llama", "h200", f"--kv-cache-dtype turboquant_3bit_nc {_EAGER}"),
        ("qwen3-next", "h200", f"--kv-cache-dtype turboquant_k8v4 {_FEW} {_EAGER}"),
        ("llama", "b200", f"--kv-cache-dtype nvfp4 {_EAGER}"),
        ("gemma3", "h200", f"--kv-cache-dtype int4_per_token_head {_EAGER}"),
        ("llama", "h200", f"--kv-cache-dtype fp8 --kv-cache-dtype-skip-layers 0 3 {_EAGER}"),
        (
            "deepseek-v3",
            "b200",
            f"-ac.mla_prefill_backend FLASHINFER -ac.backend CUTLASS_MLA {_EAGER}",
        ),
        ("qwen3-moe", "b200", f"--kernel-config.moe_backend triton {_EAGER}"),
        ("nemotron-h", "b200", f"--mamba-backend flashinfer {_FEW} {_EAGER}"),
    ):
        yield Deployment(config, card, flags)


FEATURES = [*_built_in(), *_drafts(), *_others()]
