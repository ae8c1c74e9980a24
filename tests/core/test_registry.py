"""Discovery, in fresh processes: stevedore's in-process caches never expire."""

import json
import os
import subprocess
import sys

import pytest

import kvbudget
from kvbudget_fake import FakeDevice

CARD = """
class Card:
    def mem_get_info(self):
        return {size}, {size}
"""
TOTAL = """
import sys, kvbudget
try:
    print(kvbudget.open_device(*sys.argv[1:]).mem_get_info()[1])
except kvbudget.KVBudgetError as error:
    print(error)
"""


class Site:
    """A folder of installed plugins."""

    def __init__(self, folder):
        self.folder = folder

    def install(self, distribution, name, source):
        (self.folder / f"{distribution}.py").write_text(source)
        info = self.folder / f"{distribution}-1.0.dist-info"
        info.mkdir(exist_ok=True)
        (info / "METADATA").write_text(f"Name: {distribution}\nVersion: 1.0\n")
        points = f"[kvbudget.backends.v1]\n{name} = {distribution}:Card\n"
        (info / "entry_points.txt").write_text(points)

    def run(self, *arguments, **variables):
        # Hiding torch keeps a machine's own accelerator out of these tests.
        (self.folder / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
        cache = str(self.folder / "cache")
        env = os.environ | {"PYTHONPATH": str(self.folder), "XDG_CACHE_HOME": cache} | variables
        return subprocess.check_output([sys.executable, *arguments], env=env, text=True).strip()

    def total(self, *name, **variables):
        return self.run("-c", TOTAL, *name, **variables)

    def backends(self):
        listing = json.loads(self.run("-m", "kvbudget", "devices", "--json"))
        return {backend["name"]: backend for backend in listing["backends"]}


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def test_a_class_with_only_mem_get_info_is_listed_opened_and_detected(site):
    site.install("acme_plugin", "acme", CARD.format(size=4096))
    listed = site.backends()["acme"]
    assert (listed["distribution"], listed["devices"][0]["device"]) == ("acme_plugin", "acme:0")
    assert site.total("acme:0") == site.total() == "4096"


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import absent_driver", "absent_driver"),
        ("assert False, 'no card'", "AssertionError: no card"),
        ("raise SystemExit('giving up')", "giving up"),
        ("Card = 3", "neither a backend"),
    ],
)
def test_a_broken_plugin_shows_its_reason_and_leaves_the_others(site, source, reason):
    site.install("acme_plugin", "acme", source)
    backends = site.backends()
    assert reason in backends["acme"]["reason"]
    assert backends["fake"]["available"]
    assert reason in site.total("acme:0")


def test_duplicate_names_are_an_error_that_names_both(site):
    site.install("first", "acme", CARD.format(size=1))
    site.install("second", "acme", CARD.format(size=2))
    assert {"first", "second", "uninstall"} <= set(site.total("acme:0").replace(";", "").split())


def test_detection_never_picks_the_fake(site):
    assert site.total().startswith("no accelerator found")


def test_detection_asks_between_two_unless_one_is_chosen(site):
    site.install("first", "acme", CARD.format(size=1))
    site.install("second", "zenith", CARD.format(size=2))
    assert "acme and zenith both have devices" in site.total()
    assert site.total(KVBUDGET_DEVICE="zenith:0") == "2"


def test_an_entry_point_edited_in_place_is_found_at_once(site):
    site.install("acme_plugin", "acme", CARD.format(size=1))
    assert site.total("acme:0") == "1"
    site.install("acme_plugin", "renamed", CARD.format(size=1))
    assert site.total("renamed:0") == "1"


def test_importing_opens_no_device_and_imports_no_torch():
    packages = "kvbudget, kvbudget_cuda, kvbudget_ascend, kvbudget_fake, kvbudget.compat.vllm"
    code = f"import sys, {packages}; from kvbudget_fake import *; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"torch", "pynvml", "vllm", "stevedore", "rich", "huggingface_hub"}


def test_an_unknown_backend_lists_the_known_ones():
    with pytest.raises(kvbudget.InputError, match=r"ascend.*cuda.*fake"):
        kvbudget.open_device("tpu:0")


def test_the_innermost_choice_holds_until_its_block_ends():
    outer, inner = FakeDevice(total_bytes=1), FakeDevice(total_bytes=2)
    with kvbudget.use_device(outer, names=["cuda:0"]):
        with kvbudget.use_device(inner):
            assert (kvbudget.open_device(), kvbudget.open_device("cuda:0")) == (inner, outer)
        assert kvbudget.open_device() is outer
