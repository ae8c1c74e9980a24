"""Dry-run the deployments in tests/planning/deployments/ under vLLM 0.36, and keep the answers.

    python tools/refresh_dry_runs.py [--python VENV] [--again] [WORD ...]

Only new or changed deployments run, unless --again is given. Words choose them by name.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs

from kvbudget import KVBudgetError
from kvbudget.cards import find_card
from kvbudget.planning import Verdict, dry_run
from kvbudget.planning.emulated import Session

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

from tests.planning.deployments.deployment import (  # noqa: E402
    ANSWERS,
    FIXED_BYTES,
    Deployment,
    read_answers,
)

_FIXED = "fixed cache: "
_FIGURES = "context", "weights", "activations", "non_torch", "graphs", "kv_cache"
_CACHE = "block_size", "num_blocks", "kv_tokens", "blocks_per_request", "block_bytes"


def ask(
    deployment: Deployment,
    python: str | None,
    session: Session,
    lines: list[str],
    rules: Sequence[Path] = (),
) -> dict[str, Any]:
    """``lines`` receives the engine's log."""
    with tempfile.TemporaryDirectory() as folder:
        model, args = deployment.write(folder)
        verdict = dry_run(
            model,
            deployment.card,
            engine="vllm-0.36",
            python=python,
            args=args,
            advice=False,
            environment={"FIXED_CACHE_BYTES": str(FIXED_BYTES), **(deployment.environment or {})},
            rules=[HERE / "_fixed_cache.py", *rules],
            log=lines.append,
            session=session,
        )
    answer = {"name": deployment.name, "digest": deployment.digest, **_figures(verdict)}
    # `plan` shares these constants, so answers that name them outlast a new fit.
    answer["overheads"] = attrs.asdict(find_card(deployment.card).overheads)
    for line in lines:
        if line.startswith(_FIXED):
            answer["fixed"] = json.loads(line.removeprefix(_FIXED))
    return answer


def _figures(verdict: Verdict) -> dict[str, Any]:
    figures: dict[str, Any] = {"fits": verdict.fits}
    if verdict.memory:
        figures["memory"] = {name: getattr(verdict.memory, name).bytes for name in _FIGURES}
    if verdict.cache:
        figures["cache"] = {name: getattr(verdict.cache, name) for name in _CACHE}
    return figures if verdict.fits else figures | {"phase": verdict.phase}


def write_answers(deployments: Sequence[Deployment], answers: dict[str, Any]) -> None:
    kept = {json.dumps(answers[each.digest]) for each in deployments if each.digest in answers}
    ANSWERS.write_text("".join(line + "\n" for line in sorted(kept)))


def main() -> int:
    from tests.planning.deployments.generated import DEPLOYMENTS

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", metavar="WORD", help="only names with all of these")
    parser.add_argument("--python", help="an environment with vLLM 0.36; by default one is built")
    parser.add_argument("--again", action="store_true", help="also those that have an answer")
    args = parser.parse_args()
    answers, failures = read_answers(), 0
    chosen = [
        each
        for each in DEPLOYMENTS
        if all(word in each.name for word in args.words)
        and (args.again or each.digest not in answers)
    ]
    with Session() as session:
        # Another card, or other variables, have vLLM imported again.
        for each in sorted(chosen, key=lambda each: (each.card, str(each.environment))):
            print(each.name, flush=True)
            try:
                answers[each.digest] = ask(each, args.python, session, [])
            except KVBudgetError as error:
                print(f"  no answer: {error}", file=sys.stderr)
                failures += 1
            write_answers(DEPLOYMENTS, answers)
    write_answers(DEPLOYMENTS, answers)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
