"""Running unmodified torch code on fake cards.

Emulated tensors are ordinary tensors of torch's ``lazy`` device type, which every build knows and
none uses unasked. torch's own C++ therefore does views, autograd and composite operators, and
calls ``kernels`` only where a GPU would launch a kernel. ``mode`` shows that device to Python
as ``cuda`` or ``npu``.
"""

import importlib.util
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

from kvbudget import BackendUnavailableError, InputError
from kvbudget_fake._device.device import Device
from kvbudget_fake._device.process import Process
from kvbudget_fake._emulation.libraries import answering
from kvbudget_fake._emulation.runtime import Runtime

D = TypeVar("D", bound=Device)


@contextmanager
def emulate(device: D) -> Iterator[D]:
    """Make the fake's cards torch's accelerator: ``npu`` for Ascend's, and ``cuda`` otherwise.

    The block also covers threads started in it, and ``kvbudget.open_device``. Blocks may nest; the
    innermost one's cards take new allocations.
    """
    if not isinstance(device, Device):
        raise InputError(
            f"emulate needs a FakeDevice, such as open_device('fake:l4'), not {device!r}"
        )
    if importlib.util.find_spec("torch") is None:
        raise BackendUnavailableError("emulation needs torch; its CPU build is enough")
    process = device.process
    process.read_environment(for_good=False)
    with presenting(process), Runtime.of(process).selecting(device), emulate_torch(process):
        yield device


def borrow(tensor: Any) -> Any:
    """Give an emulated tensor over another's memory, which it neither owns nor keeps alive.

    For a CPU tensor, that is the current card's view of host memory.
    """
    from kvbudget_fake._emulation import foreign

    return foreign.borrow(tensor)


def torch_name(device: Device) -> str:
    runtime = Runtime.of(device.process)
    return f"{runtime.device_type}:{runtime.ordinal_of(device)}"


@contextmanager
def presenting(process: Process, names: Iterable[str] = ()) -> Iterator[None]:
    """Show the cards to all but torch. The current card also goes by ``names``."""
    with Runtime.of(process).presented(names), answering():
        yield


def emulate_torch(process: Process) -> AbstractContextManager[None]:
    from kvbudget_fake._emulation.installing import installed

    return installed(Runtime.of(process))
