"""Process groups: across real processes, and on torch's fake group."""

import sys
from pathlib import Path

import pytest

from kvbudget import GiB, MiB
from kvbudget.fitting import run

torch = pytest.importorskip("torch")
dist = torch.distributed
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="gloo is told to use Linux's lo")


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.mark.parametrize(
    ("card", "count", "words"),
    [("l4", 3, ["nccl", "cuda"]), ("ascend-910b-64gb", 2, ["hccl", "npu"])],
)
def test_ranks_under_torchrun_get_the_hosts_values(capfd, card, count, words):
    launcher = "-m", "torch.distributed.run", "--nproc-per-node", str(count)
    rendezvous = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    command = [sys.executable, *launcher, *rendezvous, Path(__file__).with_name("ranks.py"), *words]
    result = run(command, f"fake:{card},count={count + 1}")
    out, err = capfd.readouterr()
    assert (result.exit_status, out.count("check_")) == (0, 7 * count), err[-6000:]
    assert [peak > GiB for peak in result.card_peak_bytes] == [True] * count + [False]


WAITING = """
import os, signal, sys, torch, torch.distributed as dist
rank = int(sys.argv[2])
dist.init_process_group("nccl", store=dist.FileStore(sys.argv[1], 2), rank=rank, world_size=2)
dist.all_reduce(values := torch.ones(1, device=rank))
if rank:
    os.kill(os.getpid(), signal.SIGKILL)
dist.all_reduce(values)
"""


def test_a_rank_that_is_killed_leaves_no_other_waiting(tmp_path, capfd):
    ranks = f'for rank in 0 1; do "$0" -c "$1" {tmp_path}/store $rank & done; wait'
    run(["sh", "-c", ranks, sys.executable, WAITING], "fake:l4,count=2")
    assert "by peer" in capfd.readouterr().err


@pytest.fixture
def eight_ranks(kind):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=8)
    yield
    dist.destroy_process_group()


def test_on_the_fake_group_one_rank_holds_its_share(kind, eight_ranks):
    from torch.distributed.fsdp import fully_shard

    with torch.device("meta"):
        model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, bias=False) for _ in range(8)))
    mesh = dist.device_mesh.init_device_mesh(kind, (8,))
    for module in *model, model:
        fully_shard(module, mesh=mesh)
    model.to_empty(device=kind)
    counters = getattr(torch, kind)
    assert counters.memory_allocated() // MiB == 8 * 64 // 8
    model(torch.randn(8, 4096, device=kind)).sum().backward()
    assert 2 * 64 + 64 < counters.max_memory_allocated() / MiB < 8 * 64


def test_the_fake_group_treats_values_as_it_does_on_the_cpu(kind, eight_ranks):
    def results(device):
        mine, gathered = torch.arange(2.0, device=device), torch.zeros(16, device=device)
        dist.all_reduce(mine), dist.broadcast(mine, 0), dist.barrier()
        dist.all_gather_into_tensor(gathered, mine)
        return mine.tolist(), gathered.tolist()

    assert results(kind) == results("cpu")


def test_a_captured_collective_runs_at_each_replay(fake):
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    graph, source, out = torch.cuda.CUDAGraph(), *(torch.ones(2, device="cuda") for _ in "ab")
    with torch.cuda.graph(graph):
        dist.reduce_scatter_tensor(out, source, dist._make_nccl_premul_sum(0.5))
    source.fill_(6), graph.replay()
    dist.destroy_process_group()
    assert out.tolist() == [3, 3]


def test_symmetric_memory_is_outside_the_allocator(kind, eight_ranks):
    from torch.distributed import _symmetric_memory

    counters = getattr(torch, kind)
    buffer = _symmetric_memory.empty(GiB, dtype=torch.uint8, device=kind)
    peer = _symmetric_memory.rendezvous(buffer, dist.group.WORLD).get_buffer(2, [GiB], torch.uint8)
    assert (peer.nbytes, counters.memory_reserved()) == (GiB, 0)
    assert counters.mem_get_info()[0] == 15 * GiB - 2 * MiB
    del buffer
    assert counters.mem_get_info()[0] == 16 * GiB
