"""Ask the installed vLLM for the answers in tests/planning/cases/, and rewrite its release's file.

    python tools/refresh_vllm_cases.py [--check] [CONFIG ...]

Every config in tests/planning/configs.json gets two cases, whose settings are drawn from its name.
``--check`` compares instead of writing. kvbudget is not imported, so it cannot sway the answers.
"""

import argparse
import json
import random
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from _vllm_reference import Reference

TESTS = Path(__file__).resolve().parents[1] / "tests" / "planning"
UNSERVED = {("vllm-0.33", "qwen2-windowed")}  # That release cannot start the model.


def draw_settings(name: str, config: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """One case on three stages at the longest length that fits, and one with varied flags."""
    draw = random.Random(name)
    yield (
        "l4",
        {
            "kv_cache_memory_bytes": draw.randrange(1 << 28, 1 << 30),
            "max_model_len": -1,
            "kv_cache_dtype": "fp8",
            "tensor_parallel_size": 2,
            "pipeline_parallel_size": 1 if config.get("num_kv_shared_layers") else 3,
        },
    )
    yield (
        "h100-80gb",
        {
            "kv_cache_memory_bytes": draw.randrange(1 << 32, 1 << 34),
            "max_model_len": draw.randrange(
                500, min(config.get("max_position_embeddings", 1024), 30000)
            ),
            "tensor_parallel_size": draw.choice([1, 4]),
            "kv_cache_dtype": draw.choice([None, None, "fp8_per_token_head"]),
            "block_size": draw.choice([None, 32, 128]),
            "max_num_batched_tokens": draw.choice([None, 1024, 3000]),
            "async_scheduling": draw.choice([None, False]),
            "enable_prefix_caching": False,
        },
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="CONFIG", help="only these; the rest are kept")
    parser.add_argument("--check", action="store_true", help="exit 1 if any answer has changed")
    args = parser.parse_args()
    configs = json.loads((TESTS / "configs.json").read_text())
    reference = Reference()
    path = TESTS / "cases" / f"{reference.engine}.jsonl"
    old = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
    cases = []
    for name, config in configs.items():
        if (reference.engine, name) in UNSERVED:
            continue
        if args.names and name not in args.names:
            cases += [case for case in old if case["config"] == name]
            continue
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            for card, drawn in draw_settings(name, config):
                settings = {key: value for key, value in drawn.items() if value is not None}
                answer = reference.answer(folder, card, settings)
                cases.append({"config": name, "device": card, "settings": settings, **answer})
        print(name, file=sys.stderr)
    if args.check:
        return int(cases != old)
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(case) + "\n" for case in cases))
    return 0


if __name__ == "__main__":
    sys.exit(main())
