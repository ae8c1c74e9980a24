"""The fewest cards that hold a number of requests."""

import bisect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from kvbudget._errors import InputError, UnsupportedError
from kvbudget._units import ceil_div
from kvbudget.planning._contract import Engine, Request
from kvbudget.planning._engines import engine_and_card
from kvbudget.planning._records import Plan
from kvbudget.planning._settings import as_args, read_count
from kvbudget.protocols import Device

Changes = Mapping[str, Any]
MOST_CARDS = 4096
_ROOMY_CARD_BYTES = 1 << 44


class Shape(NamedTuple):
    """One way to split a server over ``cards``, which then has so many ``caches`` of its own.

    With ``shares_limit``, its limit on running requests is divided among them.
    """

    changes: Changes
    cards: int
    caches: int = 1
    shares_limit: bool = False


class LayoutSpace(NamedTuple):
    """What an engine's ``layouts(request, settings)`` offers to the search.

    ``replan`` plans with changed settings, on the request's card or another. ``servers`` begins
    with the smallest. ``limit`` gives the changes that cap a cache at so many running requests, and
    ``replicate`` those that run so many replicas from one command, or None where that takes
    separate servers. ``lossy`` changes trade accuracy for memory. ``weights_add_up`` is false where
    more cards hold less of the weights in all, as when each offloads a fixed size. ``ceiling``
    may say quickly how many requests a cache could at most hold, to spare a plan.

    ``limit_sizes_cache`` means that the engine makes room only for the requests of its limit, so
    that a lower one holds fewer.
    """

    replan: Callable[[Request, Changes], Plan]
    servers: Sequence[Shape]
    limit: Callable[[int], Changes]
    replicate: Callable[[int], Changes | None] = lambda count: None
    lossy: Sequence[Changes] = ()
    limit_sizes_cache: bool = False
    weights_add_up: bool = True
    ceiling: Callable[[Request, Changes], int | None] = lambda request, changes: None


@attrs.frozen(kw_only=True)
class Layout:
    """``servers`` started with ``args`` appended take ``cards`` in all, and hold ``requests``.

    Each of the ``replicas`` has a cache of its own. ``lossy`` has those of the flags that trade
    accuracy for memory, and ``marginal`` means that the low end of the estimates would hold too
    few. Where no layout holds the requests, ``cards`` is None and ``problem`` says why.
    """

    device: str
    engine: str
    cards: int | None = None
    servers: int = 0
    replicas: int = 0
    requests: int = 0
    max_model_len: int | None = None
    args: tuple[str, ...] = ()
    lossy: tuple[str, ...] = ()
    marginal: bool = False
    problem: str | None = None


def find_layouts(
    model: str | os.PathLike[str],
    devices: Sequence[str | Device | None],
    requests: int,
    *,
    engine: str | Engine | None = None,
    offline: bool = False,
    cold: bool = True,
    environment: Mapping[str, str] | None = None,
    calibrate: Callable[[Request], Request] = lambda request: request,
    **settings: Any,
) -> list[Layout]:
    """Give each device's fewest cards that hold so many full-length requests at once.

    A lossy layout follows where it takes fewer. Only memory is considered, not speed. The other
    arguments are as for ``plan``; a parallel size that is given stays as it is. ``calibrate``
    corrects each card's request by what a real start measured.
    """
    try:
        requests = read_count(1 << 24)(requests)
    except InputError as error:
        raise InputError(f"--requests {error}") from None
    layouts: list[Layout] = []
    errors = []
    request = None
    for device in [devices] if isinstance(devices, str) else devices:
        chosen, card, measured = engine_and_card(engine, device)
        if not hasattr(chosen, "layouts"):
            raise UnsupportedError(f"{chosen.name} cannot search layouts; drop --requests")
        # Evolving one request lets every card reuse the files and the start-ups that were played.
        request = request or Request(
            model=os.fspath(model),
            card=card,
            environment=os.environ if environment is None else environment,
            offline=offline,
            cold=cold,
            advice=False,
        )
        request = attrs.evolve(request, card=card, measured=measured)
        unanswered = Layout(device=card.name, engine=chosen.name)
        try:
            corrected = calibrate(request)
            space = chosen.layouts(corrected, chosen.flags.read(settings))
            layouts += _on_card(corrected, space, requests, unanswered)
        except (InputError, UnsupportedError) as error:
            errors.append(error)
            layouts.append(attrs.evolve(unanswered, problem=str(error)))
    if errors and len(errors) == len(layouts):
        raise errors[0]
    return layouts


def _on_card(request: Request, space: LayoutSpace, wanted: int, blank: Layout) -> Iterator[Layout]:
    search = _Search(request, space, {}, wanted, blank)
    best = search.fewest(MOST_CARDS + 1)
    largest = max(server.cards for server in space.servers)
    too_many = f"no servers of up to {largest} cards, {MOST_CARDS:,} in all, hold them"
    yield best or attrs.evolve(blank, problem=search.obstacle or too_many)
    for lossy in space.lossy:
        try:
            below = best.cards if best and best.cards else MOST_CARDS + 1
            other = _Search(request, space, lossy, wanted, blank).fewest(below)
        except (InputError, UnsupportedError):
            continue
        if other:
            yield other


class _Search:
    def __init__(
        self, request: Request, space: LayoutSpace, lossy: Changes, wanted: int, blank: Layout
    ) -> None:
        self._request, self._space, self._lossy = request, space, lossy
        self._wanted, self._blank = wanted, blank
        self._plans: dict[frozenset[tuple[str, Any]], Plan | None] = {}
        self._accepted = False
        self._first_refusal: InputError | UnsupportedError | None = None
        self.obstacle: str | None = None  # Why no amount of memory would do.

    def fewest(self, below: int) -> Layout | None:
        """Try card counts upwards. Of equals, the engine's earlier server wins."""
        bounds = self._least_counts()
        waiting = {number: count for number, count in enumerate(bounds) if count}
        servers = self._space.servers
        while waiting:
            number = min(waiting, key=lambda each: waiting[each] * servers[each].cards)
            server, count = servers[number], waiting.pop(number)
            if count * server.cards >= below:
                break
            ceiling = self._ceiling(server)
            if ceiling is not None and ceiling * server.caches * count < self._wanted:
                if ceiling:
                    waiting[number] = ceil_div(self._wanted, ceiling * server.caches)
                continue
            if layout := self._layout(server, count):
                return layout
            if most := self._most(server):
                waiting[number] = max(count + 1, ceil_div(self._wanted, most * server.caches))
        if self._first_refusal and not (self._accepted or any(self._plans.values())):
            raise self._first_refusal
        return None

    def _least_counts(self) -> list[int]:
        """Bound each server's count from below, or give 0 where its cards lack room for weights.

        Splitting a model shrinks neither its weights nor a request's cache in all.
        """
        request, servers = self._request, self._space.servers
        roomy = attrs.evolve(
            request, card=attrs.evolve(request.card, total_bytes=_ROOMY_CARD_BYTES)
        )
        try:
            whole = self._space.replan(roomy, {**servers[0].changes, **self._lossy})
        except (InputError, UnsupportedError):
            whole = None
        self.obstacle = whole.problem if whole and not whole.shortfall_bytes else None
        if whole is None or whole.cards > 1 or whole.memory.kv_cache.basis == "given":
            return [1] * len(servers)
        # Recurrent state sets the block size, so splitting it can leave less of a block unused.
        unlike = whole.cache.state_bytes or self._space.limit_sizes_cache
        held = 0 if unlike else whole.cache.resident_requests
        request_bytes = max(1, whole.memory.kv_cache.bytes // (held + 2) if held else 0)
        usable = request.card.total_bytes - (request.card.context_bytes or 0)
        weights = whole.memory.weights.low * self._space.weights_add_up
        most = [(server.cards * usable - weights) // request_bytes for server in servers]
        return [ceil_div(self._wanted, each + 1) if each >= 0 else 0 for each in most]

    def _ceiling(self, server: Shape) -> int | None:
        changes = {**server.changes, **self._lossy, **self._limited(server, 1)}
        try:
            ceiling = self._space.ceiling(self._request, changes)
        except (InputError, UnsupportedError) as error:
            self._first_refusal = self._first_refusal or error
            return 0
        self._accepted |= ceiling is not None
        return ceiling

    def _plan(self, server: Shape, limit: int | None) -> Plan | None:
        changes = {**server.changes, **self._lossy, **self._limited(server, limit)}
        key = frozenset(changes.items())
        if key not in self._plans:
            try:
                self._plans[key] = self._space.replan(self._request, changes)
            except (InputError, UnsupportedError) as error:
                self._first_refusal = self._first_refusal or error
                self._plans[key] = None
        return self._plans[key]

    def _limited(self, server: Shape, limit: int | None) -> Changes:
        caches = server.caches if server.shares_limit else 1
        return self._space.limit(limit * caches) if limit else {}

    def _most(self, server: Shape) -> int:
        """The most requests that one of a server's caches holds, whatever its limit."""
        if not self._space.limit_sizes_cache:
            # A cache is at its largest beside the smallest batch.
            return self._held(self._plan(server, 1))
        limits = range(1, ceil_div(self._wanted, server.caches) + 1)
        most = bisect.bisect_left(limits, True, key=lambda n: self._held(self._plan(server, n)) < n)
        return max(most, self._held(self._plan(server, None)))

    @staticmethod
    def _held(plan: Plan | None) -> int:
        return plan.cache.resident_requests if plan and plan.fits else 0

    def _layout(self, server: Shape, count: int) -> Layout | None:
        """Keep the engine's own limit on requests if that will do, and otherwise set it."""
        replicas = count * server.caches
        each = ceil_div(self._wanted, replicas)
        if self._most(server) < each:
            return None
        for limit in (None, each):
            plan = self._plan(server, limit)
            held = min(self._held(plan), int(plan.settings["max_num_seqs"])) if plan else 0
            if plan and held >= each:
                break
        else:
            return None
        together = self._space.replicate(count) if count > 1 else None
        limited = self._limited(server, limit)
        cache = plan.memory.kv_cache
        return attrs.evolve(
            self._blank,
            cards=count * server.cards,
            servers=1 if together else count,
            replicas=replicas,
            requests=held * replicas,
            max_model_len=int(plan.settings["max_model_len"]),
            args=as_args({**server.changes, **(together or {}), **limited, **self._lossy}),
            lossy=as_args(self._lossy),
            marginal=plan.marginal or self._held(plan) * cache.low < each * cache.bytes,
        )
