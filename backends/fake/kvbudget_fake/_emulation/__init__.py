"""Running unmodified torch code on a fake device.

Emulated tensors are ordinary tensors of torch's ``lazy`` device type, which every build knows and
none uses unasked. torch's own C++ therefore does views, autograd and composite operators, and
calls ``kernels`` only where a GPU would launch a kernel. ``mode`` shows that device to Python
as ``cuda:0`` or ``npu:0``.
"""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from kvbudget import BackendUnavailableError, InputError, use_device

if TYPE_CHECKING:
    from kvbudget_fake._device import FakeDevice


def device_names(platform: str | None) -> tuple[str, ...]:
    """The names under which ``kvbudget.open_device`` gives an emulated card."""
    own = ("npu", "npu:0", "ascend", "ascend:0") if platform == "ascend" else ("cuda", "cuda:0")
    return (*own, "fake:0")


@contextmanager
def emulate(device: "FakeDevice") -> Iterator["FakeDevice"]:
    """Make the fake torch's accelerator: ``npu`` if it is an Ascend, and ``cuda`` otherwise.

    The block also covers threads started in it, and ``kvbudget.open_device``. Blocks may nest; the
    innermost one's device takes new allocations.
    """
    from kvbudget_fake._device import FakeDevice

    if not isinstance(device, FakeDevice):
        raise InputError(
            f"emulate needs a FakeDevice, such as open_device('fake:l4'), not {device!r}"
        )
    if importlib.util.find_spec("torch") is None:
        raise BackendUnavailableError("emulation needs torch; its CPU build is enough")
    from kvbudget_fake._emulation.installing import installed

    names = device_names(device.settings.description().platform)
    with use_device(device, names=names), installed(device):
        yield device
