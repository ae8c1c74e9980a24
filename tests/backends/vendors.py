"""The places where a vendor's own code runs, and how to start more processes there."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import attrs
import pytest

import kvbudget

ROOT = Path(__file__).parents[2]


@attrs.frozen(kw_only=True)
class Vendor:
    backend: str
    visibility_variable: str
    settings_variable: str
    out_of_memory_code: int
    padding_bytes: int


CUDA = Vendor(
    backend="cuda",
    visibility_variable="CUDA_VISIBLE_DEVICES",
    settings_variable="PYTORCH_CUDA_ALLOC_CONF",
    out_of_memory_code=2,
    padding_bytes=0,
)
ASCEND = Vendor(
    backend="ascend",
    visibility_variable="ASCEND_RT_VISIBLE_DEVICES",
    settings_variable="PYTORCH_NPU_ALLOC_CONF",
    out_of_memory_code=207001,
    padding_bytes=512,
)
VENDORS = {vendor.backend: vendor for vendor in (CUDA, ASCEND)}

ON_ASCEND_STANDIN = pytest.param(ASCEND, id="ascend", marks=pytest.mark.ascend_standin)
ON_CUDA_STANDIN = pytest.param(CUDA, id="cuda", marks=pytest.mark.cuda_standin)
ON_HARDWARE = pytest.param(None, id="hardware", marks=pytest.mark.hardware)


def run_on(*places):
    """Run a test, or a module's tests, in each of these places."""
    return pytest.mark.parametrize("vendor", places, indirect=True)


def over_standin():
    return "STANDIN_LEDGER" in os.environ


def installed_accelerator():
    """The vendor whose real device is in this machine, or None."""
    present = {status.name for status in kvbudget.list_backends() if status.devices}
    return next((vendor for name, vendor in VENDORS.items() if name in present), None)


def in_fresh_process(function, *arguments, **variables):
    """Call a module's function in a new interpreter; arguments and result travel as JSON."""
    code = (
        f"import json, sys; from {function.__module__} import {function.__name__} as function; "
        "print('\\nresult', json.dumps(function(*json.load(sys.stdin))))"
    )
    child = subprocess.run(
        [sys.executable, "-c", code],
        input=json.dumps(arguments),
        env=os.environ | variables,
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0, child.stderr[-3000:]
    return json.loads(child.stdout.rpartition("\nresult ")[2].splitlines()[0])


_DEVICES_THEN_THE_FAKE = """
import sys
from kvbudget.cli._main import main
{prelude}
main(["devices", "--json"])
assert sys.modules.get("torch") is None
sys.stdout = sys.stderr
sys.exit(main(["check", "fake:24GiB"]))
"""


def reasons_beside_a_working_fake(prelude="", **variables):
    """Why each backend cannot run, by `kvbudget devices`, in a process where the fake conforms."""
    command = [sys.executable, "-c", _DEVICES_THEN_THE_FAKE.format(prelude=prelude)]
    child = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    reasons = {each["name"]: each["reason"] for each in json.loads(child.stdout)["backends"]}
    assert reasons["fake"] is None
    return reasons


_NEIGHBOUR = """
import sys, kvbudget
device = kvbudget.open_device(sys.argv[1])
for line in sys.stdin:
    device.malloc(int(line))
    print("taken", flush=True)
"""


class Neighbour:
    """Another process on the device."""

    def __init__(self, process):
        self._process = process
        self.pid = process.pid

    def take(self, nbytes):
        print(nbytes, file=self._process.stdin, flush=True)
        assert "taken\n" in self._process.stdout

    def leave(self):
        self._process.stdin.close()
        self._process.wait()


@contextmanager
def neighbour_on(name):
    command = [sys.executable, "-c", _NEIGHBOUR, name]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        yield Neighbour(process)
