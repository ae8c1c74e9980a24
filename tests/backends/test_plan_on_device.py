"""`kvbudget plan` against a real device's total and free memory."""

import json
import subprocess
import sys

import pytest

from kvbudget import GiB, MiB
from tests.backends.vendors import (
    ON_ASCEND_STANDIN,
    ON_CUDA_STANDIN,
    ON_HARDWARE,
    neighbour_on,
    run_on,
)
from tests.planning.models import QWEN3_8B

pytestmark = run_on(ON_ASCEND_STANDIN, ON_CUDA_STANDIN, ON_HARDWARE)


def test_a_plan_counts_what_other_processes_hold(vendor, device):
    name = f"{vendor.backend}:0"

    def planned():
        command = [sys.executable, "-m", "kvbudget", "plan", QWEN3_8B, "--device", name, "--json"]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)

    with neighbour_on(name) as neighbour:
        neighbour.take(2 * MiB)
        first = planned()
        neighbour.take(8 * GiB)
        second = planned()
    before, after = first["memory"], second["memory"]
    assert before["total"]["bytes"] == device.mem_get_info()[1]
    assert before["total"]["basis"] == before["context"]["basis"] == "measured"
    taken = after["context"]["bytes"] - before["context"]["bytes"]
    assert taken == pytest.approx(8 * GiB, abs=64 * MiB)
    if vendor.backend == "cuda":
        assert first["engine"] == "vllm-0.36"
        assert after["kv_cache"]["bytes"] == before["kv_cache"]["bytes"] - taken
    else:
        assert first["engine"] == "vllm-ascend-0.35"
        assert "is free" in second["problem"]
