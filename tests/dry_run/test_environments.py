"""Building, keeping and removing environments, with pip and a folder of wheels for an index."""

import json
import os
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import psutil
import pytest

from tests.planning.models import QWEN3_8B

pytest.importorskip("torch")

ROOT = Path(__file__).parents[2]


def write_wheel(folder, release):
    """It lends the new environment this one's torch."""
    info = f"toy_engine-{release}.dist-info"
    with zipfile.ZipFile(folder / f"toy_engine-{release}-py3-none-any.whl", "w") as wheel:
        wheel.writestr("toy.pth", "\n".join(p for p in sys.path if p.endswith("site-packages")))
        metadata = f"Metadata-Version: 2.1\nName: toy-engine\nVersion: {release}\n"
        wheel.writestr(f"{info}/METADATA", metadata)
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")


class Machine:
    """While ``gate`` exists, a build does not finish."""

    def __init__(self, folder):
        self.gate, self.engines = folder / "gate", folder / "cache" / "engines"
        self.started = []
        (plugin := folder / "toy_plugin-1.dist-info").mkdir()
        (plugin / "METADATA").write_text("Name: toy-plugin\nVersion: 1\n")
        (plugin / "entry_points.txt").write_text(
            "[kvbudget.engines.v1]\ntoy = tests.dry_run.toy:ENGINE\n"
        )
        for release in "1.0.0", "1.0.1":
            write_wheel(folder, release)
        self.variables = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)]),
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": str(folder),
            "KVBUDGET_CACHE": str(folder / "cache"),
            "TOY_DISTRIBUTION": "toy-engine",
            "TOY_GATE": str(self.gate),
        }

    def command(self, *words):
        process = subprocess.Popen(
            [sys.executable, "-m", "kvbudget", "dry-run", *words],
            env=self.variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        self.started.append(process)
        return process

    def start(self, engine, *words):
        return self.command(QWEN3_8B, "--device", "l4", "--engine", engine, *words)

    def kept(self):
        listed = json.loads(self.command("--list-engines", "--json").communicate()[0])
        return {each["name"]: each["finished"] for each in listed["engines"]}


@pytest.fixture
def machine(tmp_path):
    yield (made := Machine(tmp_path))
    for process in made.started:
        with process:
            process.kill()


def wait_for(process, text):
    for line in process.stderr:
        if text in line:
            return line
    raise AssertionError(f"it ended without saying {text!r}")


def test_two_runs_build_one_environment_which_is_kept_until_removed(machine):
    machine.gate.touch()
    first = machine.start("toy-1.0", "--json")
    assert "build toy-1.0.1, once: about 1.00 MiB" in wait_for(first, "build")
    second = machine.start("toy-1.0.1", "--engine-log", "--hang")
    wait_for(second, "wait for another run")
    machine.gate.unlink()
    result = json.loads(first.communicate()[0])
    assert (first.returncode, result["engine"]) == (0, "toy-1.0.1")
    assert machine.kept() == {"toy-1.0.1": True}

    *_, pid, folder = wait_for(second, "hanging in").split()
    assert "is using" in machine.command("--remove-engine", "toy-1.0.1").communicate()[1]
    second.terminate()
    assert "Traceback" not in second.communicate()[1]
    assert not psutil.pid_exists(int(pid))
    assert not Path(folder).exists()

    machine.variables["PIP_FIND_LINKS"] = ""
    third = machine.start("toy", "--refuse")
    out, err = third.communicate()
    assert (third.returncode, "build" in err) == (1, False)
    assert "stopped in its profile phase:\nToy takes no such model." in out
    assert machine.command("--remove-engine", "toy-1.0.1").wait() == 0
    assert machine.kept() == {}


def test_a_build_that_is_stopped_is_begun_again(machine):
    machine.gate.touch()
    killed = machine.start("toy-1.0.0")
    while not any(machine.engines.glob("*/lib/*/site-packages/toy.pth")):
        assert killed.poll() is None
        time.sleep(0.02)
    killed.kill()
    assert machine.kept() == {"toy-1.0.0": False}

    interrupted = machine.start("toy-1.0.0")
    wait_for(interrupted, "unpack")
    interrupted.send_signal(signal.SIGINT)
    assert "Traceback" not in interrupted.communicate()[1]
    assert interrupted.returncode not in (0, 1)
    assert machine.kept() == {}


@pytest.mark.parametrize(
    ("engine", "variables", "reason"),
    [
        ("toy-1.0.7", {}, "it has 1.0.1, 1.0.0"),
        ("toy-1.0.0", {"TOY_DISK_BYTES": str(1 << 60)}, "KVBUDGET_CACHE"),
    ],
)
def test_what_cannot_be_built_is_refused(machine, engine, variables, reason):
    machine.variables |= variables
    process = machine.start(engine)
    assert reason in process.communicate()[1]
    assert process.returncode == 2
    assert machine.kept() == {}


def test_a_python_without_the_engine_is_named(machine):
    process = machine.start("toy", "--python", sys.executable)
    assert f"toy-engine is not installed for {sys.executable}" in process.communicate()[1]
    assert process.returncode == 2
