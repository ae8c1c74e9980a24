"""Four real processes under torchrun with gloo, on fakes of 80, 48, 24 and 48 GiB."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import kvbudget

pytest.importorskip("torch")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = ["--nproc-per-node=4", "--master-addr=127.0.0.1", f"--master-port={port}"]
    script = Path(__file__).with_name("rank.py")
    loopback = socket.if_indextoname(1)
    env = os.environ | {"KVBUDGET_LOCK_DIR": str(folder), "GLOO_SOCKET_IFNAME": loopback}
    command = [sys.executable, "-m", "torch.distributed.run", *launch, script, folder]
    subprocess.run(command, env=env, check=True, timeout=240)
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(4)]
    return {name: [each[name] for each in ranks] for name in ranks[0]}


@pytest.mark.parametrize("scenario", ["unequal", "after a failure"])
def test_all_take_the_smallest_count_and_know_whose_it_is(outcomes, scenario):
    assert outcomes[scenario] == [[11264, 2, [39936, 23552, 11264, 23552]]] * 4


def test_groups_agree_apart(outcomes):
    assert [each[:2] for each in outcomes["pairs"]] == [[23552, 1]] * 2 + [[11264, 0]] * 2


@pytest.mark.parametrize(
    ("scenario", "culprit", "cause"),
    [
        ("one runs out", 2, "DeviceOutOfMemoryError: out of memory: tried to allocate 30.00 GiB"),
        ("late", 3, "did not answer within 0.5 s"),
        ("collective", 1, "ValueError: no kernel"),
    ],
)
def test_one_ranks_failure_reaches_all(outcomes, scenario, culprit, cause):
    for rank, message in outcomes[scenario]:
        assert rank == culprit
        assert cause in message


def test_ranks_lock_all_their_cards_together_even_when_two_share_one(outcomes):
    assert outcomes["lock"] == [True] * 4


def test_without_a_process_group_the_error_says_what_to_call():
    with pytest.raises(kvbudget.InputError, match="init_process_group"):
        kvbudget.agree_on_blocks(lambda: 1)
