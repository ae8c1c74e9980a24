"""What the plugin adds to pytest's start-up when no test uses it."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 31


def _seconds(folder: str, *options: str) -> float:
    # Other installed plugins would pad both sides, and flatter the ratio.
    env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-q", *options]
    started = time.perf_counter()
    subprocess.run(command, cwd=folder, env=env, check=True, capture_output=True)
    return time.perf_counter() - started


def measure() -> list[tuple[str, float, str]]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_one.py").write_text("def test_one():\n    assert 1 + 1 == 2\n")
        _seconds(folder, "-p", "kvbudget", "--fake-device=1GiB")  # Fails unless the plugin loads.
        rounds = [(_seconds(folder, "-p", "kvbudget"), _seconds(folder)) for _ in range(ROUNDS)]
    ratio = statistics.median(loaded / absent for loaded, absent in rounds)
    return [("pytest start-up with the plugin unused / without it", ratio, "<= 1.1")]
