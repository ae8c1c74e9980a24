"""`kvbudget run`, and the cards that the processes of a run share."""

import json
import os
import pickle
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from kvbudget import GiB, InputError, MiB
from kvbudget.cli._main import main
from kvbudget.fitting import fit, run
from tests.fitting.processes import survivors

OPENING = """
import kvbudget, os, signal, subprocess, sys
from kvbudget import GiB, MiB

def start(source, **variables):
    source = f"import kvbudget, sys; device = kvbudget.open_device(); {source}; print(); input()"
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    child = subprocess.Popen([sys.executable, "-uc", source], env=os.environ | variables, **pipes)
    child.stdout.readline()
    return child
"""
RUN = "import sys, kvbudget.fitting as f; sys.exit(f.run(sys.argv[1:], 'fake:l4').exit_status)"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc")


@pytest.fixture
def job(script):
    return lambda source: script(OPENING + textwrap.dedent(source))[1:]


@pytest.fixture
def command_line(capfd):
    def call(*words):
        return main(["run", *map(str, words)]), *capfd.readouterr()

    return call


def test_it_exits_as_the_command_does_and_ends_with_each_cards_peak(command_line, job):
    source = "kvbudget.open_device('cuda:1').allocate(GiB); print('own output'); sys.exit(7)"
    words = "--device", "fake:4GiB,count=2", "--", *job(source)
    status, out, err = command_line(*words)
    assert (status, out) == (7, "own output\n")
    assert err.splitlines()[-1].endswith("card 1: peak 1.00 GiB of 4.00 GiB")
    status, out, _ = command_line("--json", *words)
    assert (status, json.loads(out)["card_peak_bytes"]) == (7, [0, GiB])
    assert run(["sh", "-c", "kill -9 $$"], "fake:l4").exit_status == 128 + signal.SIGKILL


def test_processes_share_a_card_and_a_dead_ones_memory_comes_back(job):
    source = """
        device = kvbudget.open_device()
        first = start("device.allocate(15 << 30)")
        assert b"out of memory" in start("device.allocate(15 << 30)").stderr.read()
        assert device.mem_get_info()[0] == (24 - 15 - 2) * GiB
        assert (device.process_bytes(), device.process_bytes([first.pid])) == (GiB, 16 * GiB)
        first.kill(), first.wait()
        assert device.process_bytes([first.pid]) is None
        device.allocate(23 * GiB)
    """
    result = run(job(source), "fake:24GiB,context=1GiB")
    assert (result.exit_status, result.card_peak_bytes, result.notes) == (0, (24 * GiB,), ())


def test_racing_processes_never_take_more_than_the_card(job, capfd):
    source = """
        children = []
        for _ in range(4):
            if not (pid := os.fork()):
                device, taken = kvbudget.open_device(), 0
                try:
                    while device.malloc(MiB):
                        taken += 1
                finally:
                    os.write(1, b"%d " % taken)
                    os.kill(os.getpid(), signal.SIGSTOP)
            children.append(pid)
        for pid in children:
            os.waitpid(pid, os.WUNTRACED)
        for pid in children:
            os.kill(pid, signal.SIGKILL)
    """
    assert run(job(source), "fake:2000MiB").card_peak_bytes == (2000 * MiB,)
    assert sum(map(int, capfd.readouterr().out.split())) == 2000


def test_each_process_sees_the_cards_that_its_variable_names(job, monkeypatch):
    source = """
        child = start("device.allocate(1 << 30)", CUDA_VISIBLE_DEVICES="2")
        kvbudget.open_device("cuda:1").allocate(2 * GiB)
        child.communicate(b"\\n")
    """
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,0")
    assert run(job(source), "fake:4GiB,count=4").card_peak_bytes == (2 * GiB, 0, GiB, 0)
    found = fit(job(source), "fake:4GiB,count=4")
    assert (found.least, found.card_peak_bytes) == (2 * GiB, (2 * GiB, 0, GiB, 0))
    lone = job("kvbudget.open_device('cuda:0').allocate(GiB)")
    assert run(lone, "fake:4GiB").card_peak_bytes == (GiB,)


def test_one_snapshot_holds_every_process(job, tmp_path):
    source = """
        def load_weights():
            kvbudget.open_device().allocate(2 * GiB)

        start("device.allocate(1 << 30)").communicate(b"\\n")
        start("device.allocate(3 << 30)", CUDA_VISIBLE_DEVICES="1").communicate(b"\\n")
        load_weights()
    """
    for _ in "new", "replaced":
        run(job(source), "fake:l4,count=2", snapshot=tmp_path / "run.pickle")
    assert "No snapshot" in run(job("pass"), "fake:l4", snapshot=tmp_path / "run.pickle").notes[-1]
    snapshot = pickle.loads((tmp_path / "run.pickle").read_bytes())
    first, second = (
        [e for e in each if e["action"] == "alloc"] for each in snapshot["device_traces"]
    )
    assert [each["size"] // GiB for each in (*first, *second)] == [1, 2, 3]
    assert first[1]["frames"][0]["name"] == "load_weights"
    assert abs(first[0]["addr"] - first[1]["addr"]) >= 2 * GiB


@pytest.mark.parametrize("target", ["job.py", ".", "missing/run.pickle"])
def test_a_snapshot_replaces_no_other_file_and_is_refused_before_the_run(job, tmp_path, target):
    command = job(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(InputError, match="snapshot"):
        run(command, "fake:l4", snapshot=tmp_path / target)
    assert [each.name for each in tmp_path.iterdir()] == ["job.py"]


@pytest.mark.parametrize("device", [None, "fake:l4,count=0", "fake:l4,count=1000", object()])
def test_what_cannot_be_run_on_is_refused_in_one_line(device, monkeypatch):
    monkeypatch.delenv("KVBUDGET_DEVICE", raising=False)
    with pytest.raises(InputError, match=r"\A.*(fake:l4|from 1 to).*\Z"):
        run(["true"], device)


@on_linux
@pytest.mark.parametrize("victim", ["run", "keeper", "command"])
def test_killing_any_process_leaves_no_other_and_no_file(job, tmp_path, victim):
    (scratch := tmp_path / "scratch").mkdir()
    shared_before = set(Path("/dev/shm").iterdir())
    command = job(
        "start('device.allocate(1 << 30); import time; print(); time.sleep(99)'); print(); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    environment = os.environ | {"TMPDIR": str(scratch), "PYTHONUNBUFFERED": "1"}
    with subprocess.Popen([sys.executable, "-c", RUN, *command], env=environment, **pipes) as top:
        top.stdout.readline()
        time.sleep(0.5)  # The run lists its processes a few times a second.
        family = psutil.Process(top.pid).children(recursive=True)
        (keeper,) = (each for each in family if each.name() == "command-keeper")
        {"run": top, "keeper": keeper, "command": keeper.children()[0]}[victim].kill()
        top.wait()
        assert (survivors(family), list(scratch.iterdir())) == ([], [])
    assert not [
        each for each in set(Path("/dev/shm").iterdir()) - shared_before if "kv" in each.name
    ]


def test_a_request_to_stop_reaches_the_command(job):
    command = job(
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit(5)); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", RUN, *command], **pipes) as top:
        top.stdout.readline()
        top.terminate()
        assert top.wait() == 5
