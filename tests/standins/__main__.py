"""Run Python over a freshly built stand-in: `python -m tests.standins ascend -m pytest ...`."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.standins.build import BUILDERS

if len(sys.argv) < 2 or sys.argv[1] not in BUILDERS:
    sys.exit(f"usage: python -m tests.standins {{{','.join(BUILDERS)}}} PYTHON_ARGUMENTS...")
with tempfile.TemporaryDirectory() as folder:
    variables = BUILDERS[sys.argv[1]](Path(folder))
    sys.exit(subprocess.call([sys.executable, *sys.argv[2:]], env=os.environ | variables))
