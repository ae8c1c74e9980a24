"""One of four ranks under torchrun. Writes what each scenario gave it to FOLDER/RANK.json."""

import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import kvbudget
from kvbudget import GiB, MiB

dist.init_process_group("gloo")
rank = dist.get_rank()
card = f"fake:{(80, 48, 24, 48)[rank]}GiB"


def blocks(spike=GiB):
    device = kvbudget.open_device(card)
    measured = kvbudget.profile(device, lambda: device.release(device.allocate(spike)))
    return kvbudget.kv_budget(measured, 0.5).blocks(MiB)


def agreed(count_blocks=blocks, **options):
    agreement = kvbudget.agree_on_blocks(count_blocks, **options)
    return [agreement.blocks, agreement.rank, agreement.by_rank]


def pairs():
    groups = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    return agreed(group=groups[rank // 2])


def is_locked():
    try:
        with kvbudget.startup_lock(kvbudget.open_device(card), timeout=0):
            return False
    except kvbudget.LockTimeoutError:
        return True


def locked_together():
    with kvbudget.startup_lock(kvbudget.open_device(card), group=dist.group.WORLD, timeout=30):
        held = is_locked()
        dist.barrier()
    return held


def late():
    time.sleep(2 if rank == 3 else 0)
    return blocks()


def fails_while_the_rest_wait_in_a_collective():
    if rank == 1:
        raise ValueError("no kernel")
    dist.all_reduce(torch.ones(1))


SCENARIOS = {
    "unequal": agreed,
    "one runs out": lambda: agreed(lambda: blocks(spike=30 * GiB)),
    "after a failure": agreed,
    "pairs": pairs,
    "lock": locked_together,
    "late": lambda: agreed(late, timeout=0.5),
    "collective": lambda: agreed(fails_while_the_rest_wait_in_a_collective),
}
results = {}
for name, scenario in SCENARIOS.items():
    dist.barrier()
    try:
        results[name] = scenario()
    except kvbudget.RankError as error:
        results[name] = [error.rank, str(error)]
Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(results))
