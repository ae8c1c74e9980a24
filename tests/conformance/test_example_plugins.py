"""The example plugins, each built and installed as a wheel of its own."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Run Python with both plugins installed beside the project."""
    pytest.importorskip("hatchling")
    home = tmp_path_factory.mktemp("plugins")
    site = home / "site"
    install = [
        "pip",
        "install",
        "--no-index",
        "--no-deps",
        "--no-build-isolation",
        "--no-cache-dir",
    ]
    plugins = [EXAMPLES / "host-plugin", EXAMPLES / "xpu-plugin"]
    subprocess.run([sys.executable, "-m", *install, "--target", site, *plugins], check=True)

    def run(*arguments):
        variables = os.environ | {"PYTHONPATH": str(site), "XDG_CACHE_HOME": str(home)}
        command = [sys.executable, *arguments]
        return subprocess.run(command, env=variables, cwd=home, capture_output=True, text=True)

    return run


def test_host_plugin_conforms(python):
    checked = python("-m", "kvbudget", "check", "host:0", "--json", "--sequences", "2")
    assert checked.returncode == 0, checked.stdout + checked.stderr
    rules = {rule["rule"]: rule for rule in json.loads(checked.stdout)["rules"]}
    assert rules["own_usage_follows_malloc"]["outcome"] == "passed"
    assert "no cached_allocation" in rules["peak_outlives_release"]["reason"]


def test_host_plugins_own_suite_passes(python):
    suite = EXAMPLES / "host-plugin"
    tested = python("-m", "pytest", "-q", "-rs", "-p", "no:cacheprovider", suite)
    assert tested.returncode == 0, tested.stdout
    assert "peak_outlives_release: no cached_allocation" in tested.stdout


def test_plugins_are_listed_with_their_distributions(python):
    report = json.loads(python("-m", "kvbudget", "devices", "--json").stdout)
    backends = {backend["name"]: backend for backend in report["backends"]}
    assert backends["host"]["distribution"] == "kvbudget-host"
    assert backends["host"]["devices"][0]["name"] == "Host memory"
    reason = "torch.xpu finds no device" if find_spec("torch") else "torch is not installed"
    assert backends["xpu"]["devices"] or reason in backends["xpu"]["reason"]
