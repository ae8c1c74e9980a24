"""Generators for an emulated card. Their state is a seed and an offset, as on a GPU."""

import secrets
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self
from weakref import WeakValueDictionary

import torch

_STATE = struct.Struct("<QQ")
_DEFAULT_SEED = 67280421310721
_STEP = 4  # A GPU's offset is always a multiple of this.
_lock = threading.RLock()
_made: "WeakValueDictionary[int, DeviceGenerator]" = WeakValueDictionary()


class DeviceGenerator(torch._C.Generator):  # type: ignore[misc]
    """Values are drawn on the host, each operator's from a seed that the state decides."""

    def __new__(cls, device: Any) -> Any:
        return super().__new__(cls)

    def __init__(self, device: Any) -> None:
        self._device = device
        self._state = [_DEFAULT_SEED, 0]
        _made[self._cdata] = self

    @property
    def device(self) -> Any:
        return self._device

    def take_seed(self) -> int:
        """Give the seed for one operator's numbers, and move on."""
        with _lock:
            seed, offset = self._state
            self._state[1] += _STEP
        # The host's generator keeps 32 bits, so every bit of the state is mixed into those.
        mixed = (seed * 0x9E3779B97F4A7C15 + (offset + 1) * 0xBF58476D1CE4E5B9) % (1 << 64)
        return (mixed ^ mixed >> 31) * 0x94D049BB133111EB % (1 << 64) >> 32

    def manual_seed(self, seed: int) -> Self:
        self._state[:] = torch._C.Generator().manual_seed(seed).initial_seed(), 0
        return self

    def seed(self) -> int:
        return self.manual_seed(secrets.randbits(53)).initial_seed()

    def initial_seed(self) -> int:
        return self._state[0]

    def get_offset(self) -> int:
        return self._state[1]

    def set_offset(self, offset: int) -> Self:
        if offset % _STEP:
            raise RuntimeError("offset must be a multiple of 4")
        self._state[1] = offset
        return self

    def get_state(self) -> torch.Tensor:
        return torch.tensor(list(_STATE.pack(*self._state)), dtype=torch.uint8, device="cpu")

    def set_state(self, state: torch.Tensor) -> Self:
        if not (isinstance(state, torch.Tensor) and state.is_cpu and state.dtype == torch.uint8):
            raise TypeError("RNG state must be a torch.ByteTensor")
        if state.numel() not in (_STATE.size // 2, _STATE.size):  # Old states have no offset.
            raise RuntimeError("RNG state is wrong size")
        self._state[:] = _STATE.unpack(bytes(state.flatten().tolist()).ljust(_STATE.size, b"\0"))
        return self

    def clone_state(self) -> "DeviceGenerator":
        return DeviceGenerator(self._device).set_state(self.get_state())

    def graphsafe_get_state(self) -> "DeviceGenerator":
        return DeviceGenerator(self._device).graphsafe_set_state(self)

    def graphsafe_set_state(self, other: "DeviceGenerator") -> Self:
        self._state = other._state
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceGenerator, (self._device,), list(self._state)

    def __setstate__(self, state: list[int]) -> None:
        self._state = list(state)


def device_generator(generator: Any) -> DeviceGenerator | None:
    """A kernel gets a plain wrapper of the generator that its caller gave. Find the original."""
    return _made.get(generator._cdata)


@contextmanager
def drawing_from(seed: int) -> Iterator[None]:
    """Have CPU kernels draw from a seed, leaving the CPU's own sequence as it was."""
    with _lock:
        host_state = torch.default_generator.get_state()
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            torch.default_generator.set_state(host_state)
