"""One process on a machine: its device for each card, and what those have in common."""

import os
from collections.abc import Callable
from typing import Any

import attrs

from kvbudget import InputError
from kvbudget_fake._allocator.config import Config
from kvbudget_fake._device.notices import warn
from kvbudget_fake._driver.machine import Machine

device_listeners: list[Callable[[Any], object]] = []
"""Each is told of every fake device that this Python process goes on to make."""


class Process:
    """A ``launched`` process was started on the machine, and obeys its environment as torch would.

    A ``neighbour`` stands for another program. ``extensions`` is for what higher layers keep.
    """

    def __init__(
        self,
        machine: Machine,
        make_device: Callable[["Process", int], Any],
        *,
        launched: bool = False,
        neighbour: bool = False,
    ) -> None:
        self.machine, self.launched, self.neighbour = machine, launched, neighbour
        self.devices: dict[int, Any] = {}
        self.on_open: list[Callable[[Any], object]] = []
        self.extensions: dict[type, Any] = {}
        self.config = Config.of(machine.settings)
        self._make_device = make_device
        self._has_read_environment = False

    @property
    def pid(self) -> int:
        return 0 if self.neighbour else os.getpid()

    @property
    def has_context(self) -> bool:
        return any(device.context.is_open for device in list(self.devices.values()))

    def device(self, index: int) -> Any:
        """Give the device for a card. It takes no context until it is used."""
        if index not in self.devices:
            self.devices.setdefault(index, self._make_device(self, index))
        return self.devices[index]

    def read_environment(self, *, for_good: bool = True) -> None:
        """Take the allocator's settings from the environment, which torch does at first use."""
        if self._has_read_environment:
            return
        try:
            config = Config.of(self.machine.settings).at_start_up(os.environ)
        except ValueError as error:
            raise InputError(f"{error} (in PYTORCH_ALLOC_CONF or its kin)") from None
        self._has_read_environment = for_good
        if config.backend != "native":
            config = attrs.evolve(config, expandable=True)
        if config.backend != self.config.backend:
            warn(f"the driver's pool under {config.backend} is estimated as expandable segments")
        self._configure(config)

    def read_environment_afresh(self) -> None:
        """Go on as a worker would that was spawned now, with the variables as they stand."""
        self._has_read_environment = False
        self.read_environment(for_good=False)

    def change_settings(self, text: str) -> None:
        """Do what torch's ``_set_allocator_settings`` does."""
        self.read_environment()
        self._configure(self.config.changed(text))

    def _configure(self, config: Config) -> None:
        previous, self.config = self.config, config
        for device in list(self.devices.values()):
            own = device.context.allocator.config.fraction
            kept = config if own == previous.fraction else attrs.evolve(config, fraction=own)
            device.controls.configure(kept)
