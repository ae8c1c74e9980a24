"""The deployments that SGLang is asked about."""

import random
from collections.abc import Iterator
from typing import Any

from _sglang_reference import CARDS

Case = dict[str, Any]
# The configs of each kind of pool.
KINDS = {
    "full": """llama qwen3 qwen3-moe glm4-moe minimax-m2 mixtral phi3 qwen3-vl olmo2 phi
        llama4""",
    "latent": "deepseek-v2 deepseek-v3 glm4-moe-lite kimi-k2.5",
    "sparse": "deepseek-v3.2 glm-5 glm-5.2 minimax-m3",
    "windowed": "gpt-oss gemma2 gemma3 gemma3-vision gemma4-vision llama4-vision mimo-v2 cohere2",
    "recurrent": "qwen3-next qwen3.5-mtp nemotron-h granite-hybrid kimi-linear kimi-k3",
    "compressed": "deepseek-v4",
}
_MTP = {"num_nextn_predict_layers": 1}
_CHANGES = {
    "deepseek-v3": _MTP,
    "glm4-moe": _MTP,
    "nemotron-h": {"n_groups": 8},
    "qwen3-next": {"full_attention_interval": 4},
}
_BUILT_IN_DRAFT = """deepseek-v3 deepseek-v3.2 deepseek-v4 glm-5 glm-5.2 glm4-moe qwen3-next
    qwen3.5-mtp"""
_DRAFTS = {"EAGLE3": "eagle3-draft", "STANDALONE": "qwen3", "DFLASH": "dflash-draft"}
# Each flag's chance, and its values.
_FLAGS = {
    "--mem-fraction-static": (0.35, "0.6 0.8 0.85 0.9"),
    "--context-length": (0.4, "4096 8192 16384"),
    "--max-running-requests": (0.35, "8 32 100 256 450 2048"),
    "--chunked-prefill-size": (0.3, "-1 2048 8192 32768"),
    "--max-prefill-tokens": (0.1, "8192 32768"),
    "--max-total-tokens": (0.08, "3000 50001"),
    "--kv-cache-dtype": (0.3, "fp8_e4m3 fp8_e4m3 fp8_e5m2 bf16"),
    "--dtype": (0.05, "float16 bfloat16"),
    "--page-size": (0.15, "1 16 32 64"),
    "--attention-backend": (0.2, "triton flashinfer fa3 fa4 trtllm_mha aiter"),
    "--disable-radix-cache": (0.3, ""),
    "--disable-overlap-schedule": (0.1, ""),
    "--cuda-graph-max-bs-decode": (0.15, "16 384"),
    "--cuda-graph-max-bs-prefill": (0.05, "1024 6144"),
    "--disable-decode-cuda-graph": (0.05, ""),
    "--disable-prefill-cuda-graph": (0.08, ""),
    "--disaggregation-mode": (0.15, "prefill decode"),
}
_OF_A_KIND = {
    "full": {"--enable-multimodal": (0.05, "")},
    "latent": {
        "--attention-backend": (0.3, "triton flashinfer flashmla trtllm_mla aiter"),
        "--moe-a2a-backend": (0.2, "deepep"),
    },
    "sparse": {
        "--attention-backend": (0.1, "triton"),
        "--dsa-prefill-backend": (0.2, "flashmla_kv tilelang trtllm"),
        "--dsa-decode-backend": (0.2, "flashmla_kv tilelang trtllm"),
    },
    "windowed": {
        "--swa-full-tokens-ratio": (0.3, "0.1 0.5"),
        "--disable-hybrid-swa-memory": (0.1, ""),
        "--disable-radix-cache": (0.5, ""),
        "--max-running-requests": (0.6, "8 32 100"),
        "--enable-multimodal": (0.2, ""),
    },
    "recurrent": {
        "--mamba-full-memory-ratio": (0.2, "0.3 2"),
        "--max-mamba-cache-size": (0.15, "40 256"),
        "--mamba-ssm-dtype": (0.25, "bfloat16 float32"),
        "--mamba-radix-cache-strategy": (0.2, "no_buffer extra_buffer extra_buffer_lazy"),
    },
    "compressed": {
        "--swa-full-tokens-ratio": (0.4, "0.06 0.15"),
        "--enable-deepseek-v4-fp4-indexer": (0.1, ""),
        "--attention-backend": (0, ""),
    },
}
_VARIABLES = {
    "SGLANG_USE_AITER": (0.3, "0"),
    "SGLANG_AITER_HONOR_EXPLICIT_MEM_FRACTION": (0.1, "1"),
    "SGLANG_HACK_FLASHMLA_BACKEND": (0.4, "unified_kv_triton"),
}

_SCALES = {"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}
_NAMED_SCALES = {"quant_algo": "FP8", "kv_cache_scheme": "FP8", "producer": {"name": "modelopt"}}
_FBGEMM = {"quant_method": "fbgemm_fp8"}
_TREE = "--speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4"
_CAPPED = "--disable-radix-cache --max-running-requests 16"
# What the draws leave out or seldom reach: the config, the card, the flags and any other fields.
_PARTICULAR: list[tuple[str, str, str, Case]] = [
    ("deepseek-v3", "mi300x", "--tp 8 --attn-dp-size 8 --attention-backend aiter", {"logged": 1}),
    ("qwen3-next", "b200", f"--speculative-algorithm NEXTN {_TREE}", {"logged": 1}),
    ("gpt-oss", "h200", f"{_CAPPED} --disable-prefill-cuda-graph", {"logged": 1}),
    ("deepseek-v4", "b200", "--tp 4 --attn-dp-size 4 --max-running-requests 64", {"logged": 1}),
    ("llama", "h200", "", {"changes": {"quantization_config": _SCALES}}),
    ("llama", "l40s", "", {"changes": {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}}),
    ("qwen3", "l40s", "", {"changes": {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}}),
    ("llama", "mi355x", "", {"changes": {"quantization_config": _SCALES}}),
    ("llama", "mi300x", "", {"changes": {"quantization_config": _SCALES}}),
    ("llama", "h200", "", {"changes": {"quantization_config": _NAMED_SCALES}}),
    ("llama", "h200", "", {"changes": {"quantization_config": _FBGEMM}}),
    ("gemma3", "h200", "", {"changes": {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}}),
    ("gpt-oss", "h200", "", {"changes": {"quantization_config": {"quant_method": "mxfp4"}}}),
    ("gpt-oss", "mi300x", "", {"changes": {"quantization_config": {"quant_method": "mxfp4"}}}),
    ("qwen3", "t4", "--dtype float32", {}),
    ("qwen3", "l4", "--cuda-graph-bs-decode 1 2 96", {}),
    ("qwen3", "l4", "--attention-backend torch_native", {}),
    ("qwen3", "l4", "--cuda-graph-backend-decode disabled --cuda-graph-backend-prefill full", {}),
    ("qwen3", "b200", "--prefill-attention-backend fa4 --decode-attention-backend triton", {}),
    ("qwen3-moe", "h200", "--tp 8 --attn-dp-size 8 --moe-a2a-backend deepep", {}),
    ("qwen3-moe", "h200", "--tp 2 --moe-a2a-backend deepep", {}),
    ("qwen3-vl", "h200", "--max-running-requests 450", {}),
    ("qwen3-vl", "h100-80gb", "", {"environment": {"SGLANG_VLM_CACHE_SIZE_MB": "512"}}),
    ("qwen3-vl", "b200", "--mm-feature-transport cuda_ipc", {}),
    ("gemma4-vision", "h200", "--language-model-only", {}),
    ("gpt-oss", "h200", _CAPPED, {"environment": {"SGLANG_SWA_EVICTION_INTERVAL": "512"}}),
    ("gpt-oss", "h200", f"{_CAPPED} --disaggregation-mode decode", {}),
    ("gpt-oss", "b200", f"{_CAPPED} --speculative-algorithm EAGLE3 {_TREE}", {}),
    ("gpt-oss", "h200", f"{_CAPPED} --speculative-algorithm EAGLE3 --page-size 16", {}),
    ("gpt-oss", "h200", f"{_CAPPED} --speculative-algorithm DFLASH", {}),
    ("qwen3-next", "h200", "--speculative-algorithm EAGLE --mem-fraction-static 0.3", {}),
    ("qwen3-next", "h200", f"{_CAPPED} --disaggregation-mode decode", {}),
    (
        "qwen3.5-mtp",
        "b200",
        f"--speculative-algorithm EAGLE {_TREE} --mamba-ssm-dtype bfloat16",
        {},
    ),
    ("qwen3.5-mtp", "h200", "--speculative-algorithm DFLASH", {}),
    ("deepseek-v4", "b200", "", {"environment": {"SGLANG_OPT_USE_ONLINE_COMPRESS": "1"}}),
    ("deepseek-v4", "mi355x", "--enable-deepseek-v4-fp4-indexer", {}),
    ("glm-5", "rtx-5090", "--mem-fraction-static 0.9", {}),
]


def particular() -> Iterator[Case]:
    for name, card, flags, fields in _PARTICULAR:
        kind = next(kind for kind, names in KINDS.items() if name in names.split())
        before = CARDS[card][0] // 1024 * 15 / 16
        case = _on_card(kind, name, card, before, before * 7 / 8) | {"args": flags.split()}
        drafts = [draft for algorithm, draft in _DRAFTS.items() if algorithm in flags.split()]
        yield case | ({"draft": drafts[0]} if drafts else {}) | fields


def drawn(seed: str, draws: int) -> Iterator[Case]:
    """Every config with its defaults, and then so many drawn deployments of each kind."""
    for kind, names in KINDS.items():
        for name in names.split():
            yield _case(random.Random(f"{seed} {name}"), kind, name)
        for number in range(draws):
            chance = random.Random(f"{seed} {kind} {number}")
            case = _case(chance, kind, chance.choice(names.split()))
            yield _with_flags(chance, case)


def _case(chance: random.Random, kind: str, name: str) -> Case:
    card = chance.choice(list(CARDS)[1:] if kind in ("full", "windowed") else list(CARDS)[4:])
    before = int(CARDS[card][0] / 1024 * chance.uniform(0.9, 0.94) * 64) / 64
    after = int(before * chance.choice((0.15, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9)) * 64) / 64
    return _on_card(kind, name, card, before, after)


def _on_card(kind: str, name: str, card: str, before: float, after: float) -> Case:
    case: Case = {"kind": kind, "config": name, "device": card, "args": []}
    case |= {"changes": _CHANGES[name]} if name in _CHANGES else {}
    case |= {"environment": {"SGLANG_USE_AITER": "1"}} if CARDS[card][2] else {}
    return case | {"before_gib": before, "after_gib": after}


def _with_flags(chance: random.Random, case: Case) -> Case:
    args = case["args"]
    for name, (share, values) in (_FLAGS | _OF_A_KIND[case["kind"]]).items():
        if chance.random() < share:
            args += [name, *chance.sample(values.split(), bool(values))]
    ranks = chance.choice((1, 1, 2, 4, 8))
    args += ["--tp-size", str(ranks)] * (ranks > 1)
    if ranks > 1 and chance.random() < 0.3:
        args += ["--attn-dp-size", str(chance.choice((2, ranks)))]
    if chance.random() < 0.12:
        args += ["--pp-size", "2"]
    elif chance.random() < 0.45:
        _speculate(chance, case)
    if CARDS[case["device"]][2]:
        chosen = {n: value for n, (share, value) in _VARIABLES.items() if chance.random() < share}
        case["environment"] |= chosen
    return case


def _speculate(chance: random.Random, case: Case) -> None:
    built_in = case["config"] in _BUILT_IN_DRAFT.split()
    algorithm = chance.choice(("EAGLE3", "EAGLE3", "STANDALONE", "DFLASH", "NGRAM"))
    if built_in and (chance.random() < 0.8 or case["kind"] == "compressed"):
        algorithm = "EAGLE"
    case["args"] += ["--speculative-algorithm", algorithm]
    case |= {"draft": _DRAFTS[algorithm]} if algorithm in _DRAFTS else {}
    if algorithm not in ("NGRAM", "DFLASH") and chance.random() < 0.8:
        tree = chance.choice(("3 1 4", "3 1 4", "2 1 3", "5 4 8")).split()
        names = ("num-steps", "eagle-topk", "num-draft-tokens")
        for name, value in zip(names, tree, strict=True):
            case["args"] += [f"--speculative-{name}", value]
