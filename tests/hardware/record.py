"""Record this machine's accelerator in readings/, for tests on any machine to replay."""

import json
import re
import sys
from contextlib import suppress
from pathlib import Path

import attrs

import kvbudget
from kvbudget import GiB, KiB, MiB
from tests.backends import recordings
from tests.backends.vendors import in_fresh_process, installed_accelerator, neighbour_on
from tests.backends.workloads import PAGE, profile_spike, profiles_beside, raw_costs

READINGS = Path(__file__).with_name("readings")

RAW_SERIES = (
    [1] * 3,
    [256 * KiB] * 10,
    [700 * KiB] * 7,
    [MiB] * 5,
    [MiB + 1] * 3,
    [MiB + 1, 512 * KiB, 512 * KiB],
    [2 * MiB, 2 * MiB + 1, 3 * MiB, 3 * MiB, 33 * MiB, GiB + 1, 4 * GiB],
)
# Kernels in each graph, and how many such graphs.
GRAPH_SERIES = ((1, 1), (1, 64), (100, 32), (1000, 16))


def unallocatable_bytes(device):
    """The part of free memory that the driver will not hand out."""
    free, _ = device.mem_get_info()
    for size in range(free // PAGE * PAGE, 0, -PAGE):
        with suppress(kvbudget.DeviceOutOfMemoryError):
            device.free(device.malloc(size))
            return free - size
    return free


def read_card(backend):
    import torch

    device = kvbudget.open_device(f"{backend}:0")
    card = {
        "backend": backend,
        "torch": torch.__version__,
        "info": attrs.asdict(device.describe()),
        "at_start": attrs.asdict(kvbudget.snapshot(device)),
        "raw": [{"sizes": sizes, "falls": raw_costs(device, sizes)} for sizes in RAW_SERIES],
        "unallocatable_bytes": unallocatable_bytes(device),
        "profiles": {"spike": json.loads(profile_spike(device).to_json())},
    }
    if device.process_bytes() is not None:
        with neighbour_on(f"{backend}:0") as neighbour:
            neighbour.take(GiB)
            grew, left = profiles_beside(neighbour, device)
        card["profiles"]["neighbour_grew"] = json.loads(grew.to_json())
        card["profiles"]["neighbour_left"] = json.loads(left.to_json())
    return card


def read_kernels_and_graphs(backend):
    import torch

    device = kvbudget.open_device(f"{backend}:0")

    def outside_allocator():
        reading = kvbudget.snapshot(device)
        return reading.used_bytes - reading.reserved_bytes

    with device.torch_device() as name:
        matrix = torch.ones(512, 512, dtype=torch.bfloat16, device=name)
        levels = {"after_first_kernel_bytes": outside_allocator()}
        matrix @ matrix
        levels["after_first_matmul_bytes"] = outside_allocator()
        matrix.add_(1)

    def launch(kernels):
        for _ in range(kernels):
            matrix.add_(1)

    levels["graphs"] = []
    for kernels, count in GRAPH_SERIES:
        before = outside_allocator()
        for _ in range(count):
            device.capture_graph(lambda kernels=kernels: launch(kernels))
        driver_bytes = outside_allocator() - before
        levels["graphs"].append({"kernels": kernels, "count": count, "driver_bytes": driver_bytes})
    return levels


def main():
    vendor = installed_accelerator()
    if vendor is None:
        print("No accelerator to record.", file=sys.stderr)
        return
    card = in_fresh_process(read_card, vendor.backend)
    card["kernels"] = in_fresh_process(read_kernels_and_graphs, vendor.backend)
    READINGS.mkdir(exist_ok=True)
    name = re.sub(r"\W+", "-", card["info"]["name"].lower())
    (READINGS / f"{name}.json").write_text(json.dumps(card, indent=1) + "\n")
    recordings.save(vendor.backend, READINGS / f"{name}.operations.json.gz")
    print(f"Recorded {card['info']['name']} in {READINGS}")


if __name__ == "__main__":
    main()
