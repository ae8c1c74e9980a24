import json
import signal
import subprocess
import sys
import time
import tracemalloc

import psutil
import pytest

from kvbudget import GiB, MiB

FIT = ("fit", "--device", "fake:24GiB")
WITH_SHORT_GRACE = """
import runpy, kvbudget.fitting._processes as processes
processes._GRACE_SECONDS = 0.5
runpy.run_module("kvbudget", run_name="__main__")
"""


def family(folder):
    """Shell that starts a child, one that ignores SIGTERM and a daemon, and notes their ids."""
    note = f"echo $$ >> {folder}/pids; exec sleep 100"
    return (
        f"touch {folder}/pids; sh -c '{note}' & sh -c 'trap \"\" TERM; {note}' & "
        f"(env -i setsid sh -c '{note}' &); "
        f"until [ $(wc -l < {folder}/pids) -ge 3 ]; do sleep 0.01; done"
    )


def survivors(folder):
    pids = [int(word) for word in (folder / "pids").read_text().split()]
    assert len(pids) >= 3
    return [pid for pid in pids if psutil.pid_exists(pid)]


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr("kvbudget.fitting._processes._GRACE_SECONDS", 0.5)


@pytest.mark.parametrize("command", [[], ["no-such-program"], ["python job.py"], ["A=1"], ["/"]])
def test_a_missing_command_gets_one_line(cli, command):
    result = cli(*FIT, "--", *command)
    assert (result.code, result.out, result.err.count("\n")) == (2, "", 1)
    assert "after --" in result.err


def test_a_script_that_cannot_be_executed_gets_a_plain_error(cli, script):
    *_, path = script("print(1)")
    path.chmod(0o755)
    result = cli(*FIT, "--", path)
    assert result.code == 2
    assert result.err.splitlines()[-1].startswith("kvbudget: cannot run")


def test_an_import_error_is_inconclusive_and_shown(cli, script):
    result = cli(*FIT, *script("import no_such_module"))
    assert result.code == 2
    assert "No module named 'no_such_module'" in result.out
    assert "memory_guard" not in result.out


def test_output_is_shown_as_text(cli):
    result = cli(*FIT, "--", "sh", "-c", r"printf '[red]a[/b] \033[2J\377\007'; kill -9 $$")
    assert "[red]a[/b]" in result.out
    assert "signal 9" in result.out
    assert not {"\033", "\007"} & set(result.out)


def test_output_that_the_terminal_cannot_encode_is_spelled_out(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "latin-1")
    command = [sys.executable, "-m", "kvbudget", *FIT, "--", "sh", "-c", "echo '50% █'; exit 1"]
    assert rb"50% \u2588" in subprocess.run(command, capture_output=True).stdout


@pytest.mark.skipif(sys.platform != "linux", reason="daemons are followed on Linux")
def test_a_hang_times_out_and_its_family_is_ended(cli, tmp_path):
    shell = f"{family(tmp_path)}; echo waiting; sleep 100"
    result = cli(*FIT, "--json", "--timeout", 2, "--", "sh", "-c", shell)
    assert (result.code, result.json["output"]) == (2, "waiting\n")
    assert "timed out" in result.json["reason"]
    assert survivors(tmp_path) == []


@pytest.mark.skipif(sys.platform != "linux", reason="daemons are followed on Linux")
def test_children_left_behind_are_ended_and_others_are_not(cli, tmp_path):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        result = cli(*FIT, "--json", "--", "sh", "-c", family(tmp_path))
        assert bystander.poll() is None
    assert "ended: 3" in result.json["notes"][0]
    assert survivors(tmp_path) == []


@pytest.mark.parametrize("flood", ["yes", "cat /dev/zero"])
def test_a_flood_of_output_takes_bounded_memory(cli, flood):
    shell = f"echo CUDA out of memory; {flood} | head -c {100 * MiB}; exit 1"
    cli(*FIT, "--", "true")
    tracemalloc.start()
    try:
        result = cli(*FIT, "--json", "--", "sh", "-c", shell)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert result.json["status"] == "too_little"
    assert peak < 8 * MiB


@pytest.mark.skipif(sys.platform != "linux", reason="daemons are followed on Linux")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGQUIT, signal.SIGTERM])
def test_an_interrupt_prints_what_is_known_and_leaves_nothing(tmp_path, number):
    shell = f"[ $N -gt {GiB} ] || {{ {family(tmp_path)}; touch {tmp_path}/ready; sleep 100; }}"
    command = [sys.executable, "-c", WITH_SHORT_GRACE, *FIT, "--json", "--env", "N", "--"]
    with subprocess.Popen([*command, "sh", "-c", shell], stdout=subprocess.PIPE) as fit:
        while not (tmp_path / "ready").exists() and fit.poll() is None:
            time.sleep(0.01)
        fit.send_signal(number)
        time.sleep(0.2)
        fit.send_signal(number)
        found = json.load(fit.stdout)
    assert (fit.returncode, found["status"], found["passed_at"]) == (130, "interrupted", 12 * GiB)
    assert survivors(tmp_path) == []
