"""An emulated 8,192-token forward pass of a 70B Llama: its host memory, and its time."""

import json
import resource
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROTOTYPE = ROOT.parent / "shared" / "prototypes" / "fake-device"
ROUNDS = 2
TOKENS = 8192
LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}


def _forward(side: str) -> dict[str, float]:
    """Each side needs its own process, as the prototype changes torch for good."""
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    from kvbudget import GiB
    from kvbudget_fake import FakeDevice, emulate

    with ExitStack() as stack:
        if side == "prototype":
            sys.path.insert(0, str(PROTOTYPE))
            import twin

            twin.carrier("cuda")
        else:
            stack.enter_context(emulate(FakeDevice(total_bytes=160 * GiB)))
        with torch.device("cuda"):
            model = AutoModelForCausalLM.from_config(LlamaConfig(**LLAMA_70B), dtype=torch.bfloat16)
        started = time.process_time()
        with torch.inference_mode():
            tokens = torch.zeros(1, TOKENS, dtype=torch.int64, device="cuda")
            model.eval()(tokens, use_cache=False, logits_to_keep=1)
        seconds = time.process_time() - started
    unit = 1 if sys.platform == "darwin" else 1024
    return {"seconds": seconds, "bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit}


def _in_new_process(side: str) -> dict[str, float]:
    command = [sys.executable, "-B", __file__, side]
    result: dict[str, float] = json.loads(subprocess.check_output(command))
    return result


def measure() -> list[tuple[str, float, str]]:
    ours = [_in_new_process("emulate") for _ in range(ROUNDS)]
    host_bytes = max(each["bytes"] for each in ours)
    rows = [("70B forward pass: the process's peak host memory / 1 GB", host_bytes / 1e9, "< 1")]
    if not PROTOTYPE.is_dir():
        print("The prototype in ../shared is absent, so time is not compared.", file=sys.stderr)
        return rows
    theirs = min(_in_new_process("prototype")["seconds"] for _ in range(ROUNDS))
    ratio = min(each["seconds"] for each in ours) / theirs
    return [*rows, ("70B forward pass: CPU time / the prototype's", ratio, "<= 2")]


if __name__ == "__main__":
    print(json.dumps(_forward(sys.argv[1])))
