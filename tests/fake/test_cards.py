import json
import os
import subprocess
import sys

import pytest

from kvbudget import GiB, InputError, MiB, open_device
from kvbudget_fake import backend


def test_the_catalogue_has_the_figures_of_the_public_logs(shared):
    cards = {info.name: key for key, info in backend.devices().items()}
    for name, seen in json.loads((shared / "data" / "devices.json").read_text()).items():
        free, total = open_device(f"fake:{cards[name]}").mem_get_info()
        assert round(total / GiB, 2) in [round(each, 2) for each in seen["totals_seen_gib"]]
        if seen["used_at_start_gib"]:
            assert (total - free) / GiB == pytest.approx(seen["used_at_start_gib"], abs=0.02)


@pytest.mark.parametrize("typed", ["RTX 4090", "rtx_4090", "NVIDIA GeForce RTX 4090", " 4090"])
def test_a_card_is_found_as_people_type_it(typed):
    assert open_device(f"fake:{typed}").describe().name == "RTX 4090"


def test_each_open_gives_a_fresh_card_with_its_options():
    name = "fake:24GiB, allocator=ascend, context=512MiB, expandable_segments=true"
    open_device(name).malloc(GiB)
    device = open_device(name)
    device.allocate(GiB)
    assert device.mem_get_info() == (24 * GiB - 512 * MiB - 1040 * MiB, 24 * GiB)


@pytest.mark.parametrize(
    ("selector", "cause"),
    [
        ("a100", "a100-80gb or a100-40gb"),
        ("h1000", "unknown card"),
        ("24", "add a unit"),
        ("-1GiB", "negative"),
        ("1,5GiB", "comma"),
        ("l4,allocator=tpu", "cuda or ascend"),
        ("l4,colour=red", "NAME=VALUE"),
        ("1GiB,context=2GiB", "does not fit"),
    ],
)
def test_a_bad_selector_names_its_cause(selector, cause):
    with pytest.raises(InputError, match=cause):
        open_device(f"fake:{selector}")


PLUGIN = """
from kvbudget import GiB
from kvbudget.cards import Card

def cards():
    properties = {"multi_processor_count": 7}
    yield Card(key="acme-1", platform="acme", total_bytes=3 * GiB, context_bytes=GiB // 4,
               driver_name="ACME One", properties=properties)
"""
USES_THE_CARD = """
import importlib.util, kvbudget

def test_card():
    kvbudget.open_device("acme:0").allocate(kvbudget.GiB)
    if importlib.util.find_spec("torch"):
        import torch
        card = torch.cuda.get_device_properties(0)
        assert (card.name, card.multi_processor_count) == ("ACME One", 7)
"""


def test_a_plugins_card_serves_pytest_and_fit(tmp_path):
    (tmp_path / "acme.py").write_text(PLUGIN)
    (tmp_path / "test_card.py").write_text(USES_THE_CARD)
    (metadata := tmp_path / "acme-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[kvbudget.backends.v1]\nacme = acme\n")
    variables = {"PYTHONPATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}

    def python(*words):
        command = [sys.executable, *words]
        return subprocess.check_output(command, cwd=tmp_path, env=os.environ | variables)

    assert b"1 passed" in python("-m", "pytest", "--fake-device", "acme-1")
    job = "import kvbudget; kvbudget.open_device('acme:0').allocate(1 << 30)"
    fit = "-m", "kvbudget", "fit", "--json", "--device", "fake:acme-1", "--", sys.executable
    assert json.loads(python(*fit, "-c", job))["least"] == 5 << 28
