"""Ask the installed vLLM for the answers in tests/planning/cases/, and rewrite its release's file.

    python tools/refresh_vllm_cases.py [--check] [--card CARD] [CONFIG ...]

``--check`` compares instead of writing. ``--seed`` and ``--draws`` ask about other deployments, to
look for faults. kvbudget is not imported, so it cannot sway the answers.
"""

import argparse
import importlib.metadata
import json
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import _vllm_questions as questions
from _vllm_platform import CARDS
from _vllm_reference import Reference

TESTS = Path(__file__).resolve().parents[1] / "tests" / "planning"
Case = dict[str, Any]


def ask(card: str, args: argparse.Namespace) -> list[Case]:
    configs = json.loads((TESTS / "configs.json").read_text())
    reference = Reference(card)
    cases = []
    for drawn in (
        *questions.for_every_config(configs, card),
        *questions.on_every_card(card),
        *questions.particular(card),
        *questions.drawn(configs, card, args.seed, args.draws),
    ):
        if args.names and drawn["config"] not in args.names:
            continue
        question = questions.runnable(drawn, configs[drawn["config"]])
        with tempfile.TemporaryDirectory() as folder:
            config = configs[question["config"]] | question.get("changes", {})
            Path(folder, "config.json").write_text(json.dumps(config))
            answer = reference.verdict(
                folder, question["settings"], question.get("environment", {})
            )
        if "failed" in answer:
            print(f"left out {card} {question}:\n{answer['failed']}", file=sys.stderr)
        else:
            answer.pop("message", None)
            cases.append({"device": card, **question, **answer})
    return cases


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="CONFIG", help="only these; the rest are kept")
    parser.add_argument("--card", choices=CARDS, help="only this one; the rest are kept")
    parser.add_argument("--check", action="store_true", help="exit 1 if any answer has changed")
    parser.add_argument("--seed", help="by default the release's name")
    parser.add_argument("--draws", type=int, default=30, help="drawn deployments for each card")
    args = parser.parse_args()
    release = "vllm-" + ".".join(importlib.metadata.version("vllm").split(".")[:2])
    args.seed = args.seed or release
    path = TESTS / "cases" / f"{release}.jsonl"
    old = path.read_text().splitlines() if path.exists() else []
    cards = [args.card] if args.card else list(CARDS)
    lines = [
        line
        for line, case in zip(old, map(json.loads, old), strict=True)
        if case["device"] not in cards or (args.names and case["config"] not in args.names)
    ]
    for card in cards:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            lines += map(json.dumps, process.submit(ask, card, args).result())
    if args.check:
        return int(sorted(lines) != sorted(old))
    path.write_text("".join(line + "\n" for line in sorted(lines)))
    return 0


if __name__ == "__main__":
    sys.exit(main())
