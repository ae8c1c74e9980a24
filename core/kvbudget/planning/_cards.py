"""The card to plan for: a catalogue card, a bare size, or a real device as it is now."""

import re
from typing import Any

import attrs

from kvbudget._capabilities import supports
from kvbudget._errors import BackendUnavailableError, InputError
from kvbudget._records import DeviceInfo
from kvbudget._registry.devices import open_device
from kvbudget._registry.plugins import BACKENDS
from kvbudget.planning._records import Basis
from kvbudget.protocols import Capability, Device


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Card:
    """``used_bytes`` are in use once a process has its context; None if that is not known."""

    info: DeviceInfo
    total_bytes: int
    used_bytes: int | None
    basis: Basis

    def older_than(self, major: int) -> bool:
        """Whether a CUDA card is known to be below this compute capability."""
        return self.major is not None and self.major < major

    @property
    def generation(self) -> tuple[int, int] | None:
        return self.info.compute_capability if self.info.platform == "cuda" else None

    @property
    def major(self) -> int | None:
        return self.generation[0] if self.generation else None


def read_card(device: str | Device | None) -> Card:
    if device is None:
        try:
            return _card(open_device(), "measured")
        except BackendUnavailableError:
            raise InputError(
                "no accelerator was found; name a card or a size, as in --device h100-80gb"
            ) from None
    if not isinstance(device, str):
        return _card(device, "measured")
    name = device.strip()
    if ":" in name or name.lower() in (*BACKENDS.names(), "npu"):
        return _card(open_device(name), "given" if name.startswith("fake") else "measured")
    if re.fullmatch(r"\d{1,2}", name):
        raise InputError(f"device {name!r} is ambiguous; write cuda:{name}, or a size: {name}GiB")
    if several := re.fullmatch(r"(\d+) ?[x*] ?(.+)", name):
        raise InputError(
            f"name one card: --device {several[2]} --tensor-parallel-size {several[1]}"
        )
    card = _card(open_device(f"fake:{name or '?'}"), "given")
    return attrs.evolve(card, used_bytes=card.used_bytes or None)


def _card(device: Any, basis: Basis) -> Card:
    free, total = device.mem_get_info()
    described = supports(device, Capability.DESCRIPTION)
    info = device.describe() if described else DeviceInfo(name=type(device).__name__)
    return Card(info=info, total_bytes=total, used_bytes=total - free, basis=basis)
