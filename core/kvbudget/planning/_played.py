"""Profiling a start-up that is played as allocations on a fake."""

from collections.abc import Callable

from kvbudget._measuring.profiling import profile
from kvbudget._measuring.readings import snapshot, without_collecting
from kvbudget._profile import Profile
from kvbudget.protocols import Device


def profile_on_fake(
    device: Device, load: Callable[[], object], batch: Callable[[], object]
) -> Profile:
    """Load and profile as on a real card, but without collecting garbage, which takes far longer.

    Both functions must release memory by calling the device.
    """
    with without_collecting():
        baseline = snapshot(device)
        load()
        return profile(device, batch, baseline=baseline)
