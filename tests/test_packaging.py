import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
SOURCE_ROOTS = [ROOT / "core", *ROOT.glob("backends/*"), *ROOT.glob("engines/*")]
PLAN = """
import sys
sys.modules["torch"] = None
import kvbudget, kvbudget_fake
from kvbudget.cli._main import main
assert all(package.__file__.startswith(sys.argv[1]) for package in (kvbudget, kvbudget_fake))
sys.exit(main(["plan", sys.argv[2], "--device", "h100-80gb", "--json"]))
"""


def test_the_wheel_holds_every_package_and_plans_without_torch_or_the_checkout(tmp_path):
    builder = pytest.importorskip("hatchling.builders.wheel").WheelBuilder(str(ROOT))
    (wheel,) = builder.build(directory=str(tmp_path), versions=["standard"])
    site = tmp_path / "site"
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    packages = {path.name for path in site.iterdir() if path.suffix != ".dist-info"}
    assert packages == {
        path.parent.name for root in SOURCE_ROOTS for path in root.glob("*/py.typed")
    }

    command = [sys.executable, "-c", PLAN, site, ROOT / "examples" / "models" / "qwen3-8b"]
    env = os.environ | {"PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1"}
    assert json.loads(subprocess.check_output(command, cwd=tmp_path, env=env))["fits"]
