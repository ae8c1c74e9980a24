"""What `import kvbudget` costs."""

import os
import subprocess
import sys
import tempfile

ROUNDS = 25
TIMED = "import time; t = time.perf_counter(); import {}; print(time.perf_counter() - t)"


def measure():
    with tempfile.TemporaryDirectory() as cache:
        # Both sides get bytecode, as an installed package has.
        env = {**os.environ, "PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}

        def seconds(module):
            command = [sys.executable, "-c", TIMED.format(module)]
            return float(subprocess.check_output(command, env=env))

        rounds = [(seconds("kvbudget"), seconds("attrs")) for _ in range(ROUNDS)]
    ours, theirs = map(min, zip(*rounds, strict=True))
    return [("import kvbudget / import attrs", ours / theirs, "<= 2")]
