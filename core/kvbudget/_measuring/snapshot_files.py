"""Where a file for PyTorch's memory viewer may be written."""

import os
from pathlib import Path

from kvbudget._errors import InputError
from kvbudget._storage import StrPath


def check_snapshot_destination(name: StrPath) -> Path:
    """Refuse before the run, which may be long, and never replace a file of another kind."""
    path = Path(os.path.expanduser(name)).absolute()  # noqa: PTH111 (it keeps an unknown ~name)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"cannot write a snapshot to {path}; name a file in a writable folder")
    if path.is_file():
        with path.open("rb") as file:
            opening = file.read(64)
        if opening and not (opening.startswith(b"\x80") and b"segments" in opening):
            raise InputError(f"{path} is not a memory snapshot, so it is kept; name another file")
    return path
