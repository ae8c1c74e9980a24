"""A snapshot against the calls that vLLM's MemorySnapshot makes, on torch_npu's real allocator.

`python -m benchmarks.bench_snapshot DEVICE` prints both times for any torch device.
"""

import importlib.util
import json
import subprocess
import sys
import timeit
from pathlib import Path

import kvbudget


def measure() -> list[tuple[str, float, str]]:
    if not importlib.util.find_spec("torch_npu"):
        print("snapshot needs torch_npu: nox -s benchmark_snapshot runs it.", file=sys.stderr)
        return []
    standin = [sys.executable, "-m", "tests.standins", "ascend"]
    output = subprocess.check_output(
        [*standin, "-m", "benchmarks.bench_snapshot", "ascend:0"],
        cwd=Path(__file__).parents[1],
        text=True,
    )
    times = json.loads(output.splitlines()[-1])
    ratio = times["vllm_us"] / times["kvbudget_us"]
    return [("snapshot: times faster than MemorySnapshot's calls", ratio, ">= 5")]


def _time_both(name: str) -> dict[str, float]:
    import torch

    device = kvbudget.open_device(name)
    device.allocate(kvbudget.MiB)
    with device.torch_device() as torch_name:
        target = torch.device(torch_name)

    def vllm() -> None:
        torch.accelerator.memory_stats(target)
        torch.accelerator.get_memory_info(target)
        torch.accelerator.memory_reserved(target)

    def ours() -> None:
        kvbudget.snapshot(device, settle=False, own_usage=False)

    # Taking turns exposes both sides to the same load.
    rounds = [[timeit.timeit(call, number=100) for call in (vllm, ours)] for _ in range(50)]
    vllm_us, kvbudget_us = (min(seconds) / 100 * 1e6 for seconds in zip(*rounds, strict=True))
    return {"vllm_us": vllm_us, "kvbudget_us": kvbudget_us}


if __name__ == "__main__":
    print(json.dumps(_time_both(sys.argv[1])))
