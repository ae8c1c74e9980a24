"""Listing and opening the devices of one torch module."""

import os
import re
import sys
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from kvbudget._cards import Card, read_cards
from kvbudget._errors import BackendUnavailableError, InputError
from kvbudget._records import DeviceInfo

if TYPE_CHECKING:
    from kvbudget.torch_backend._device import TorchDevice


class TorchBackend:
    """The object that an entry point names. ``device_class`` must be importable by its name.

    Given as ``"module:Class"``, it is imported only for a device, and not for every plan.
    ``cards`` is the path of a file for ``kvbudget.cards.read_cards``.
    """

    def __init__(
        self,
        device_class: "type[TorchDevice] | str",
        *,
        aliases: Iterable[str] = (),
        cards: str | os.PathLike[str] | None = None,
    ) -> None:
        self._named_class = device_class
        self._cards_file = cards
        self.aliases = tuple(aliases)

    @cached_property
    def _device_class(self) -> "type[TorchDevice]":
        import pkgutil

        named = self._named_class
        return pkgutil.resolve_name(named) if isinstance(named, str) else named

    def cards(self) -> list[Card]:
        return [] if self._cards_file is None else read_cards(self._cards_file)

    def devices(self) -> Mapping[str, DeviceInfo]:
        self._device_class.check_installed()
        runtime = getattr(sys.modules.get("torch"), self._device_class.device_type, None)
        if runtime is not None and runtime.is_initialized():
            return self._list_here()
        from kvbudget.torch_backend._child import call_in_child

        # Starting a runtime may create a context of several hundred MiB, and rules out forking.
        return call_in_child(self._list_here)

    def open(self, selector: str) -> "TorchDevice":
        if not re.fullmatch(r"[0-9]{0,6}", selector):
            raise InputError(f"a device is chosen by its index, such as 0, not by {selector!r}")
        self._device_class.check_installed()
        runtime = self._usable_runtime()
        index = int(selector) if selector else runtime.current_device()
        if index >= (count := runtime.device_count()):
            raise InputError(
                f"there is no device {index}: this process sees {count}, numbered from 0"
            )
        return self._device_class(index)

    def _list_here(self) -> dict[str, DeviceInfo]:
        indices = range(self._usable_runtime().device_count())
        return {str(index): self._device_class(index).listing() for index in indices}

    def _usable_runtime(self) -> Any:
        name = f"torch.{self._device_class.device_type}"
        try:
            runtime = self._device_class.load_runtime()
        except (ImportError, OSError, RuntimeError, AttributeError) as error:
            raise BackendUnavailableError(f"{name} cannot load: {_root_cause(error)}") from error
        if not runtime.is_available():
            raise BackendUnavailableError(
                f"{name} finds no device; check the driver and the variable that sets which "
                "devices are visible"
            )
        return runtime


def _root_cause(error: BaseException) -> str:
    """torch wraps a missing library's name in errors that do not repeat it."""
    from kvbudget.torch_backend._device import first_line

    while (cause := error.__cause__ or error.__context__) is not None:
        error = cause
    return first_line(error)
