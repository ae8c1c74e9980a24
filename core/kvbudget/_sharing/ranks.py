"""Agreement between the ranks of one instance.

Ranks talk through their process group's store rather than by a collective. That takes no device
memory, and a rank that fails cannot be paired with a collective of the others' profile run.
"""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import attrs

from kvbudget._errors import InputError, RankError
from kvbudget._units import checked_bytes

_POLL_SECONDS = 0.02
_LINGER_SECONDS = 3


@attrs.frozen(kw_only=True)
class Agreement:
    """The block counts of a group's ranks, in rank order."""

    by_rank: tuple[int, ...]

    @property
    def blocks(self) -> int:
        """The count that every rank can hold."""
        return min(self.by_rank)

    @property
    def rank(self) -> int:
        """The first rank that can hold no more."""
        return self.by_rank.index(self.blocks)


def agree_on_blocks(
    count_blocks: Callable[[], int], *, group: Any = None, timeout: float = 1800
) -> Agreement:
    """Run ``count_blocks`` on every rank of a torch.distributed group, and share the results.

    Do the profiling inside ``count_blocks``: if it raises on one rank, all raise ``RankError``. So
    they do if a rank has not answered ``timeout`` seconds after another.
    """
    counts = share(lambda: checked_bytes(count_blocks(), "a block count"), group, timeout)
    return Agreement(by_rank=tuple(counts))


def share(work: Callable[[], object], group: Any, timeout: float) -> list[Any]:
    """Return each rank's result, which must be JSON, or raise the first failure on all."""
    with _store_errors():
        exchange = _Exchange(group)
    try:
        result = json.dumps(work())
    except BaseException as error:
        failure = exchange.fail(exchange.rank, f"failed with {type(error).__name__}: {error}")
        if not isinstance(error, Exception):
            raise
        raise failure from error
    with _store_errors():
        return exchange.gather(result, timeout)


@contextmanager
def _store_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankError(
            "the process that hosts the ranks' store, usually rank 0, has exited; its log has the "
            "cause"
        ) from error


class _Exchange:
    """One exchange. Ranks come to their exchanges in the same order, as to collectives."""

    def __init__(self, group: Any) -> None:
        import torch.distributed as dist

        if not (dist.is_available() and dist.is_initialized()):
            raise InputError("call torch.distributed.init_process_group on every rank first")
        self.rank: int = dist.get_rank(group)
        if self.rank < 0:
            raise InputError("this process is not in the group")
        self._ranks = range(dist.get_world_size(group))
        store = (dist.group.WORLD if group is None else group).get_group_store()
        number = store.add(f"kvbudget/exchanges/{self.rank}", 1)
        self._store = dist.PrefixStore(f"kvbudget/{number}", store)

    def gather(self, result: str, timeout: float) -> list[Any]:
        store, keys = self._store, [str(rank) for rank in self._ranks]
        store.set(str(self.rank), result)
        _wait_for(lambda: store.check(keys) or store.check(["verdict"]), timeout)
        if absent := [rank for rank in self._ranks if not store.check([str(rank)])]:
            raise self.fail(absent[0], f"did not answer within {timeout:g} s")
        results = [json.loads(store.get(key)) for key in keys]
        if verdict := self._conclude(None):
            raise _error(*verdict)
        return results

    def fail(self, rank: int, cause: str) -> RankError:
        """Report a failure, and return the first that any rank has reported."""
        verdict = None
        with suppress(RuntimeError):  # A dead store must not hide the cause.
            verdict = self._conclude([rank, cause])
        return _error(*(verdict or (rank, cause)))

    def _conclude(self, proposal: object) -> Any:
        """The first proposal stands, so a latecomer cannot succeed where the rest gave up."""
        store = self._store
        verdict = json.loads(store.compare_set("verdict", "", json.dumps(proposal)))
        # The store may live in this process, which has to stay until the others have read it.
        with suppress(RuntimeError):
            store.add("informed", 1)
            _wait_for(lambda: store.add("informed", 0) == len(self._ranks), _LINGER_SECONDS)
        return verdict


def _error(rank: int, cause: str) -> RankError:
    return RankError(f"rank {rank} {cause}", rank=rank)


def _wait_for(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
