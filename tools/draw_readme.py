"""Draw docs/plan.svg from what the README's first command really prints."""

import io
import os
import re
import subprocess
import sys
from pathlib import Path

from rich.console import Console
from rich.text import Text

ROOT = Path(__file__).resolve().parents[1]
COMMAND = "kvbudget plan examples/models/qwen3-8b --device h100-80gb"
COLUMNS = 100

env = os.environ | {"FORCE_COLOR": "1", "NO_COLOR": "", "COLUMNS": str(COLUMNS)}
command = [sys.executable, "-m", *COMMAND.split()]
output = subprocess.check_output(command, cwd=ROOT, env=env, encoding="utf-8")
console = Console(record=True, width=COLUMNS, file=io.StringIO(), highlight=False)
console.print(f"$ {COMMAND}", style="bold")
console.print(Text.from_ansi(output.rstrip()))
picture = console.export_svg(title="kvbudget", unique_id="plan")
# rich links its font from a CDN, which an image in a README cannot load.
picture = re.sub(r"@font-face \{.*?\}\s*", "", picture, flags=re.DOTALL)
picture = picture.replace("<svg ", '<svg xml:space="preserve" ', 1)
(ROOT / "docs" / "plan.svg").write_text(picture, encoding="utf-8")
