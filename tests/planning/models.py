"""Configs written from published architecture facts. Those in configs.json have few layers."""

import json
from pathlib import Path

HERE = Path(__file__).parent
CONFIGS = json.loads((HERE / "configs.json").read_text())
# Families with sparse, compressed or delta attention, which only dry runs can build.
RECENT_CONFIGS = json.loads((HERE / "recent-configs.json").read_text())
QWEN3_8B = HERE.parents[1] / "examples" / "models" / "qwen3-8b"
QWEN3_32B = QWEN3_8B.with_name("qwen3-32b")

LLAMA_8B = CONFIGS["llama"] | {"num_hidden_layers": 32}
LLAMA_70B = LLAMA_8B | {
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "num_attention_heads": 64,
    "intermediate_size": 28672,
}
QWEN3_SMALL = CONFIGS["qwen3"] | {"num_hidden_layers": 28, "max_position_embeddings": 40960}
GEMMA3_27B = CONFIGS["gemma3"] | {
    "num_hidden_layers": 62,
    "hidden_size": 5376,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "intermediate_size": 21504,
}
GPT_OSS_120B = CONFIGS["gpt-oss"] | {
    "num_hidden_layers": 36,
    "num_local_experts": 128,
    "quantization_config": {"quant_method": "mxfp4"},
}
OPT_125M = CONFIGS["opt"] | {
    "num_hidden_layers": 12,
    "hidden_size": 768,
    "num_attention_heads": 12,
    "ffn_dim": 3072,
    "word_embed_proj_dim": 768,
    "dtype": "float16",
}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
