"""Ask the installed SGLang for the answers in tests/sglang/cases/, and rewrite its release's files.

    python tools/refresh_sglang_cases.py [--check]

``--check`` compares instead of writing. ``--seed`` and ``--draws`` ask about other deployments, to
look for faults. kvbudget is not imported, so it cannot sway the answers.
"""

import argparse
import importlib.metadata
import json
import os
import sys
from pathlib import Path

import _sglang_questions as questions
import _sglang_reference as reference

TESTS = Path(__file__).resolve().parents[1] / "tests"
CONFIGS = ("planning/configs.json", "planning/recent-configs.json", "sglang/configs.json")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--check", action="store_true", help="exit 1 if any answer has changed")
    parser.add_argument("--seed", help="by default the release's name")
    parser.add_argument("--draws", type=int, default=40, help="deployments of each kind of pool")
    parser.add_argument("--into", type=Path, default=TESTS / "sglang" / "cases", metavar="FOLDER")
    args = parser.parse_args()
    release = "sglang-" + ".".join(importlib.metadata.version("sglang").split(".")[:2])
    configs = {}
    for name in CONFIGS:
        configs |= json.loads((TESTS / name).read_text())
    reference.load()
    lines, failed = [], False
    for case in (*questions.particular(), *questions.drawn(args.seed or release, args.draws)):
        answer = reference.ask(case, configs)
        if "failed" in answer:
            print(f"no answer to {case}:\n{answer['failed']}", file=sys.stderr)
            failed = True
        else:
            lines.append(json.dumps(case | answer) + "\n")
    written = {
        args.into / f"{release}.jsonl": "".join(lines),
        args.into / f"{release}-flags.json": json.dumps(reference.flags(), sort_keys=True) + "\n",
    }
    if args.check:
        return int(any(path.read_text() != text for path, text in written.items()))
    for path, text in written.items():
        path.write_text(text)
    return int(failed)


if __name__ == "__main__":
    status = main()
    sys.stderr.flush()
    os._exit(status)  # SGLang's imports print pages of leaked bindings at a normal exit.
