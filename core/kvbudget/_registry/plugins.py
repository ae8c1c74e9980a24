"""Loading backends and engines from entry points."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn, cast

from kvbudget._capabilities import supports
from kvbudget._errors import BackendUnavailableError, InputError, KVBudgetError
from kvbudget._records import DeviceInfo
from kvbudget.protocols import Backend, Capability, Device


@contextmanager
def plugin_call() -> Iterator[None]:
    """Turn whatever a plugin raises into a one-line reason."""
    try:
        yield
    except KVBudgetError:
        raise
    except (Exception, SystemExit) as error:
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        raise BackendUnavailableError(f"the plugin failed with {reason}") from error


def _raise(_manager: object, _point: object, error: BaseException) -> NoReturn:
    raise error


class Group:
    """The plugins of one entry-point group, by their names in lower case."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._scanned: dict[str, list[Any]] | None = None

    def _points(self) -> dict[str, list[Any]]:
        if self._scanned is None:
            self.rescan()
        return self._scanned or {}

    def rescan(self) -> None:
        # stevedore's own scan is cached on disk, where it misses a change made within 128 s of the
        # last, and drops the distributions' names.
        from importlib.metadata import entry_points

        installed = entry_points()  # This opens a file of every package, so it serves both groups.
        for group in {self, *(each for each in (BACKENDS, ENGINES) if each._scanned is None)}:
            group._keep(installed.select(group=group._name))

    def _keep(self, points: Iterable[Any]) -> None:
        self._scanned = {}
        for point in sorted(points, key=lambda each: each.name.lower()):
            same_name = self._scanned.setdefault(point.name.lower(), [])
            if point.value not in (other.value for other in same_name):
                same_name.append(point)

    def names(self) -> list[str]:
        return list(self._points())

    def distribution(self, name: str) -> str | None:
        return getattr(self._points()[name][0].dist, "name", None)

    def load(self, name: str) -> Any:
        """Import the one plugin of that name. Raises ``BackendUnavailableError`` if it fails."""
        from stevedore import ExtensionManager

        points = self._points()[name]
        if len(points) > 1:
            owners = " and ".join(each.dist.name if each.dist else each.value for each in points)
            raise BackendUnavailableError(f"the name is registered by {owners}; uninstall one")

        class OnePlugin(ExtensionManager[Any]):
            def list_entry_points(self) -> list[Any]:
                return points

        with plugin_call():
            return next(iter(OnePlugin(self._name, on_load_failure_callback=_raise))).plugin


BACKENDS = Group("kvbudget.backends.v1")
ENGINES = Group("kvbudget.engines.v1")


def load_backend(name: str) -> Backend:
    plugin = BACKENDS.load(name)
    if isinstance(plugin, type):
        with plugin_call():
            plugin = _SingleDevice(plugin) if hasattr(plugin, "mem_get_info") else plugin()
    if hasattr(plugin, "devices") and hasattr(plugin, "open"):
        return cast(Backend, plugin)
    if hasattr(plugin, "cards"):
        return _CardsOnly(plugin)
    raise BackendUnavailableError(
        f"{name} is neither a backend, with devices() and open() or with cards(), nor a device "
        "class, with mem_get_info()"
    )


class _SingleDevice:
    """The backend of an entry point that names a device class."""

    def __init__(self, device_class: type[Any]) -> None:
        self._device_class = device_class
        self.detectable = getattr(device_class, "detectable", True)
        self.cards = getattr(device_class, "cards", tuple)

    def devices(self) -> Mapping[str, DeviceInfo]:
        device = self._device_class()
        if supports(device, Capability.DESCRIPTION):
            return {"0": device.describe()}
        _, total = device.mem_get_info()
        return {"0": DeviceInfo(name=self._device_class.__name__, total_bytes=total)}

    def open(self, selector: str) -> Device:
        if selector not in ("", "0"):
            raise InputError(f"this backend has only device 0, not {selector!r}")
        return cast(Device, self._device_class())


class _CardsOnly:
    """The backend of a plugin that describes cards and drives none."""

    def __init__(self, plugin: Any) -> None:
        self.cards = plugin.cards

    def devices(self) -> NoReturn:
        raise BackendUnavailableError("it only describes cards, which open as fake:CARD")

    def open(self, selector: str) -> NoReturn:
        self.devices()
