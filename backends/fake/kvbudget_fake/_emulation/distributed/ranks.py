"""One rank's side of a collective: reading its tensors, exchanging them, writing the results."""

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from kvbudget_fake._emulation.contents import Operand
from kvbudget_fake._emulation.distributed.transport import Value, exchange, is_uniform
from kvbudget_fake._emulation.session import Session

_COMBINE: dict[str, Callable[..., torch.Tensor]] = {
    **dict.fromkeys(["SUM", "AVG", "PREMUL_SUM"], torch.add),
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


class Reduction(NamedTuple):
    name: str
    factor: Any = None


class _Latest(threading.local):
    """A kernel is told only the kind of a reduction, so the group's method leaves this for it."""

    factor: Any = None


latest = _Latest()


class Rank:
    """On torch's fake group there are no others, and this rank ``is_alone``."""

    def __init__(self, group: Any, session: Session) -> None:
        self.session, self.number, self.count = session, group.rank(), group.size()
        self.backend = group._get_backend(session.torch_device)
        self.is_alone = not isinstance(self.backend, dist.ProcessGroupGloo)
        self.is_vendors = group._get_backend_name() != "gloo" and not self.is_alone

    def exchange(self, call: str, outgoing: Sequence[Sequence[Value]]) -> list[list[Value]]:
        """Give each rank its values, and return each one's. All must make the same ``call``."""
        if self.is_alone or self.count == 1:
            return [list(outgoing[self.number])] * self.count
        replies = exchange(self.backend, [call, self.session.device.index], outgoing)
        cards = [card for (_, card), _ in replies]
        for rank, ((theirs, card), _) in enumerate(replies):
            if theirs != call:
                raise dist.DistBackendError(
                    f"the ranks' collectives differ, which would hang a real card: rank "
                    f"{self.number} called {call}, and rank {rank} called {theirs}"
                )
            if self.is_vendors and cards.index(card) != rank:
                raise dist.DistBackendError(
                    f"Duplicate GPU detected: rank {cards.index(card)} and rank {rank} are both "
                    f"on card {card}; give each rank its own with set_device"
                )
        return [values for _, values in replies]

    def reduce(self, parts: Sequence[Value], operation: Reduction) -> Value:
        """The fake group leaves a rank its own part, as it does on any device."""
        known = [part for part in parts[: 1 if self.is_alone else None] if part is not None]
        if self.is_alone or len(known) < len(parts):
            return known[0] if self.is_alone and known else None
        kind, uniform, dtype = operation.name, all(map(is_uniform, known)), known[0].dtype
        wide = torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype
        result = functools.reduce(
            _COMBINE[kind], [(p[:1] if uniform else p).to(wide) for p in known]
        )
        if kind == "AVG":
            result = result / len(parts)
        elif kind == "PREMUL_SUM":
            factor = operation.factor
            result = result * (factor.cpu() if isinstance(factor, torch.Tensor) else factor)
        result = result.to(dtype)
        return result.as_strided(known[0].shape, (0,)) if uniform else result


def reduction_of(boxed: Any) -> Reduction:
    name = str(dist.ReduceOp.RedOpType(boxed.op()).name)
    return Reduction(name, latest.factor if name == "PREMUL_SUM" else None)


def count_of(operand: Operand) -> int:
    return math.prod(operand.layout.shape)


def read(source: Operand) -> Value:
    if not source.known:
        return None
    if source.uniform and source.nbytes:
        return source.element().to(source.layout.dtype).as_strided((count_of(source),), (0,))
    return source.read().resolve_conj().contiguous().view(-1).clone()


def split(value: Value, counts: Sequence[int]) -> list[Value]:
    return [None] * len(counts) if value is None else list(value.split(list(counts)))


def write(target: Operand, parts: Sequence[Value]) -> None:
    """Lay the parts end to end in the target."""
    known = [part for part in parts if part is not None and len(part)]
    contents, dtype = target.contents, target.layout.dtype
    if not target.nbytes:
        return
    if any(part is None for part in parts) or sum(part.nbytes for part in known) != target.nbytes:
        target.forget()
        return
    first = known[0][:1].clone()
    is_one_value = all(is_uniform(p) and p.dtype == dtype and p[:1].equal(first) for p in known)
    if is_one_value and target.whole:
        contents.become(first.reshape(()))
    elif is_one_value and target.uniform and target.element().equal(first.reshape(())):
        return
    elif contents.can_hold_data(dtype) and (target.known or target.whole):
        target.window().copy_(torch.cat(known).view(dtype).view(target.layout.shape))
    else:
        target.forget()
