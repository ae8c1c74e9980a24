"""Sends and receives, which return at once and are finished by ``wait``."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from kvbudget_fake._emulation.contents import Operand
from kvbudget_fake._emulation.distributed.ranks import Rank, read, write
from kvbudget_fake._emulation.distributed.transport import HEADER_ROOM, pack, unpack

unfinished: dict["Transfer", None] = {}
"""C++ keeps only its own half of a work, so these keep Python's."""


class Transfer(dist.Work):  # type: ignore[misc]
    def __init__(self, finish: Callable[[], int | None]) -> None:
        super().__init__()
        self._finish: Callable[[], int | None] | None = finish
        self._source: int | None = None
        unfinished[self] = None

    def wait(self, timeout: Any = None) -> bool:
        if finish := self._finish:
            self._finish = None
            unfinished.pop(self)
            with torch._C.DisableTorchFunction():
                self._source = finish()
        return True

    def is_completed(self) -> bool:
        return self.wait()

    def _source_rank(self) -> int | None:
        return self._source


def _tag(rank: Rank, tag: int) -> int:
    return 0 if rank.is_vendors else tag  # NCCL has no tags: messages arrive in their order.


def _send(rank: Rank, tensors: Sequence[Operand], peer: int, tag: int) -> Transfer | None:
    if rank.is_alone:
        return None

    def start() -> Any:
        (source,) = tensors
        value = read(source) if source.small or source.uniform else None
        return rank.backend.send([pack(source.nbytes, [value])], peer, _tag(rank, tag))

    if rank.session.emulation.thread.capture:
        rank.session.emulation.queue(lambda: start().wait())
        return None
    sending = start()
    return Transfer(lambda: sending.wait() and None)


def _receive(rank: Rank, tensors: Sequence[Operand], peer: int | None, tag: int) -> Transfer | None:
    (target,) = tensors
    if rank.is_alone:
        rank.session.emulation.queue(target.forget)
        return None

    def start() -> Callable[[], int]:
        # gloo ends the process if a message is larger than the room for it.
        room = HEADER_ROOM + min(target.nbytes, target.contents.policy.largest_index_bytes)
        message = [torch.empty(room, dtype=torch.uint8)]
        if peer is None:
            receiving = rank.backend.recv_anysource(message, tag)
        else:
            receiving = rank.backend.recv(message, peer, _tag(rank, tag))

        def finish() -> int:
            receiving.wait()
            nbytes, values = unpack(message[0])
            if nbytes != target.nbytes:
                raise dist.DistBackendError(f"{nbytes} bytes were sent for {target.nbytes}")
            write(target, values)
            return int(receiving._source_rank())

        return finish

    if rank.session.emulation.thread.capture:
        rank.session.emulation.queue(lambda: start()())
        return None
    return Transfer(start())


def _receive_from_any(rank: Rank, tensors: Sequence[Operand], tag: int) -> Transfer | None:
    if rank.is_vendors:
        raise RuntimeError("ProcessGroupNCCL does not support recvAnysource")
    return _receive(rank, tensors, None, tag)


KERNELS: dict[str, Callable[..., Transfer | None]] = {
    "send": _send,
    "recv_": _receive,
    "recv_any_source_": _receive_from_any,
}
