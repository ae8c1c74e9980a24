"""One process for all the ranks of a pipeline stage, over torch's fake process group.

Every other rank is taken to hold what this one does. No socket is opened.
"""

import multiprocessing
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from kvbudget_fake._emulation.distributed import collectives
from kvbudget_fake._emulation.libraries import nccl


class _Done:
    def __init__(self, finish: Callable[[], object] = lambda: None) -> None:
        self._finish = finish

    def wait(self, *_: object, **__: object) -> bool:
        finish, self._finish = self._finish, lambda: None
        finish()
        return True

    is_completed = wait


class LoneRank:
    def __init__(self, made_communicator: Callable[[], object]) -> None:
        self._made_communicator = made_communicator
        self._connected: set[str] = set()
        self._queues: dict[tuple[int, int], Any] = {}
        self._originals = {name: getattr(dist, name) for name in ("isend", "irecv")}
        self._replace_groups()
        self._watch_communicators()
        replacements = {
            "send": lambda *args, **kwargs: self._send(*args, **kwargs).wait() and None,
            "recv": self._receive_now,
            "isend": self._send,
            "irecv": self._receive,
            "all_gather_object": _all_gather_object,
            "broadcast_object_list": lambda *_, **__: None,
            "monitored_barrier": lambda *_, **__: None,
        }
        for module in dist, dist.distributed_c10d:
            vars(module).update(replacements)

    def link(self, ranks: Sequence[int]) -> None:
        context = multiprocessing.get_context("fork")
        self._queues = {(a, b): context.Queue() for a in ranks for b in ranks if a != b}

    def _replace_groups(self) -> None:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        start, new_group = dist.init_process_group, dist.new_group

        def init_process_group(*_: object, world_size: int = 1, rank: int = 0, **__: Any) -> None:
            start("fake", store=FakeStore(), world_size=world_size, rank=rank)

        dist.init_process_group = init_process_group
        dist.new_group = lambda ranks=None, *_, **__: new_group(ranks, backend="fake")

    def _watch_communicators(self) -> None:
        """torch makes a group's communicator at its first collective on a card."""
        rank_type = collectives.Rank

        def joining(group: Any, session: Any) -> Any:
            if group.size() > 1 and group.group_name not in self._connected:
                self._connected.add(group.group_name)
                self._made_communicator()
            return rank_type(group, session)

        @nccl.library.function("pi", "ncclCommInitRank", "ncclCommInitRankConfig")
        def start(runtime: Any, communicator: int, ranks: int) -> None:
            if ranks > 1:
                self._made_communicator()
            nccl._start(runtime, communicator, ranks)

        collectives.Rank = joining  # type: ignore[assignment,misc]

    def _send(
        self, tensor: Any, dst: Any = None, group: Any = None, tag: int = 0, **named: Any
    ) -> Any:
        if not tensor.is_cpu:
            self._originals["isend"](tensor, dst, group, tag, **named)
        elif queue := self._queues.get((dist.get_rank(), _peer(dst, group, named))):
            queue.put(tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes())
        return _Done()

    def _receive(
        self, tensor: Any, src: Any = None, group: Any = None, tag: int = 0, **named: Any
    ) -> Any:
        if not tensor.is_cpu:
            self._originals["irecv"](tensor, src, group, tag, **named)
        elif queue := self._queues.get((_peer(src, group, named), dist.get_rank())):
            data = bytearray(queue.get())
            if data:
                tensor.copy_(torch.frombuffer(data, dtype=tensor.dtype).view(tensor.shape))
        return _Done()

    def _receive_now(self, tensor: Any, src: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._receive(tensor, src, *args, **kwargs)
        return src


def _peer(rank: int | None, group: Any, named: dict[str, Any]) -> int:
    in_group = named.get("group_dst", named.get("group_src"))
    return int(dist.get_global_rank(group or dist.group.WORLD, in_group) if rank is None else rank)


def _all_gather_object(outputs: list[Any], value: Any, *_: object, **__: object) -> None:
    outputs[:] = [value] * len(outputs)
