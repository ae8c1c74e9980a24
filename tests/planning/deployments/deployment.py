"""One deployment, and the file of the answers that dry runs gave."""

import hashlib
import json
import shlex
from pathlib import Path
from typing import NamedTuple

from tests.planning.models import CONFIGS, HERE, RECENT_CONFIGS, json_lines

ANSWERS = HERE / "cases" / "dry-run-0.36.jsonl"
FIXED_BYTES = 12_345_678_901


class Deployment(NamedTuple):
    """``changes`` replace fields of the named config, and ``variant`` says how.

    The word DRAFT in ``flags`` stands for a folder that holds the config ``draft``.
    """

    config: str
    card: str
    flags: str = ""
    variant: str = ""
    changes: dict | None = None
    draft: dict | None = None
    environment: dict | None = None

    @property
    def fields(self):
        return (CONFIGS | RECENT_CONFIGS)[self.config] | (self.changes or {})

    @property
    def name(self):
        variables = [f"{key}={value}" for key, value in (self.environment or {}).items()]
        words = self.config, self.variant, self.card, *variables, self.flags
        return " ".join(filter(None, words))

    @property
    def digest(self):
        question = self.fields, self.card, self.flags, self.draft, self.environment
        return hashlib.sha256(json.dumps(question, sort_keys=True).encode()).hexdigest()[:12]

    def write(self, folder):
        """Give the model's folder and the command's arguments."""
        for name, fields in ("model", self.fields), ("draft", self.draft):
            if fields:
                Path(folder, name).mkdir()
                Path(folder, name, "config.json").write_text(json.dumps(fields))
        draft = str(Path(folder, "draft"))
        words = shlex.split(self.flags)
        return Path(folder, "model"), [word.replace("DRAFT", draft) for word in words]


def read_answers(path=ANSWERS):
    return {each["digest"]: each for each in json_lines(path)} if path.exists() else {}
