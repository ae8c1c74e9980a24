"""An engine's start-up, reduced to its allocations."""

import kvbudget


def start(device, *, weights=0, spike=0, raw=0, kept=0, during=lambda: None):
    """Load `weights`, then profile a `spike` that leaves `raw` and `kept` bytes behind."""

    def workload():
        device.allocate(kept)
        handle = device.allocate(spike)
        device.malloc(raw)
        during()
        device.release(handle)

    baseline = kvbudget.snapshot(device)
    device.allocate(weights)
    return kvbudget.profile(device, workload, baseline=baseline)


def spike(device, nbytes):
    device.release(device.allocate(nbytes))


def load(device, weights):
    """Load weights, and return the baseline from before."""
    baseline = kvbudget.snapshot(device)
    device.allocate(weights)
    return baseline
