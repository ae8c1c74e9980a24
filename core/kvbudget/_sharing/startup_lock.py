"""Taking turns to start on a shared device."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from kvbudget._capabilities import why_missing
from kvbudget._errors import CapabilityError, InputError, LockTimeoutError
from kvbudget._sharing.claims import claim
from kvbudget._sharing.ranks import share
from kvbudget.protocols import Capability

FOLDER_VARIABLE = "KVBUDGET_LOCK_DIR"
# Not tempfile's choice, which follows TMPDIR and so differs between users.
_DEFAULT_FOLDER = "/tmp/kvbudget-locks"
_RANK_GRACE_SECONDS = 60
_POLL_SECONDS = 0.05


@contextmanager
def startup_lock(
    device: Any, *, timeout: float = 1800, identity: str | None = None, group: Any = None
) -> Iterator[None]:
    """Hold the physical device's lock. Keep it from the baseline until the cache is allocated.

    Raises ``LockTimeoutError``, naming the holder, after ``timeout`` seconds. ``identity`` names a
    device that cannot name itself. The ranks of one instance all pass their torch.distributed
    ``group``: the locks are then taken in one order, so two instances cannot each hold a card that
    the other waits for.
    """
    if not (isinstance(timeout, int | float) and timeout >= 0):
        raise InputError(f"timeout must be zero or more seconds, not {timeout!r}")
    with ExitStack() as held:
        if group is None:
            held.enter_context(_locked(identity or _identity(device), timeout))
        else:
            _lock_in_order(held, device, identity, group, timeout)
        yield


def _identity(device: Any) -> str:
    if reason := why_missing(device, Capability.IDENTITY):
        raise CapabilityError(
            f"the lock needs the identity capability, which the device lacks ({reason}); pass "
            "identity=, a name that every process gives this physical device"
        )
    return str(device.identity())


def _lock_in_order(
    held: ExitStack, device: Any, identity: str | None, group: Any, timeout: float
) -> None:
    import socket

    patience = timeout + _RANK_GRACE_SECONDS
    cards = share(lambda: (identity or _identity(device), socket.gethostname()), group, patience)

    def take(card: tuple[str, str]) -> None:
        if cards.index(list(card)) == group.rank():  # Ranks on one card share its lock.
            held.enter_context(_locked(card[0], timeout))

    for card in sorted(set(map(tuple, cards))):
        share(partial(take, card), group, patience)


@contextmanager
def _locked(identity: str, timeout: float) -> Iterator[None]:
    from urllib.parse import quote

    folder = Path(os.environ.get(FOLDER_VARIABLE) or _DEFAULT_FOLDER).expanduser().resolve()
    name = quote(identity, safe="")
    note = folder / f"{name}.holder"
    deadline = time.monotonic() + timeout
    while (held := _try_lock(folder, name)) is None:
        if time.monotonic() >= deadline:
            raise LockTimeoutError(
                f"waited {timeout:g} s for the start-up lock of {identity}, held by "
                f"{_holder(note)}; let that instance finish starting, or raise the timeout"
            )
        time.sleep(_POLL_SECONDS)
    with held:
        try:
            _sign(note)
            yield
        finally:
            with suppress(OSError):
                note.unlink()


def _try_lock(folder: Path, name: str) -> ExitStack | None:
    """Return a block at whose end the lock is released, or None if another holds it."""
    import filelock

    lock = filelock.FileLock(folder / f"{name}.lock", mode=0o666, thread_local=False)
    with ExitStack() as held:
        try:
            with suppress(FileExistsError):
                folder.mkdir(parents=True)
                folder.chmod(0o777)  # Not sticky: each holder replaces the last one's note.
            held.enter_context(lock.acquire(timeout=0))
        except filelock.Timeout:
            return None
        except OSError as error:
            raise InputError(
                f"cannot lock in {folder}: {error.strerror}; set {FOLDER_VARIABLE} to a folder "
                "that every instance can write"
            ) from None
        return held.pop_all() if held.enter_context(claim(folder, name)) else None


def _sign(note: Path) -> None:
    """Leave word of who holds the lock. Only the program is named: arguments may hold keys."""
    import socket

    import psutil

    text = (
        f"process {os.getpid()} ({Path(sys.argv[0]).name}) of user {psutil.Process().username()} "
        f"on {socket.gethostname()} since {time.strftime('%Y-%m-%d %H:%M:%S %Z')}"
    )
    with suppress(OSError):  # The lock works without it.
        note.unlink(missing_ok=True)
        with note.open("x", encoding="utf-8", errors="replace") as file:
            os.fchmod(file.fileno(), 0o644)
            file.write(text)


def _holder(note: Path) -> str:
    with suppress(OSError):
        return repr(note.read_text(encoding="utf-8", errors="replace")[:300])
    return "a process that left no note"
