"""Profiles that run unchanged on a vendor's device and on the fake."""

from contextlib import ExitStack

import kvbudget
from kvbudget import GiB, MiB

PAGE = 2 * MiB


def profile_spike(device):
    """512 MiB of weights, then a 1 GiB spike during which 256 MiB is taken outside the cache."""
    with ExitStack() as held:

        def workload():
            spike = device.allocate(GiB)
            held.callback(device.free, device.malloc(256 * MiB))
            device.release(spike)

        baseline = kvbudget.snapshot(device)
        held.callback(device.release, device.allocate(512 * MiB))
        return kvbudget.profile(device, workload, baseline=baseline)


def profiles_beside(neighbour, device):
    """Take 64 MiB while the neighbour grows by 2 GiB, and again while it leaves."""
    with ExitStack() as held:

        def profile_during(event):
            def workload():
                held.callback(device.free, device.malloc(64 * MiB))
                event()

            return kvbudget.profile(device, workload)

        return profile_during(lambda: neighbour.take(2 * GiB)), profile_during(neighbour.leave)


def raw_costs(device, sizes):
    """How far free memory has fallen after each of a series of raw allocations."""
    with ExitStack() as held:
        before, falls = device.mem_get_info()[0], []
        for size in sizes:
            held.callback(device.free, device.malloc(size))
            falls.append(before - device.mem_get_info()[0])
        return falls
