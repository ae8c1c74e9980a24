"""A whole dry run against importing vLLM's worker. The first time, this builds 9 GB of vLLM."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from kvbudget.planning.emulated import list_environments

ENGINE, ROUNDS = "vllm-0.36.0", 2
LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
DEEPSEEK_V4_PRO = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "dtype": "bfloat16",
    "num_hidden_layers": 61,
    "hidden_size": 7168,
    "vocab_size": 129280,
    "max_position_embeddings": 1 << 20,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 1 << 16},
    "num_attention_heads": 128,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1536,
    "o_lora_rank": 1024,
    "o_groups": 16,
    "sliding_window": 128,
    "compress_ratios": [128, 128, *[4, 128] * 29, 4, 0],
    "compress_rope_theta": 160000,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 1024,
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "n_routed_experts": 384,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "num_hash_layers": 3,
    "moe_intermediate_size": 3072,
    "expert_dtype": "fp4",
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "hidden_act": "silu",
    "swiglu_limit": 10.0,
    "rms_norm_eps": 1e-6,
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "scale_fmt": "ue8m0",
    },
}


def _resident_bytes(root):
    total = 0
    with suppress(psutil.Error):
        for each in root, *root.children(recursive=True):
            total += each.memory_info().rss
    return total


def _cost(command, **variables):
    """Give the CPU time of a command's processes, and the most memory that they held together."""
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | variables
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
        root, sampled = psutil.Process(process.pid), 0
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            sampled = max(sampled, _resident_bytes(root))
            time.sleep(0.2)
        _, process.returncode, usage = ended
        output.seek(0)
        assert process.returncode == 0, output.read().decode()
    return usage.ru_utime + usage.ru_stime, max(sampled, 1024 * usage.ru_maxrss)


def _dry_run(folder, config, *flags):
    Path(folder, "config.json").write_text(json.dumps(config))
    return _cost([sys.executable, "-m", "kvbudget", "dry-run", folder, "--engine", ENGINE, *flags])


def measure():
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as bytecode:

        def llama():
            return _dry_run(folder, LLAMA_8B, "--device", "h100-80gb")

        def importing():
            [python] = (each.python for each in list_environments() if each.name == ENGINE)
            command = [python, "-c", "import vllm.v1.worker.gpu_worker, os; os._exit(0)"]
            return _cost(command, PYTHONPYCACHEPREFIX=bytecode, VLLM_NO_USAGE_STATS="1")

        # The first round compiles each side's bytecode.
        _, *rounds = [(llama(), importing()) for _ in range(1 + ROUNDS)]
        (ours, held), (theirs, _) = map(min, zip(*rounds, strict=True))
        label = f"a warm dry run of Llama-3.1-8B / importing vLLM's worker ({theirs:.1f} s)"
        yield f"{label}: CPU time", ours / theirs, "<= 2"
        yield "that dry run: peak host memory / 1 GB", held / 1e9, "< 2"
        flags = "--device h200 -tp 8 --max-model-len 32768 --kv-cache-dtype fp8".split()  # noqa: SIM905
        _, held = _dry_run(folder, DEEPSEEK_V4_PRO, *flags)
        yield "DeepSeek-V4-Pro on eight cards: peak host memory / 1 GB", held / 1e9, "< 3"
