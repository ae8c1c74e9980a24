"""Published serve commands, chosen at random. Run with -rP to see those without a verdict."""

import json
import random

import pytest

from kvbudget import KVBudgetError
from kvbudget.cards import find_card
from kvbudget.planning import dry_run
from kvbudget.planning.emulated import Session

pytestmark = [pytest.mark.dry_run, pytest.mark.timeout(7200)]

SAMPLE, SEED = 60, 1


def sample(shared):
    """A command that names no card gets an H200."""
    with (shared / "data" / "commands.jsonl").open() as lines:
        rows = [json.loads(line) | {"line": number} for number, line in enumerate(lines, 1)]
    rows = [row | {"device": row["device"] or "h200"} for row in rows if row["engine"] == "vllm"]
    rows = [row for row in rows if row["model"] and not row.get("draft_config_missing")]
    rows = [row for row in rows if find_card(row["device"]).platform == "cuda"]
    chosen = random.Random(SEED).sample(rows, SAMPLE)
    return sorted(chosen, key=lambda row: (row["device"], sorted(row["env"].items())))


def start(row, shared, folder, session, **options):
    args = list(row["args"])
    if row.get("config_file"):
        (path := folder / "config.yaml").write_text(row["config_file"])
        args[args.index("--config") + 1] = str(path)
    model = shared / "data" / row["model"]
    options |= {"engine": "vllm-0.36.0", "environment": row["env"], "session": session}
    return dry_run(model, row["device"], args=args, **options)


def test_nine_in_ten_get_the_engines_verdict(shared, tmp_path):
    unanswered = 0
    with Session() as session:
        for row in sample(shared):
            try:
                start(row, shared, tmp_path, session)
            except KVBudgetError as error:
                unanswered += 1
                print(f"line {row['line']}, {row['model']}: {error}")
    assert unanswered <= SAMPLE // 10
