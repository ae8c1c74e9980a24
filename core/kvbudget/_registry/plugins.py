"""Loading backends from entry points."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast

from kvbudget._capabilities import supports
from kvbudget._errors import BackendUnavailableError, InputError, KVBudgetError
from kvbudget._records import DeviceInfo
from kvbudget.protocols import Backend, Capability, Device

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "kvbudget.backends.v1"


def entry_points(*, rescan: bool = False) -> "dict[str, list[EntryPoint]]":
    """Group the registered entry points by name, importing none of them."""
    import importlib.metadata

    from stevedore import NamedExtensionManager

    if rescan:
        # stevedore's cache misses a change made within 128 s of the last, and drops the
        # distributions' names.
        fresh = list(importlib.metadata.entry_points(group=GROUP))
        NamedExtensionManager.ENTRY_POINT_CACHE[GROUP] = fresh
    found: dict[str, list[EntryPoint]] = {}
    for point in NamedExtensionManager(GROUP, names=[]).list_entry_points():
        same_name = found.setdefault(point.name.lower(), [])
        if point.value not in (other.value for other in same_name):
            same_name.append(point)
    return dict(sorted(found.items()))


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


def load(points: "list[EntryPoint]") -> Backend:
    """Import the one backend registered under a name."""
    if len(points) > 1:
        owners = " and ".join(point.dist.name if point.dist else point.value for point in points)
        raise BackendUnavailableError(f"the name is registered by {owners}; uninstall one")
    # Loaded here because stevedore's managers hide a plugin's error, or let AssertionError escape.
    with plugin_call():
        plugin = points[0].load()
        if isinstance(plugin, type):
            plugin = _SingleDevice(plugin) if hasattr(plugin, "mem_get_info") else plugin()
    if not (hasattr(plugin, "devices") and hasattr(plugin, "open")):
        raise BackendUnavailableError(
            f"{points[0].value} is neither a backend, with devices() and open(), nor a device "
            "class, with mem_get_info()"
        )
    return cast(Backend, plugin)


class _SingleDevice:
    """The backend of an entry point that names a device class."""

    def __init__(self, device_class: type[Any]) -> None:
        self._device_class = device_class
        self.detectable = getattr(device_class, "detectable", True)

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
