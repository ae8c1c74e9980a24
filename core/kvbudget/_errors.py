"""The errors that kvbudget raises.

Details are optional keyword arguments kept as attributes, so that the default pickling of
exceptions (call the class with the message, then restore ``__dict__``) carries them between ranks.
"""


class KVBudgetError(Exception):
    """Base of every error that kvbudget raises."""


class InputError(KVBudgetError, ValueError):
    """A value or file is not valid."""


class UnsupportedError(KVBudgetError):
    """The input is valid, but kvbudget does not model it."""


class BackendUnavailableError(KVBudgetError):
    """A backend cannot run here; the message is the reason."""


class CapabilityError(KVBudgetError):
    """The result needs something that the device cannot do."""


class MeasurementError(KVBudgetError):
    """Readings contradict one another. ``readings`` holds the earlier and the later snapshot."""

    def __init__(self, message: str, *, readings: tuple[object, ...] = ()) -> None:
        super().__init__(message)
        self.readings = readings


class InsufficientMemoryError(KVBudgetError):
    """More memory was requested than is free."""

    def __init__(
        self,
        message: str,
        *,
        requested_bytes: int | None = None,
        free_bytes: int | None = None,
        highest_utilization: float | None = None,
    ) -> None:
        super().__init__(message)
        self.requested_bytes = requested_bytes
        self.free_bytes = free_bytes
        self.highest_utilization = highest_utilization


class DeviceError(KVBudgetError):
    """A device call failed. ``code`` is the vendor's error code, where there is one."""

    def __init__(self, message: str, *, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


class DeviceOutOfMemoryError(DeviceError, InsufficientMemoryError):
    """The device refused an allocation."""

    def __init__(
        self,
        message: str,
        *,
        code: int | None = None,
        requested_bytes: int | None = None,
        free_bytes: int | None = None,
    ) -> None:
        InsufficientMemoryError.__init__(
            self, message, requested_bytes=requested_bytes, free_bytes=free_bytes
        )
        self.code = code


class LockTimeoutError(KVBudgetError, TimeoutError):
    """Another process held the start-up lock for too long; the message says which."""


class RankError(KVBudgetError):
    """A rank failed while the ranks were sizing their caches. Every rank gets this error."""

    def __init__(self, message: str, *, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank
