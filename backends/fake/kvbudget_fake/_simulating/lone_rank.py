"""One process for all the ranks of a pipeline stage, over torch's fake process group.

The stage's other ranks are taken to hold what this one does. Other stages' processes are reached
through pipes, which carry only what is on the host. No socket is opened.
"""

import multiprocessing
import os
import pickle
import queue
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from kvbudget import UnsupportedError
from kvbudget_fake._emulation.distributed import collectives
from kvbudget_fake._emulation.libraries import nccl

_POLL_SECONDS = 0.2


class _Done:
    def wait(self, *_: object, **__: object) -> bool:
        return True

    is_completed = wait


class LoneRank:
    def __init__(self, made_communicator: Callable[[], object]) -> None:
        self._made_communicator = made_communicator
        self._connected: set[str] = set()
        self._linked: Sequence[int] = ()
        self._queues: dict[tuple[str, int, int], Any] = {}
        self._torchs = dict(vars(dist))
        self._watch_communicators()
        replacements = {
            "init_process_group": self._start,
            "new_group": lambda ranks=None, *_, **__: self._torchs["new_group"](
                ranks, backend="fake"
            ),
            "send": lambda *args, **kwargs: self._send(*args, **kwargs) and None,
            "recv": lambda tensor, src=None, *a, **k: self._receive(tensor, src, *a, **k) and src,
            "isend": self._send,
            "irecv": self._receive,
            "all_reduce": self._all_reduce,
            "all_gather_object": self._all_gather_object,
            "broadcast_object_list": self._broadcast_objects,
            "monitored_barrier": lambda *_, **__: None,
        }
        vars(dist).update(replacements)
        # A batch of sends and receives checks that its operations are these very functions.
        vars(dist.distributed_c10d).update(isend=dist.isend, irecv=dist.irecv)

    def link(self, ranks: Sequence[int]) -> None:
        context, self._linked = multiprocessing.get_context("fork"), ranks
        pairs = [(a, b) for a in ranks for b in ranks if a != b]
        self._queues = {(k, *pair): context.Queue() for k in ("send", "gather") for pair in pairs}

    def _start(self, *_: object, world_size: int = 1, rank: int = 0, **__: object) -> None:
        self._torchs["init_process_group"](
            "fake", store=dist.HashStore(), world_size=world_size, rank=rank
        )

    def _watch_communicators(self) -> None:
        """torch makes a group's communicator at its first collective on a card."""
        from torch.testing._internal.distributed import fake_pg  # noqa: F401 (it registers itself)

        rank_type = vars(collectives)["Rank"]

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

        vars(collectives)["Rank"] = joining

    def _get(self, kind: str, source: int) -> Any:
        while True:
            with suppress(queue.Empty):
                return pickle.loads(
                    self._queues[kind, source, dist.get_rank()].get(timeout=_POLL_SECONDS)
                )
            with suppress(ChildProcessError):
                if os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                    raise UnsupportedError("another pipeline stage has ended")

    def _gather(self, value: Any, group: Any) -> list[Any]:
        """Give each member's value: that of the process which stands for it."""
        members, own = dist.get_process_group_ranks(group or dist.group.WORLD), dist.get_rank()
        others = [each for each in self._linked if each in members and each != own]
        for other in others:
            self._queues["gather", own, other].put(pickle.dumps(value))
        values = {own: value} | {other: self._get("gather", other) for other in others}
        return [values[max((r for r in values if r <= each), default=own)] for each in members]

    def _all_gather_object(self, outputs: list[Any], obj: Any, group: Any = None, **_: Any) -> None:
        outputs[:] = self._gather(obj, group)

    def _broadcast_objects(
        self, objects: list[Any], src: Any = None, group: Any = None, **named: Any
    ) -> None:
        source = dist.get_group_rank(group or dist.group.WORLD, _peer(src, group, named))
        objects[:] = self._gather(list(objects), group)[source]

    def _all_reduce(
        self, tensor: Any, op: Any = dist.ReduceOp.SUM, group: Any = None, *more: Any, **named: Any
    ) -> Any:
        if tensor.is_cpu and op in (dist.ReduceOp.MIN, dist.ReduceOp.MAX):
            values = torch.tensor(
                self._gather(tensor.tolist(), group), dtype=tensor.dtype, device="cpu"
            )
            tensor.copy_(values.amin(0) if op == dist.ReduceOp.MIN else values.amax(0))
        return self._torchs["all_reduce"](tensor, op, group, *more, **named)

    def _send(
        self, tensor: Any, dst: Any = None, group: Any = None, tag: int = 0, **named: Any
    ) -> Any:
        route = "send", dist.get_rank(), _peer(dst, group, named)
        if not tensor.is_cpu:
            self._torchs["isend"](tensor, dst, group, tag, **named)
        elif route in self._queues:
            self._queues[route].put(pickle.dumps(tensor.tolist()))
        return _Done()

    def _receive(
        self, tensor: Any, src: Any = None, group: Any = None, tag: int = 0, **named: Any
    ) -> Any:
        source = _peer(src, group, named)
        if not tensor.is_cpu:
            self._torchs["irecv"](tensor, src, group, tag, **named)
        elif ("send", source, dist.get_rank()) in self._queues:
            values = torch.tensor(self._get("send", source), dtype=tensor.dtype, device="cpu")
            tensor.copy_(values.view(tensor.shape))
        return _Done()


def _peer(rank: int | None, group: Any, named: dict[str, Any]) -> int:
    in_group = named.get("group_dst", named.get("group_src", 0))
    return int(dist.get_global_rank(group or dist.group.WORLD, in_group) if rank is None else rank)
