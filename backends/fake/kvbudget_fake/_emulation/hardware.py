"""What the emulated card says of itself, beyond its name and size."""

import uuid
from typing import TYPE_CHECKING, NamedTuple

from kvbudget import KiB, MiB

if TYPE_CHECKING:
    from kvbudget_fake._device import FakeDevice


class _Chip(NamedTuple):
    multiprocessors: int
    threads_each: int
    shared_kib_each: int
    l2_mib: int
    clock_mhz: int
    memory_clock_mhz: int
    memory_bus_bits: int


# One card stands for each generation: T4, A100, RTX 3090, L40S, H100, B200 and RTX PRO 6000.
_CHIPS = {
    (7, 5): _Chip(40, 1024, 64, 4, 1590, 5001, 256),
    (8, 0): _Chip(108, 2048, 164, 40, 1410, 1593, 5120),
    (8, 6): _Chip(82, 1536, 100, 6, 1695, 9751, 384),
    (8, 9): _Chip(142, 1536, 100, 96, 2520, 9001, 384),
    (9, 0): _Chip(132, 2048, 228, 50, 1980, 2619, 5120),
    (10, 0): _Chip(148, 2048, 228, 126, 1965, 3996, 7680),
    (12, 0): _Chip(188, 1536, 100, 128, 2617, 14001, 512),
}
_UNNAMED_CARD = (8, 0)


class Properties:
    """The result of ``torch.cuda.get_device_properties``. Libraries choose kernels by it."""

    warp_size = 32
    max_threads_per_block = 1024
    regs_per_multiprocessor = 64 * KiB
    shared_memory_per_block = 48 * KiB
    is_multi_gpu_board = pci_bus_id = pci_device_id = pci_domain_id = 0

    def __init__(self, device: "FakeDevice") -> None:
        self._device = device
        info = device.settings.description()
        self.name = self.gcnArchName = info.name
        self.uuid = uuid.uuid5(uuid.NAMESPACE_OID, info.name)
        self.is_integrated = int(info.unified_memory)
        self.major, self.minor = generation = info.compute_capability or _UNNAMED_CARD
        chip = _CHIPS[max((each for each in _CHIPS if each <= generation), default=min(_CHIPS))]
        self.multi_processor_count = chip.multiprocessors
        self.max_threads_per_multi_processor = chip.threads_each
        self.shared_memory_per_multiprocessor = chip.shared_kib_each * KiB
        self.shared_memory_per_block_optin = (chip.shared_kib_each - (self.major >= 8)) * KiB
        self.L2_cache_size = chip.l2_mib * MiB
        self.clock_rate = chip.clock_mhz * 1000
        self.memory_clock_rate = chip.memory_clock_mhz * 1000
        self.memory_bus_width = chip.memory_bus_bits

    @property
    def total_memory(self) -> int:
        """The fake notes who reads its size, which asking for its name must not count as."""
        return self._device.mem_get_info()[1]

    def __repr__(self) -> str:
        return (
            f"_CudaDeviceProperties(name={self.name!r}, major={self.major}, minor={self.minor}, "
            f"total_memory={self.total_memory // MiB}MB, "
            f"multi_processor_count={self.multi_processor_count})"
        )
