"""What each rank of test_collectives.py runs: `torchrun ranks.py BACKEND DEVICE_TYPE`."""

import copy
import faulthandler
import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from kvbudget import MiB, UnsupportedError

BACKEND, KIND = sys.argv[1:]
RANK, COUNT = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
PEERS = (RANK + 1) % COUNT, (RANK - 1) % COUNT
Op = dist.ReduceOp


def collectives(device, group):
    """Yield the result of each collective. On the CPU, that is gloo's own."""

    def mine(count=COUNT * 2, dtype=torch.float32):
        return (torch.arange(count) + 10 * RANK + 1).to(device, dtype)

    def blanks():
        return [mine(2).zero_() for _ in range(COUNT)]

    for operation in Op.SUM, Op.MAX, Op.MIN, Op.PRODUCT:
        for dtype in torch.float32, torch.int64:
            dist.all_reduce(out := mine(dtype=dtype), operation, group, async_op=True).wait()
            yield out
    dist.broadcast(out := mine(dtype=torch.bfloat16), 1, group)
    yield out
    dist.reduce(out := mine(), 1, group=group)
    yield out * (RANK == 1)
    dist.all_gather(outs := blanks(), mine(2), group)
    yield from outs
    dist.all_gather_into_tensor(out := mine(), mine(2), group)
    yield out
    dist.reduce_scatter_tensor(out := mine(2), mine(), group=group)
    yield out
    dist.gather(mine(2), outs := blanks() if RANK == 1 else None, 1, group)
    yield from outs or ()
    dist.scatter(out := mine(2), list(mine().chunk(COUNT)) if RANK == 1 else None, 1, group)
    yield out
    sent, received = list(range(1, COUNT + 1)), [RANK + 1] * COUNT
    dist.all_to_all_single(out := mine(sum(received)), mine(sum(sent)), received, sent, group)
    yield out
    pair = (
        dist.P2POp(dist.isend, mine(), PEERS[0], group),
        dist.P2POp(dist.irecv, out := mine(), PEERS[1], group),
    )
    for work in dist.batch_isend_irecv(list(pair)):
        work.wait()
    yield out
    dist.all_gather_object(objects := [None] * COUNT, {"rank": RANK}, group)
    yield torch.tensor([each["rank"] for each in objects])
    dist.barrier(group)


def check_values_against_gloo():
    ours = [each.tolist() for each in collectives(KIND, None)]
    assert ours == [each.tolist() for each in collectives("cpu", dist.new_group(backend="gloo"))]


def check_split_groups():
    mesh = init_device_mesh(KIND, (1, COUNT), mesh_dim_names=("alone", "together"))
    for name, size in ("alone", 1), ("together", COUNT):
        dist.all_reduce(ones := torch.ones(1, device=KIND), group=mesh.get_group(name))
        assert ones.item() == size


def check_large_tensors():
    dist.all_reduce(ones := torch.ones(256 * MiB, device=KIND), Op.AVG)
    assert ones.max().item() == 1
    rows = torch.zeros(2, dtype=torch.int64, device=KIND)
    if RANK == 0:
        rows += (torch.randn(64 * MiB, device=KIND) > 0).sum()
    dist.all_reduce(rows)
    with pytest.raises(UnsupportedError, match="unknown"):
        rows.tolist()


def check_what_a_card_would_refuse():
    with pytest.raises(RuntimeError, match="collectives differ"):
        dist.all_reduce(torch.ones(1 + RANK, device=KIND))
    with pytest.raises(RuntimeError, match="Duplicate GPU"):
        dist.all_reduce(torch.ones(1, device=f"{KIND}:0"))
    with pytest.raises(RuntimeError, match="cpu"):
        dist.all_reduce(torch.ones(1))
    if KIND == "cuda":
        with pytest.raises(TypeError, match="Short"):
            dist.all_reduce(torch.ones(1, dtype=torch.int16, device=KIND))
    with pytest.raises(ValueError, match="contiguous"):
        dist.all_reduce(torch.ones(4, 4, device=KIND)[:, :2])


def model_and_batches(*middle):
    torch.manual_seed(0)
    layers = torch.nn.Linear(6, 12), *middle, torch.nn.Tanh(), torch.nn.Linear(12, 6)
    host, batches = torch.nn.Sequential(*layers), torch.randn(COUNT, 4, 6)
    model = copy.deepcopy(host).to(KIND)
    host(batches.flatten(0, 1)).square().mean().backward()
    return host, model, batches


def assert_same_gradients(host, model):
    for theirs, ours in zip(host.parameters(), model.parameters(), strict=True):
        whole = getattr(ours.grad, "full_tensor", ours.grad.clone)()
        torch.testing.assert_close(whole.cpu(), theirs.grad)


def check_ddp():
    host, model, batches = model_and_batches(*[torch.nn.BatchNorm1d(12)] * (KIND == "cuda"))
    model = torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)
    parallel = DistributedDataParallel(model, device_ids=[RANK], find_unused_parameters=True)
    parallel(batches[RANK].to(KIND)).square().mean().backward()
    assert_same_gradients(host, model)


def check_fsdp():
    host, model, batches = model_and_batches()
    for module in model[0], model:
        fully_shard(module)
    model(batches[RANK].to(KIND)).square().mean().backward()
    assert_same_gradients(host, model)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    torch.optim.AdamW(model.parameters()).step()


def check_tensor_parallelism():
    host, model, batches = model_and_batches()
    mesh = init_device_mesh(KIND, (COUNT,))
    parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    model(batches.flatten(0, 1).to(KIND)).square().mean().backward()
    assert_same_gradients(host, model)
    heads = distribute_tensor(host_heads := torch.randn(1, COUNT, 8, 8), mesh, [Shard(1)])
    attend = torch.nn.functional.scaled_dot_product_attention
    output = attend(heads, heads, heads).redistribute(placements=[Replicate()]).to_local()
    torch.testing.assert_close(output.cpu(), attend(*[host_heads] * 3))
    torch.testing.assert_close(heads, heads.clone())
    assert torch.nn.init.normal_(heads).device.type == KIND


if __name__ == "__main__":
    faulthandler.dump_traceback_later(int(os.environ.get("HANG", 240)), exit=True)
    getattr(torch, KIND).set_device(RANK)
    dist.init_process_group(BACKEND, device_id=torch.device(KIND, RANK))
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            check()
            print(RANK, name)
    dist.destroy_process_group()
