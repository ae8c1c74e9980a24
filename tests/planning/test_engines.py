"""Engines and cards as plugins, and the choice among them."""

import json
import os
import subprocess
import sys

import pytest

from kvbudget import DeviceInfo, GiB, InputError, UnsupportedError
from kvbudget.planning import choose_engine, list_engines, plan
from kvbudget_fake import FakeDevice
from tests.planning.models import QWEN3_8B

EXAMPLE = QWEN3_8B.parents[1] / "acme-plugin"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Run Python with the example installed as a wheel, beside an engine that cannot load."""
    pytest.importorskip("hatchling")
    home = tmp_path_factory.mktemp("plugin")
    options = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
    command = [sys.executable, "-m", "pip", "install", *options, "--target", home / "site", EXAMPLE]
    subprocess.run(command, check=True)
    broken = home / "site" / "broken-1.0.dist-info"
    broken.mkdir()
    (broken / "METADATA").write_text("Name: broken\nVersion: 1.0\n")
    (broken / "entry_points.txt").write_text("[kvbudget.engines.v1]\nbroken = absent:engine\n")

    def run(*arguments):
        variables = os.environ | {"PYTHONPATH": str(home / "site")}
        command = [sys.executable, "-m", *map(str, arguments)]
        return subprocess.run(command, env=variables, cwd=home, capture_output=True, text=True)

    run.home = home
    return run


def test_the_example_is_under_sixty_lines():
    files = EXAMPLE / "kvbudget_acme.py", EXAMPLE / "pyproject.toml"
    assert sum(len(path.read_text().splitlines()) for path in files) < 60


def test_a_plugins_card_is_planned_by_its_engines_own_rule(installed):
    found = json.loads(
        installed("kvbudget", "plan", QWEN3_8B, "--device", "Acme X1", "--json").stdout
    )
    assert (found["engine"], found["cache"]["block_size"]) == ("vllm-acme", 128)
    memory = {name: figure["bytes"] for name, figure in found["memory"].items()}
    taken = sum(memory[name] for name in ("context", "weights", "activations", "non_torch"))
    assert memory["kv_cache"] == pytest.approx(0.8 * (94 * GiB - taken), abs=1)


def test_a_plugins_card_serves_pytest_and_fit(installed):
    (installed.home / "test_card.py").write_text(
        "def test_card(fake_device):\n"
        "    assert fake_device.mem_get_info() == (93 << 30, 94 << 30)\n"
        "    fake_device.allocate(1 << 30)\n"
    )
    assert installed("pytest", "--fake-device", "acme-x1", "test_card.py").returncode == 0
    script = "import kvbudget; kvbudget.open_device().allocate(1 << 30)"
    words = "fit", "--json", "--device", "fake:acme-x1", "--", sys.executable, "-c", script
    assert json.loads(installed("kvbudget", *words).stdout)["least"] == 2 * GiB


def test_a_broken_engine_gives_its_reason_and_leaves_the_others(installed):
    assert installed("kvbudget", "plan", QWEN3_8B, "--device", "h200").returncode == 0
    broken = installed("kvbudget", "plan", QWEN3_8B, "--device", "h200", "--engine", "broken")
    assert broken.returncode == 2 and "No module named 'absent'" in broken.stderr


def test_a_bare_name_means_the_newest_release():
    for name in ("vllm", "vllm-ascend"):
        releases = [each.name for each in list_engines() if each.name.rpartition("-")[0] == name]
        assert choose_engine(f" {name.upper()}").name == max(releases)
    assert choose_engine(None, "h200").name == "vllm-0.36"


def test_an_unknown_release_does_not_fall_through_to_another():
    with pytest.raises(InputError, match=r"choose from .*vllm-0\.35"):
        choose_engine("vllm-0.3")


def test_a_platform_that_no_engine_serves_is_refused():
    tpu = FakeDevice(32 * GiB, info=DeviceInfo(name="TPU v6e", platform="tpu"))
    with pytest.raises(UnsupportedError, match="no engine serves TPU v6e"):
        plan(QWEN3_8B, tpu)
    with pytest.raises(UnsupportedError, match="does not serve TPU v6e"):
        plan(QWEN3_8B, tpu, engine="vllm")
    with pytest.raises(UnsupportedError, match=r"choose --engine .*vllm-ascend"):
        plan(QWEN3_8B, "ascend-910b-64gb", engine="vllm")


def test_a_bare_size_is_a_card_of_the_named_engines_platform():
    assert plan(QWEN3_8B, "60GiB", engine="vllm-ascend").cache.block_size == 128


def test_only_a_real_device_is_called_measured():
    bases = [
        plan(QWEN3_8B, FakeDevice(80 * GiB, without=without)).memory.context.basis
        for without in ([], ["simulated"])
    ]
    assert bases == ["estimated", "measured"]
