"""The workspaces that cuBLAS keeps, and the copies that it needs."""

import os
import re
import threading
from collections.abc import Mapping
from typing import Any

import torch

from kvbudget import KiB, MiB
from kvbudget_fake._emulation.session import Session

MATRIX_ARGUMENTS = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
    "addbmm": ("batch1", "batch2"),
    "addmv": ("mat",),
    "_scaled_mm": (),
    "_int_mm": (),
    "dot": (),
    "vdot": (),
}


def multiply(session: Session, name: str, call: Mapping[str, Any]) -> None:
    take_workspace(session)
    fuses_bias = name == "addmm" and call["self"].dim() == 1 and min(call["mat2"].shape) > 1
    if (fuses_bias or name == "_scaled_mm") and not _lt_shares_the_workspace():
        _keep(session, "cuBLASLt", MiB)
    matrices = [call[each] for each in MATRIX_ARGUMENTS[name]]
    session.hold(each.nbytes for each in matrices if not _suits_blas(each))


def take_workspace(session: Session) -> None:
    _keep(session, "cuBLAS", workspace_bytes(session))


def workspace_bytes(session: Session) -> int:
    if chosen := re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", "")):
        return sum(int(size) * KiB * int(count) for size, count in chosen)
    return 32 * MiB if session.card.major in (9, 10, 12) else 8 * MiB + 128 * KiB


def _keep(session: Session, library: str, nbytes: int) -> None:
    """There is a workspace for each thread and stream. Backward has a thread of its own."""
    in_backward = torch._C._current_graph_task_id() != -1
    user = library, None if in_backward else threading.get_ident(), session.thread.stream_id
    if session.device_type == "cuda" and user not in session.workspaces:
        session.workspaces[user] = session.allocate(nbytes)


def _lt_shares_the_workspace() -> bool:
    default = "1" if torch.__version__ >= (2, 13) else "0"
    return os.environ.get("TORCH_CUBLASLT_UNIFIED_WORKSPACE", default) == "1"


def _suits_blas(matrix: torch.Tensor) -> bool:
    (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride()[-2:]
    return bool(
        ((across == 1 or columns == 1) and (down >= columns or rows == 1))
        or ((down == 1 or rows == 1) and (across >= rows or columns == 1))
    )
