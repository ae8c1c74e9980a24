"""Handles that keep a resource alive until it is given back, exactly once."""

from typing import Any

from kvbudget._errors import DeviceError

# Shared by every device object, so that opening a device twice gives two views of one device.
_live: dict["Handle", Any] = {}


class Handle:
    def __init__(self, origin: str, resource: object) -> None:
        self.origin = origin
        _live[self] = resource

    def __repr__(self) -> str:
        return f"<handle from {self.origin}>"


def redeem(handle: object, origin: str) -> Any:
    """Return the resource and forget it."""
    if not isinstance(handle, Handle) or handle.origin != origin:
        raise DeviceError(f"{handle!r} did not come from {origin}")
    try:
        return _live.pop(handle)
    except KeyError:
        raise DeviceError(f"{handle!r} was already given back") from None
