"""Turning whatever a workload raises into one of kvbudget's errors."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kvbudget._errors import DeviceOutOfMemoryError, InputError, KVBudgetError, UnsupportedError


@contextmanager
def reported(subject: Callable[[BaseException], str]) -> Iterator[None]:
    """``subject`` says what failed. Running out of memory is an answer, and the rest bad input."""
    try:
        yield
    except UnsupportedError as error:
        raise UnsupportedError(f"{subject(error)}: {error}") from error
    except KVBudgetError:
        raise
    except (Exception, SystemExit) as error:  # Model code fails with errors of every type.
        reason = str(error).strip().partition("\n")[0]
        if isinstance(error, getattr(sys.modules.get("torch"), "OutOfMemoryError", ())):
            raise DeviceOutOfMemoryError(f"{subject(error)}: {reason}") from error
        raise InputError(f"{subject(error)} ({type(error).__name__}: {reason})") from error
