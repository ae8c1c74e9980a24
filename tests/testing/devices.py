"""Devices that, like real ones, report no events, built on the fake."""

from kvbudget import Capability, GiB
from kvbudget_fake import FakeDevice


class Quiet:
    """Has the fake's capabilities, but has to be polled."""

    def __init__(self, **options):
        self._fake = FakeDevice(total_bytes=8 * GiB, **options)

    def __getattr__(self, name):
        if name == "rehearsal":
            raise AttributeError(name)
        return getattr(self._fake, name)


def bare():
    """Tells only free and total memory, and allocates straight from the driver."""
    return Quiet(without=set(Capability) - {Capability.RAW_ALLOCATION})
