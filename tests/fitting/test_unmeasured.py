"""Work that `fit` did not measure never counts as fitting, and its marker is the guard's figure."""

import os
import shlex
import signal
import subprocess
import sys
import textwrap
import time
from importlib.util import find_spec

import psutil
import pytest

from kvbudget import GiB, MiB
from kvbudget.fitting import fit
from tests.fitting.processes import survivors

OPENING = """
import asyncio, gc, kvbudget, multiprocessing, os, pytest, subprocess, sys, threading
from kvbudget import GiB, MiB
device = kvbudget.open_device()
"""
CHILD = "import kvbudget; kvbudget.open_device().allocate(8 << 30)"
needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(autouse=True)
def only_this_plugin(monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_PLUGINS", "kvbudget_fake.pytest_plugin")


@pytest.fixture
def job(script):
    def run(source, device="fake:24GiB"):
        return fit(script(OPENING.replace(" pytest,", "") + textwrap.dedent(source))[1:], device)

    return run


def in_shell(*words):
    return f"os.system({shlex.join(words)!r})"


@pytest.mark.parametrize(
    "start",
    [
        f"subprocess.run([sys.executable, '-c', {CHILD!r}], env={{}})",
        f"subprocess.run([sys.executable, '-c', {CHILD!r}], env=os.environ | {{'PYTHONPATH': ''}})",
        f"os.environ.clear(); subprocess.run([sys.executable, '-c', {CHILD!r}])",
        pytest.param(
            in_shell("env", "-i", "KVBUDGET_DEVICE=fake:24GiB", sys.executable, "-c", CHILD),
            marks=on_linux,
        ),
        in_shell(sys.executable, "-I", "-c", CHILD),
    ],
    ids=["empty", "path", "cleared", "shell", "isolated"],
)
def test_a_child_that_lost_its_environment_is_counted(job, start):
    assert job(f"device.allocate(GiB)\n{start}").least == 9 * GiB


@on_linux
@pytest.mark.parametrize(
    "child", [CHILD, pytest.param("import torch; torch.ones(2)", marks=needs_torch)]
)
def test_a_child_that_never_got_the_card_leaves_no_answer(job, child):
    found = job("device.allocate(GiB)\n" + in_shell("env", "-i", sys.executable, "-c", child))
    assert (found.status, found.least, found.marker) == ("inconclusive", None, None)
    assert "PYTHONPATH" in found.reason


@pytest.mark.parametrize(
    "start",
    [
        "thread = threading.Thread(target=work); thread.start(); thread.join()",
        "async def task(): work()\n"
        "async def main(): await asyncio.wait([asyncio.create_task(task())])\n"
        "asyncio.run(main())",
        "child = multiprocessing.get_context('fork').Process(target=work)\n"
        "child.start(); child.join()",
    ],
    ids=["thread", "task", "child"],
)
def test_running_out_in_the_background_is_too_little(job, start):
    found = job(f"def work(): device.allocate(30 * GiB)\n{start}\ndevice.allocate(MiB)")
    assert found.status == "too_little"


@pytest.mark.parametrize(
    ("settings", "mebibytes", "method"),
    [
        ("", 6000, "replay"),
        ("expandable_segments:True", 3080, "replay"),
        ("max_split_size_mb:128", 3064, "replay"),
        ("per_process_memory_fraction:0.5", 12000, "replay"),
        ("per_process_memory_fraction:0.5,garbage_collection_threshold:0.9", 12000, "rerun"),
    ],
)
def test_the_allocators_settings_are_obeyed(job, monkeypatch, settings, mebibytes, method):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", settings)
    found = job(
        """
        device.release(device.allocate(3000 * MiB))
        device.allocate(64 * MiB), device.allocate(3000 * MiB)
        """
    )
    assert (found.least, found.method) == (mebibytes * MiB, method)


SUITE = """
@pytest.fixture
def weights():
    handle = device.allocate(8 * GiB)
    yield
    device.release(handle)

class Litter:
    def __init__(self):
        self.handle, self.cycle = device.allocate(GiB), self
    def __del__(self):
        device.release(self.handle)

def test_small(weights):
    device.release(device.allocate(200 * MiB))

def test_litters():
    gc.disable()
    Litter()

def test_after_litter():
    gc.collect()
    device.release(device.allocate(600 * MiB))
    device.free(device.malloc(100 * MiB))

def test_idle(weights):
    pass
"""
MEASURING = """
import pytest
from kvbudget.testing import memory_guard

@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    with memory_guard(leak="1TiB") as guard:
        yield
    print("guard", item.name, guard.used_bytes)
"""


def test_each_tests_figure_is_what_the_guard_measures(script):
    *_, path = script(OPENING + SUITE, "test_suite.py")
    command = [sys.executable, "-m", "pytest", "-s", path]
    found = fit(command, "fake:l4")
    figures = {test.name.partition("::")[2]: test.used_bytes for test in found.tests}
    script(MEASURING, "conftest.py")
    output = subprocess.check_output([*command, "--fake-device", "l4"], text=True)
    rows = [line.split()[-2:] for line in output.splitlines() if "guard test_" in line]
    assert figures == {name: int(used) for name, used in rows}
    assert list(figures.values()) == [200 * MiB, GiB, 700 * MiB, 0]
    assert (found.runs, found.marker) == (1, '@pytest.mark.memory_guard("1024MiB", tolerance=1.1)')
    assert found.tests[0].peak_bytes > 8 * GiB


def test_no_marker_is_given_for_memory_that_a_marker_cannot_see(cli, script):
    *_, path = script(OPENING + SUITE, "test_suite.py")
    command = "--", sys.executable, "-m", "pytest", path, "-k", "idle"
    result = cli("fit", "--device", "fake:l4", "--per-test", *command)
    assert (result.code, "memory_guard" in result.out) == (0, False)
    assert "test_idle used 0 B" in result.out


def test_on_a_real_card_the_guard_itself_measures_the_tests(script, monkeypatch):
    class Card:
        readings = 0

        def mem_get_info(self):
            self.readings += 1
            return (4 * GiB if self.readings % 8 < 4 else GiB), 4 * GiB

    monkeypatch.setenv("KVBUDGET_DEVICE", "fake:l4")
    *_, path = script(OPENING + SUITE, "test_suite.py")
    found = fit([sys.executable, "-m", "pytest", path, "-k", "small"], Card())
    assert (found.method, found.runs, found.least) == ("sampling", 2, 3 * GiB)
    assert found.marker == '@pytest.mark.memory_guard("200MiB", tolerance=1.1)'


@on_linux
@pytest.mark.parametrize("whole_group", [False, True])
def test_nothing_outlives_a_killed_fit(tmp_path, whole_group):
    (scratch := tmp_path / "scratch").mkdir()
    note = f"echo $$ >> {tmp_path}/pids; exec sleep 100"
    shell = f"sh -c 'trap \"\" TERM; {note}' & (env -i setsid sh -c '{note}' &); {note}"
    command = [sys.executable, "-m", "kvbudget", "fit", "--device", "fake:l4", "--", "sh", "-c"]
    (pids := tmp_path / "pids").touch()
    environment = os.environ | {"TMPDIR": str(scratch)}
    with subprocess.Popen([*command, shell], env=environment, start_new_session=True) as parent:
        while len(pids.read_text().split()) < 3 and parent.poll() is None:
            time.sleep(0.01)
        family = psutil.Process(parent.pid).children(recursive=True)
        assert len(family) >= 3 and list(scratch.iterdir())
        (os.killpg if whole_group else os.kill)(parent.pid, signal.SIGKILL)
    assert (survivors(family), list(scratch.iterdir())) == ([], [])
