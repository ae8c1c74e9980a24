"""What an emulated card says of itself, beyond its size."""

import functools
from collections.abc import Mapping

from kvbudget import KiB, MiB
from kvbudget.cards import list_cards
from kvbudget_fake._device.device import Device

_UNNAMED_CARD = (8, 0)
ASCEND_PROPERTIES = {"soc_version": 223, "cube_core_num": 20, "vector_core_num": 40}
"""Those of a 910B3, for a card that has none of its own."""


@functools.cache
def _typical_properties(generation: tuple[int, int]) -> Mapping[str, int]:
    """Take those of the catalogue's first card of the nearest generation that is not later."""
    known = [
        card
        for card in list_cards()
        if card.compute_capability and "multi_processor_count" in card.properties
    ]
    earlier = [card for card in known if (card.compute_capability or ()) <= generation]
    if earlier:
        return max(earlier, key=lambda card: card.compute_capability or ()).properties
    return min(known, key=lambda card: card.compute_capability or ()).properties


class Properties:
    """The result of ``torch.cuda.get_device_properties``. Libraries choose kernels by it."""

    warp_size = 32
    max_threads_per_block = 1024
    regs_per_multiprocessor = 64 * KiB
    shared_memory_per_block = 48 * KiB
    is_multi_gpu_board = pci_device_id = pci_domain_id = 0
    multi_processor_count: int
    max_threads_per_multi_processor: int
    shared_memory_per_multiprocessor: int

    def __init__(self, device: Device) -> None:
        self._device = device
        info, hardware = device.settings.description(), device.settings.hardware
        self.name = hardware.driver_name or info.name
        self.gcnArchName = hardware.architecture or self.name
        self.uuid = device.process.machine.uuid(device.index)
        self.pci_bus_id = device.index + 1
        self.is_integrated = int(info.unified_memory)
        self.major, self.minor = generation = info.compute_capability or _UNNAMED_CARD
        self._features = hardware.features
        vendors = ASCEND_PROPERTIES if device.settings.device_type == "npu" else {}
        vars(self).update({**_typical_properties(generation), **vendors, **hardware.properties})
        # From compute capability 8, the driver keeps 1 KiB of each multiprocessor's for itself.
        optin = self.shared_memory_per_multiprocessor - (KiB if self.major >= 8 else 0)
        vars(self).setdefault("shared_memory_per_block_optin", optin)

    def has(self, feature: str) -> bool:
        """A card that is not in the catalogue has bfloat16 from 8.0, and fp8 from 8.9."""
        if self._features is not None:
            return feature in self._features
        return (self.major, self.minor) >= {"bfloat16": (8, 0), "fp8": (8, 9)}[feature]

    @property
    def total_memory(self) -> int:
        """The fake notes who reads its size, which asking for its name must not count as."""
        with self._device.controls.lock:
            self._device.controls.tell("reading")
        return self._device.settings.total_bytes

    def __repr__(self) -> str:
        return (
            f"_CudaDeviceProperties(name={self.name!r}, major={self.major}, minor={self.minor}, "
            f"total_memory={self.total_memory // MiB}MB, "
            f"multi_processor_count={self.multi_processor_count})"
        )
