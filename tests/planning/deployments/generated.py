"""Every family with drawn flags, then weight formats, recent caches and features."""

import random

from tests.planning.deployments.deployment import Deployment
from tests.planning.deployments.features import FEATURES
from tests.planning.models import CONFIGS

HOPPER, BLACKWELL, AMPERE, DESKTOP = "h200", "b200", "a100-80gb", "rtx-pro-6000"

# Only the Python in their repositories reads these families' configs.
OWN_CODE = ("mimo",)

_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
_INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": True}
_SCHEMES = {
    "fp8": _FP8 | {"weight_block_size": [128, 128]},
    "fp8-tensor": _FP8,
    "mxfp4": {"quant_method": "mxfp4"},
    "nvfp4": {
        "quant_method": "modelopt",
        "quant_algo": "NVFP4",
        "group_size": 16,
        "ignore": ["lm_head", "*.gate", "*.router*", "*linear_attn*"],
    },
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False},
    "int4": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": _INT4}},
        "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.gate$"],
    },
}


def quantized(config, scheme, card, flags="", **changes):
    changes["quantization_config"] = _SCHEMES[scheme]
    return Deployment(config, card, flags, scheme, changes)


def drawn(config):
    """The seed is the config's name, so that a new config changes no other's flags."""
    draw = random.Random(config)
    fields = CONFIGS[config].get("text_config", CONFIGS[config])
    card = draw.choice([HOPPER, HOPPER, BLACKWELL, AMPERE])
    flags = [
        draw.choice(["", "", "-tp 2", "-tp 2", "-pp 2" * ("num_kv_shared_layers" not in fields)]),
        draw.choice(["", "", "--kv-cache-dtype fp8" * (card != AMPERE)]),
        draw.choice(["", "--max-model-len 1000", "--max-model-len auto"]),
        draw.choice(["", "", "--max-num-seqs 64", "--max-num-batched-tokens 4096"]),
        draw.choice(["", "", "--enforce-eager", "--gpu-memory-utilization 0.9"]),
        draw.choice(["", "", "", "", "--no-enable-prefix-caching", "--kv-cache-memory-bytes 7G"]),
        "--language-model-only" * ("vision_config" in CONFIGS[config]),
    ]
    return Deployment(config, card, " ".join(filter(None, flags)))


def _formats():
    for card in HOPPER, BLACKWELL:
        for flags in "", "-tp 2", "-tp 8":
            yield quantized("gpt-oss", "mxfp4", card, flags, num_local_experts=32)
        yield quantized("deepseek-v3", "fp8", card, "-tp 2", moe_intermediate_size=2048)
        yield quantized("deepseek-v3", "int4", card, "-tp 4", moe_intermediate_size=2048)
        yield quantized("minimax-m2", "nvfp4", card, "-tp 4")
        yield quantized("qwen3-moe", "fp8", card, "-tp 4 --enable-expert-parallel")
        yield quantized("qwen3.5-moe", "nvfp4", card)
        yield quantized("gemma4", "nvfp4", card, "-tp 2")
        yield quantized("nemotron-h", "nvfp4", card)
        yield quantized("llama", "nvfp4", card)
    yield quantized("gpt-oss", "mxfp4", AMPERE, "-tp 2", num_local_experts=32)
    yield quantized("gpt-oss", "mxfp4", DESKTOP, num_local_experts=32)
    yield quantized("llama", "fp8-tensor", HOPPER)
    yield quantized("llama", "awq", HOPPER, "-tp 2")
    yield quantized("qwen2", "gptq", AMPERE)
    yield quantized("qwen3", "fp8", AMPERE)
    yield quantized("qwen3-moe", "awq", AMPERE)


def _recent():
    text = "--language-model-only"
    fp8_queries = "-ac.use_prefill_query_quantization true -ac.mla_prefill_backend TRTLLM_RAGGED"
    yield Deployment("kimi-k3", HOPPER, f"-tp 8 {text}")
    for card in HOPPER, BLACKWELL:
        yield Deployment("deepseek-v4", card, "-tp 4 --kv-cache-dtype fp8 --block-size 256")
        yield Deployment("minimax-m3", card, f"-tp 4 --block-size 128 {text}")
        yield quantized("deepseek-v3.2", "fp8", card, "-tp 8")
        yield Deployment("glm-5.2", card, "-tp 8 --kv-cache-dtype fp8")
        yield Deployment("kimi-linear", card, "--max-num-seqs 64")
    for config, card, flags in (
        ("deepseek-v4", HOPPER, "-tp 2 -pp 2 --max-model-len 65536"),
        ("deepseek-v4", BLACKWELL, "-tp 8 -ac.indexer_kv_dtype mxfp4 --max-model-len 8192"),
        ("deepseek-v4", BLACKWELL, "-tp 4 --attention-backend FLASHINFER_MLA_SPARSE_DSV4"),
        (
            "deepseek-v4",
            BLACKWELL,
            "-tp 4 -ac.backend FLASHINFER_MLA_SPARSE_DSV4 --kv-cache-dtype fp8",
        ),
        ("glm-5", HOPPER, "-tp 2 --kv-cache-dtype fp8"),
        ("glm-5", BLACKWELL, "-tp 4"),
        ("deepseek-v3.2", BLACKWELL, "-tp 2 --block-size 128"),
        ("minimax-m3", HOPPER, "-tp 8 --kv-cache-dtype fp8"),
        ("minimax-m3", BLACKWELL, f"-tp 2 --kv-cache-dtype fp8 -ac.indexer_kv_dtype fp8 {text}"),
        ("kimi-k3", BLACKWELL, f"-tp 4 --kv-cache-dtype fp8 --max-num-seqs 64 {fp8_queries}"),
        ("kimi-linear", HOPPER, "-tp 2 --no-enable-prefix-caching --max-num-seqs 64"),
    ):
        yield Deployment(config, card, f"{flags} --enforce-eager")


DEPLOYMENTS = [
    *_recent(),
    *_formats(),
    *(drawn(each) for each in CONFIGS if each not in OWN_CODE),
    *FEATURES,
]
