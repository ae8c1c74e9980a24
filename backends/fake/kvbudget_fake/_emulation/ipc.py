"""Tensors that one process lends to others, as ``torch.multiprocessing`` does with CUDA's IPC.

The memory stays the lender's. What is known of its values moves to a file in memory, which has no
name, and takes room only where it is written.
"""

import functools
import json
import mmap
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import torch

from kvbudget_fake._device.notices import unsupported
from kvbudget_fake._driver.ledger import LOWEST_CARD_ADDRESS, round_up
from kvbudget_fake._emulation.contents import JUNK, ZERO, Contents
from kvbudget_fake._emulation.session import current_emulation
from kvbudget_fake._emulation.tensors import Block, BorrowedBlock, DeviceStorage
from kvbudget_fake._imports import patched

_FILE_BYTES = 1 << 40
# A storage's part of the file begins with its state, a flag, a value and that value's type.
_STATE, _ASSUMED, _VALUE, _TYPE, _HEADER_BYTES = 0, 1, 16, 32, 64
_UNKNOWN, _DATA, _ZEROS, _NEW, _ONE_VALUE = range(5)


class _File:
    def __init__(self, descriptor: int) -> None:
        self.memory, self.identity = mmap.mmap(descriptor, 0), os.fstat(descriptor).st_ino
        self.path = f"/proc/{os.getpid()}/fd/{descriptor}"
        self._lock, self._used = threading.Lock(), 0

    def take(self, nbytes: int) -> int:
        with self._lock:
            start, self._used = self._used, self._used + round_up(nbytes, mmap.PAGESIZE)
        if self._used > _FILE_BYTES:
            raise unsupported("lending more than 1 TiB of small tensors is not emulated")
        return start

    def give_back(self, start: int, nbytes: int) -> None:
        self.memory.madvise(mmap.MADV_REMOVE, start, round_up(nbytes, mmap.PAGESIZE))


@functools.cache
def _own_file(_pid: int) -> _File:
    if sys.platform != "linux":
        raise unsupported("passing a card's tensors to another process is emulated on Linux only")
    descriptor = os.memfd_create("kvbudget-tensors")
    os.ftruncate(descriptor, _FILE_BYTES)
    return _File(descriptor)


@functools.cache
def _lenders_file(path: str, identity: int) -> _File:
    if not (Path(path).exists() and Path(path).stat().st_ino == identity):
        raise RuntimeError("invalid resource handle: the process that sent this tensor has ended")
    with Path(path).open("r+b") as file:
        return _File(file.fileno())


class _Part:
    """Where a storage's values are kept. ``claims`` holds a byte for each borrower."""

    def __init__(self, file: _File, start: int, room: int) -> None:
        self.file, self.start, self.room = file, start, room
        self.claims: list[int] = []
        self.header = memoryview(file.memory)[start : start + _HEADER_BYTES]
        self.data = None
        if room:
            offset = start + _HEADER_BYTES
            self.data = torch.frombuffer(file.memory, dtype=torch.uint8, count=room, offset=offset)


class _SharedContents(Contents):
    __slots__ = ()

    def __del__(self) -> None:
        pass

    @property
    def assumed(self) -> bool:
        return bool(self.shared.header[_ASSUMED])

    @assumed.setter
    def assumed(self, value: bool) -> None:
        self.shared.header[_ASSUMED] = value

    @property
    def data(self) -> Any:  # type: ignore[override]
        return self.shared.data if self.shared.header[_STATE] == _DATA else None

    @property
    def fill(self) -> Any:  # type: ignore[override]
        header = bytearray(self.shared.header)
        if header[_STATE] != _ONE_VALUE:
            return {_ZEROS: ZERO, _NEW: JUNK}.get(header[_STATE])
        dtype = getattr(torch, header[_TYPE:].decode().strip())
        return torch.frombuffer(header, dtype=dtype, count=1, offset=_VALUE)[0]

    def become(self, fill: torch.Tensor | None) -> None:
        header = self.shared.header
        if fill is None or fill is ZERO or fill is JUNK:
            header[_STATE] = _UNKNOWN if fill is None else _ZEROS if fill is ZERO else _NEW
            return
        value = bytes(fill.resolve_conj().resolve_neg().reshape(1).view(torch.uint8).tolist())
        name = str(fill.dtype).removeprefix("torch.").encode()
        header[_VALUE:] = value.ljust(_TYPE - _VALUE) + name.ljust(_HEADER_BYTES - _TYPE)
        header[_STATE] = _ONE_VALUE

    def can_hold_data(self, dtype: torch.dtype) -> bool:
        return bool(self.shared.room)

    def adopt(self, data: torch.Tensor) -> None:
        self.shared.data.copy_(data)
        self.shared.header[_STATE] = _DATA


_awaiting_borrowers: list[tuple[Any, Any, _Part]] = []


class _LentBlock(Block):
    """As in torch, memory that a borrower still has is freed by a later collection."""

    __slots__ = ()

    def __del__(self) -> None:
        _awaiting_borrowers.append((self.session, self.handle, self.contents.shared))
        collect()

    def resize(self, nbytes: int) -> None:
        raise unsupported("resizing a storage that another process was given is not emulated")


class _Loan(BorrowedBlock):
    __slots__ = ()

    def __del__(self) -> None:
        _drop_claim(self.contents.shared.file, *self.contents.shared.claims)


def collect() -> None:
    for _ in range(len(_awaiting_borrowers)):
        if not _awaiting_borrowers:  # Another thread has taken the rest.
            return
        session, handle, part = entry = _awaiting_borrowers.pop(0)
        if not session.emulation.runtime.was_forked:
            if any(part.file.memory[claim] for claim in part.claims):
                _awaiting_borrowers.append(entry)
                continue
            session.release(handle)
            part.file.give_back(part.start, _HEADER_BYTES + part.room)


def _drop_claim(file: _File, claim: int) -> None:
    file.give_back(claim, 1)


def _move_to_the_file(block: Block) -> None:
    contents, file = block.contents, _own_file(os.getpid())
    data, fill, assumed = contents.data, contents.fill, contents.assumed
    room = contents.nbytes if contents.can_hold_data(torch.uint8) else 0
    contents.become(None)
    contents.shared = _Part(file, file.take(_HEADER_BYTES + room), room)
    contents.__class__, block.__class__ = _SharedContents, _LentBlock
    contents.assumed = assumed
    contents.become(fill) if data is None else contents.adopt(data)


def _lend(storage: DeviceStorage) -> tuple[Any, ...]:
    """Return what ``_share_cuda_`` does: the card, a handle, a size, and then the claim."""
    block, nbytes = storage.block, storage.nbytes()
    if not nbytes:
        return block.session.ordinal, None, 0, 0, None, 0, None, False
    if isinstance(block, BorrowedBlock):
        raise RuntimeError("a tensor in memory that this process does not own cannot be sent on")
    with torch._C.DisableTorchFunction():
        if not isinstance(block, _LentBlock):
            _move_to_the_file(block)
    part = block.contents.shared
    part.claims.append(claim := part.file.take(1))
    part.file.memory[claim] = 1
    name = json.dumps([part.file.path, part.file.identity]).encode()
    handle = json.dumps([part.start, part.room]).encode() + name
    return block.session.ordinal, handle, nbytes, 0, name, claim, None, False


_next_address = [LOWEST_CARD_ADDRESS]


def _open(ordinal: int, handle: Any, nbytes: int, _: int, name: Any, claim: int, *__: Any) -> Any:
    session = current_emulation().session(ordinal)
    contents = Contents(nbytes, session.emulation.policy)
    with torch._C.DisableTorchFunction():
        if handle is None:
            return DeviceStorage.over(Block(session, 0))
        start, room = json.loads(handle.removesuffix(name))
        contents.shared = _Part(_lenders_file(*json.loads(name)), start, room)
        contents.shared.claims.append(claim)
        contents.__class__ = _SharedContents
        _next_address[0] += (span := round_up(nbytes, mmap.PAGESIZE))
        return DeviceStorage.over(_Loan(session, contents, _next_address[0] - span))


def _release(name: bytes, claim: int) -> None:
    _drop_claim(_lenders_file(*json.loads(name)), claim)


@contextmanager
def installed() -> Iterator[None]:
    # torch passes tensors on other devices than CUDA's by their storages.
    ForkingPickler.register(DeviceStorage, lambda storage: (_open, _lend(storage)))
    with patched(
        {
            f"{DeviceStorage.__module__}.DeviceStorage._share_cuda_": _lend,
            "torch.UntypedStorage._new_shared_cuda": staticmethod(_open),
            "torch.UntypedStorage._release_ipc_counter_cuda": staticmethod(_release),
        }
    ):
        yield
