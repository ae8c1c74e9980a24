"""What a rule works with: a device, sizes that suit it, and allocations that clean up."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from typing import Any

import attrs

from kvbudget._capabilities import supports
from kvbudget._errors import DeviceError
from kvbudget._units import MiB, format_size
from kvbudget.protocols import Capability

_USUAL_SIZE = 256 * MiB
_SMALLEST_SIZE = 64 * MiB
# Drivers round to pages of 2 MiB, and expandable segments grow 20 MiB at a time.
GRANULARITY = 24 * MiB
# Free memory is device-wide, so only a mismatch that keeps coming back is the backend's.
_RETRIES = 3
_IDLE_READINGS, _IDLE_PAUSE_SECONDS = 20, 0.05
USUAL_SEQUENCES = 12


class Broken(Exception):
    """The device broke the promise."""


class Mismatch(Broken):
    """Free memory moved by the wrong amount, which another process could also cause."""


class Skipped(Exception):
    """The promise cannot be put to the test here."""


@attrs.frozen(kw_only=True)
class Rule:
    """A promise, named by its function, and the capabilities without which it does not apply."""

    run: Callable[["Trial"], None]
    needs: tuple[Capability, ...]

    @property
    def name(self) -> str:
        return self.run.__name__


def rule(*needs: Capability) -> Callable[[Callable[["Trial"], None]], Rule]:
    return lambda run: Rule(run=run, needs=needs)


class Trial:
    """One attempt at one rule. ``name`` is None if the device was not opened by name."""

    def __init__(self, device: Any, name: str | None, sequences: int = USUAL_SEQUENCES) -> None:
        self.device = device
        self.name = name
        self.sequences = sequences

    def free_bytes(self) -> int:
        return int(self.device.mem_get_info()[0])

    def settle(self) -> None:
        if supports(self.device, Capability.SYNCHRONIZE):
            self.device.synchronize()
        if supports(self.device, Capability.EMPTY_CACHE):
            self.device.empty_cache()

    def settled_free_bytes(self) -> int:
        self.settle()
        return self.free_bytes()

    @cached_property
    def size(self) -> int:
        """A request that dwarfs the granularity, and leaves most free memory to others."""
        free = self.free_bytes()
        size = min(_USUAL_SIZE, free // 4 // _SMALLEST_SIZE * _SMALLEST_SIZE)
        if size < _SMALLEST_SIZE:
            raise Skipped(f"only {format_size(free)} is free")
        return size

    def raw(self, nbytes: int) -> ExitStack:
        return holding(self.device.malloc(nbytes), self.device.free)

    def cached(self, nbytes: int) -> ExitStack:
        return holding(self.device.allocate(nbytes), self.device.release)

    def expect_about(
        self, what: str, actual: int, expected: int, failure: type[Broken] = Mismatch
    ) -> None:
        if abs(actual - expected) > max(GRANULARITY, self.size // 4):
            raise failure(f"{what} {format_size(actual)}, not about {format_size(expected)}")

    def skip_if_disturbed(self) -> None:
        """Free memory that moves while the device is left alone says nothing of the backend."""
        pause = 0 if supports(self.device, Capability.SIMULATED) else _IDLE_PAUSE_SECONDS
        first = self.free_bytes()
        for _ in range(_IDLE_READINGS):
            time.sleep(pause)
            if abs(self.free_bytes() - first) > GRANULARITY:
                raise Skipped("other processes keep moving free memory; check an idle device")


def retrying(attempt: Callable[[], None]) -> None:
    for _ in range(_RETRIES):
        with suppress(Mismatch):
            return attempt()
    return attempt()


def describe_failure(error: Exception) -> str:
    return str(error) if isinstance(error, Broken) else f"{type(error).__name__}: {error}"


def holding(handle: object, give_back: Callable[[object], object]) -> ExitStack:
    """A block at whose end the handle is given back."""
    block = ExitStack()
    block.callback(give_back, handle)
    return block


def expect(condition: bool, complaint: str) -> None:
    if not condition:
        raise Broken(complaint)


@contextmanager
def expect_error(kind: type[DeviceError], what: str) -> Iterator[None]:
    try:
        yield
    except kind:
        return
    except Exception as error:
        raise Broken(f"{what} raised {type(error).__name__}, not {kind.__name__}") from error
    raise Broken(f"{what} did not raise {kind.__name__}")
