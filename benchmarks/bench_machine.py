"""Several cards: what they cost one card, a 70B training step on 64 ranks, and growth."""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FIRST_RELEASE = "34bd961"
ROUNDS = 3
SMALL_LLAMA = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "vocab_size": 1000,
}
WORKER = """
import kvbudget
device = kvbudget.open_device()
for size in range(1, 2000):
    device.release(device.allocate(size << 20))
    device.empty_cache()
"""


def _llama(config, device):
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    with torch.device(device):
        return AutoModelForCausalLM.from_config(LlamaConfig(**config), dtype=torch.bfloat16)


def _train(model, steps, length):
    import torch

    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        tokens = torch.randint(1000, (1, length), device="cuda")
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def _timed(work):
    started = time.process_time()
    work()
    return time.process_time() - started


def one_card():
    """This also runs on the first release, so it uses only what that has."""
    import torch
    from bench_emulation import LLAMA_70B

    from kvbudget import GiB
    from kvbudget_fake import FakeDevice, emulate

    def churn(device):
        for size in range(100_000):
            device.release(device.allocate(1 + size * 512 % 2**24))

    seconds = {"allocations without torch": _timed(lambda: churn(FakeDevice(GiB)))}
    with emulate(FakeDevice(160 * GiB)):
        small, large = _llama(SMALL_LLAMA, "cuda"), _llama(LLAMA_70B, "cuda")
        seconds["training a small model"] = _timed(lambda: _train(small, 5, 64))
        with torch.inference_mode():
            tokens = torch.zeros(1, 8192, dtype=torch.int64, device="cuda")
            forward = _timed(lambda: large(tokens, use_cache=False, logits_to_keep=1))
    return seconds | {"a 70B forward pass": forward}


def sharded_step():
    import torch.distributed as dist
    from bench_emulation import LLAMA_70B
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from kvbudget import open_device
    from kvbudget_fake import emulate

    with emulate(open_device("fake:h100-80gb")):
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=64)
        model = _llama(LLAMA_70B, "meta")
        for module in *model.model.layers, model:
            fully_shard(module)
        model.to_empty(device="cuda").gradient_checkpointing_enable()
        _train(model.train(), 1, 8192)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def cards_in_one_process():
    import torch

    from kvbudget import open_device
    from kvbudget_fake import emulate

    def pipeline(count):
        with emulate(open_device(f"fake:l4,count={count}")):
            stages = [torch.nn.Linear(8192, 8192, device=each) for each in range(count)]
            for _ in range(50):
                batch = torch.randn(4096, 8192, device=0)
                for stage in stages:
                    batch = stage(batch.to(stage.weight.device)).relu()
                batch.sum().backward()

    def peak_bytes(count):
        tracemalloc.start()
        pipeline(count)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    pipeline(20)
    rounds = [[_timed(lambda n=n: pipeline(n)) for n in (2, 20)] for _ in range(ROUNDS)]
    few, many = map(min, zip(*rounds, strict=True))
    return {"time": many / few, "host memory": peak_bytes(20) / peak_bytes(2)}


def _a_process_for_each_card(count):
    """Return the CPU time of the whole run."""
    from kvbudget.fitting import run

    each = 'for card in $(seq 0 $1); do CUDA_VISIBLE_DEVICES=$card "$0" -c "$2" & done; wait'
    before = os.times()
    result = run(
        ["sh", "-c", each, sys.executable, str(count - 1), WORKER], f"fake:l4,count={count}"
    )
    assert all(result.card_peak_bytes)
    return sum(os.times()[:4]) - sum(before[:4])


def _in_new_process(function, sources=()):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sources))}
    command = [sys.executable, __file__, function.__name__]
    return json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])


def _against_the_first_release():
    archive = subprocess.run(["git", "archive", FIRST_RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        print("The first release is not in this checkout's history.", file=sys.stderr)
        return
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "x", "-C", folder], input=archive.stdout, check=True)
        then = [Path(folder, "core"), *Path(folder).glob("backends/*")]
        rounds = [[_in_new_process(one_card, each) for each in ((), then)] for _ in range(ROUNDS)]
    for work in rounds[0][0]:
        ours, theirs = (min(each[work] for each in side) for side in zip(*rounds, strict=True))
        yield f"one card, {work}: CPU time / the first release's", ours / theirs, "<= 1.1"


def measure():
    yield from _against_the_first_release()
    host_bytes = _in_new_process(sharded_step)
    yield "one of 64 ranks of a 70B FSDP step: peak host memory / 1 GB", host_bytes / 1e9, "< 1.5"
    for name, ratio in _in_new_process(cards_in_one_process).items():
        yield f"a pipeline over 20 cards / over 2: {name}", ratio, "<= 10"
    rounds = [[_a_process_for_each_card(count) for count in (2, 20)] for _ in range(ROUNDS)]
    few, many = map(min, zip(*rounds, strict=True))
    yield "a process on each of 20 cards / of 2: CPU time", many / few, "<= 10"


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]]()))
