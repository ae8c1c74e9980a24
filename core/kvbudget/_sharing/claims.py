"""A claim on a lock that outlasts the lock's file.

A lock on a file is worthless once someone removes the file, as the next process makes a new one.
So its holder also locks one byte of the folder, and one of the folder's parent. A folder takes only
shared locks, but a process can ask whether another holds one.
"""

import os
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_FLOCK = "hhqqi4x"  # struct flock: type, whence, start, length and pid.
_descriptors: set[int] = set()


@contextmanager
def claim(folder: Path, name: str) -> Iterator[bool]:
    """Claim the name for the block, and yield whether nobody else has."""
    opened = []
    alone = True
    try:
        if sys.platform == "linux":
            # Containers may mount one folder under different names.
            for place, key in (folder, name), (folder.parent, f"{folder.name}/{name}"):
                with suppress(OSError):  # The folder may not be readable, or not take locks.
                    opened.append(os.open(place, os.O_RDONLY))
                    _descriptors.add(opened[-1])
                    alone &= _lock_byte(opened[-1], key)
        yield alone
    finally:
        for descriptor in _descriptors.intersection(opened):
            _descriptors.remove(descriptor)
            os.close(descriptor)


def _lock_byte(descriptor: int, key: str) -> bool:
    import fcntl
    import hashlib

    offset = int.from_bytes(hashlib.sha256(key.encode()).digest()[:7])

    def ask(command: int, kind: int) -> int:
        answer = fcntl.fcntl(descriptor, command, struct.pack(_FLOCK, kind, 0, offset, 1, 0))
        return int(struct.unpack(_FLOCK, answer)[0])

    # Locking before looking means that of two who come at once, at least one sees the other.
    ask(fcntl.F_OFD_SETLK, fcntl.F_RDLCK)
    return ask(fcntl.F_OFD_GETLK, fcntl.F_WRLCK) == fcntl.F_UNLCK


def _drop_inherited_claims() -> None:
    """A forked child would otherwise keep the claim after its parent has died."""
    while _descriptors:
        os.close(_descriptors.pop())


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_drop_inherited_claims)
