"""Planning from what a real start-up logged."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from kvbudget._errors import InputError, UnsupportedError
from kvbudget._units import GiB, MiB, format_size
from kvbudget.planning._contract import Engine, Request
from kvbudget.planning._estimates import known
from kvbudget.planning._records import Advice, Figure, Memory, Plan, Verdict
from kvbudget.planning._search import as_advice
from kvbudget.planning._settings import as_args

_COSTS = ("weights", "activations", "non_torch", "graphs")
_LABELS = {"non_torch": "memory outside torch", "kv_cache": "the KV cache"}
_ROUNDS = 3
# ECC takes a sixteenth of a card with GDDR memory, and releases lay out weights differently.
_TOTAL_TOLERANCE, _WEIGHTS_TOLERANCE = 0.08, 0.15
_LARGEST_CORRECTION, _TOKENS_TOLERANCE = 0.2, 0.02
_LEAST_RELIEF_BYTES = 256 * MiB

_Replan = Callable[[Mapping[str, Any], bool], Plan]


@attrs.frozen(kw_only=True, eq=False, repr=False)
class LoggedStart:
    """What an engine's ``read_log`` found. Whatever the log does not say is None.

    ``words`` are the model and flags, and ``free_bytes`` was free at the engine's baseline.
    ``figures`` has the tightest rank's bytes under the names of ``Memory``'s fields. ``failure``
    says how memory failed the start, and ``remedies`` are changes of settings that may avoid that.
    ``ran_out`` means that an allocation failed, rather than a check of the engine's. ``error``
    names a failure that shows no sign of too little memory. ``variables`` are those that the start
    must have had.
    """

    words: tuple[str, ...]
    release: str | None = None
    total_bytes: int | None = None
    free_bytes: int | None = None
    figures: Mapping[str, int] = attrs.field(factory=dict)
    kv_tokens: int | None = None
    max_concurrency: float | None = None
    failure: str | None = None
    ran_out: bool = False
    remedies: Sequence[Mapping[str, Any]] = ()
    error: str | None = None
    variables: Mapping[str, str] = attrs.field(factory=dict)


def plan_logged(
    engine: Engine,
    request: Request,
    logged: LoggedStart,
    settings: Mapping[str, Any],
    changes: Mapping[str, Any],
) -> Plan:
    """Plan from a request that ``calibrated`` gave, and hold the result to the log's outcome."""

    def replan(more: Mapping[str, Any], advice: bool) -> Plan:
        chosen = engine.flags.read({**settings, **more})
        return engine.plan(attrs.evolve(request, advice=advice and request.advice), chosen)

    before = replan({}, not changes)
    # A failure that the plan does not foresee stands until a change frees memory for it.
    unforeseen = logged.failure and (
        before.fits or (logged.ran_out and before.memory.kv_cache.bytes > 0)
    )
    if changes:
        plan = replan(changes, True)
        note = "The estimates are corrected by what the log shows for its own settings."
        plan = attrs.evolve(plan, notes=(note, *plan.notes))
        if not (unforeseen and plan.fits):
            return plan
        if _relieves(before.memory, plan.memory, logged, changes):
            doubt = f"{logged.failure} The log does not show whether these changes free enough."
            return attrs.evolve(plan, marginal=True, warnings=(doubt, *plan.warnings))
        problem = f"{logged.failure} These changes free no memory for that."
        advice = tuple(_remedies(replan, changes, logged))
        return attrs.evolve(plan, fits=False, problem=problem, advice=advice, pin_args=())
    printed = {"kv_tokens": logged.kv_tokens, "max_concurrency": logged.max_concurrency}
    plan = attrs.evolve(
        before,
        memory=_as_logged(before.memory, logged),
        cache=attrs.evolve(before.cache, **_given(printed)),
        notes=("Measured figures are from the log.",),
        warnings=tuple(_surprises(before, logged)),
    )
    if logged.failure:
        advice = tuple(_remedies(replan, {}, logged)) if unforeseen else plan.advice
        return attrs.evolve(
            plan, fits=False, marginal=False, problem=logged.failure, advice=advice, pin_args=()
        )
    if logged.kv_tokens:
        advice = plan.advice if plan.fits else ()
        return attrs.evolve(
            plan, fits=True, marginal=False, problem=None, shortfall_bytes=0, advice=advice
        )
    early = "The log ends early, so the verdict is planned."
    return attrs.evolve(plan, warnings=(early, *plan.warnings))


def _surprises(plan: Plan, logged: LoggedStart) -> Iterator[str]:
    """What a log that gives neither the card's size nor the cache's cannot explain."""
    memory, tokens = plan.memory, logged.kv_tokens
    if not logged.total_bytes and memory.context.bytes > _LARGEST_CORRECTION * memory.total.bytes:
        yield (
            f"{format_size(memory.context.bytes)} of this card was in use before the start. If the "
            "log is of a smaller card, name that one with --device."
        )
    differs = tokens and abs(plan.cache.kv_tokens - tokens) > _TOKENS_TOLERANCE * tokens
    if differs and "kv_cache" not in logged.figures and logged.free_bytes:
        yield (
            f"From the logged readings {plan.engine} would give {plan.cache.kv_tokens:,} tokens, "
            "and the other figures follow that."
        )


def _relieves(
    before: Memory, after: Memory, logged: LoggedStart, changes: Mapping[str, Any]
) -> bool:
    """Once there is a cache, it takes whatever the other parts give up."""
    if any(
        all(str(changes.get(name)) == str(value) for name, value in remedy.items())
        for remedy in logged.remedies
    ):
        return True
    if "kv_cache" in logged.figures or logged.kv_tokens:
        return after.headroom.bytes - before.headroom.bytes >= _LEAST_RELIEF_BYTES
    was, now = (each.weights.bytes + each.activations.bytes for each in (before, after))
    return was - now >= _LEAST_RELIEF_BYTES


def _remedies(replan: _Replan, changes: Mapping[str, Any], logged: LoggedStart) -> Iterator[Advice]:
    """A remedy that leaves too small a cache is completed by the engine's own advice."""
    for remedy in logged.remedies:
        try:
            plan = replan({**changes, **remedy}, True)
        except (InputError, UnsupportedError):
            continue
        args = as_args(remedy)
        if plan.fits:
            yield as_advice(remedy, plan)
        further = [each for each in plan.advice if not set(each.args[::2]) & set(args[::2])]
        yield from (attrs.evolve(each, args=(*args, *each.args)) for each in further[:1])


def _given(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def calibrated(
    engine: Engine, request: Request, logged: LoggedStart, settings: Mapping[str, Any]
) -> Request | None:
    """Correct the estimates until the logged settings give the logged cache.

    Gives None if the log's figures cannot be those of the request's model and card.
    """
    total, chosen = request.card.total_bytes, engine.flags.read(settings)
    if abs((logged.total_bytes or total) - total) > _TOTAL_TOLERANCE * total:
        return None
    if not logged.total_bytes and (logged.free_bytes or 0) > (1 + _TOTAL_TOLERANCE) * total:
        return None
    weights = engine.plan(attrs.evolve(request, advice=False), chosen).memory.weights.bytes
    error = abs(logged.figures.get("weights", weights) - weights)
    if error > max(GiB, _WEIGHTS_TOLERANCE * weights):
        return None
    request = _corrected(engine, request, logged, chosen)
    held = sum(logged.figures.get(name, 0) for name in ("weights", "kv_cache"))
    implausible = held > total or abs(request.correction_bytes) > _LARGEST_CORRECTION * total
    return None if implausible and not logged.total_bytes else request


def _corrected(engine: Engine, request: Request, logged: LoggedStart, settings: Any) -> Request:
    total = logged.total_bytes or max(request.card.total_bytes, logged.free_bytes or 0)
    request = attrs.evolve(request, card=attrs.evolve(request.card, total_bytes=total))

    def attempt() -> Plan:
        return engine.plan(attrs.evolve(request, advice=False), settings)

    if logged.free_bytes is not None:
        # The logged figure includes the communicators, which every plan adds for itself.
        empty = attrs.evolve(request.card, context_bytes=0)
        request = attrs.evolve(request, card=empty, measured=True)
        context = max(0, total - logged.free_bytes - attempt().memory.context.bytes)
        request = attrs.evolve(request, card=attrs.evolve(empty, context_bytes=context))
    for _ in range(_ROUNDS):
        memory = attempt().memory
        if "kv_cache" in logged.figures and memory.kv_cache.basis != "given":
            error = memory.kv_cache.bytes - logged.figures["kv_cache"]
        else:
            error = logged.figures.get("weights", memory.weights.bytes) - memory.weights.bytes
            return attrs.evolve(request, correction_bytes=error)
        request = attrs.evolve(request, correction_bytes=request.correction_bytes + error)
    return request


def _as_logged(memory: Memory, logged: LoggedStart) -> Memory:
    """Costs that the log leaves out share what those that it gives do not explain."""
    figures = {name: known(nbytes, "measured") for name, nbytes in logged.figures.items()}
    if logged.total_bytes and logged.free_bytes is not None:
        figures["context"] = known(logged.total_bytes - logged.free_bytes, "measured")
    planned = {name: getattr(memory, name) for name in _COSTS}
    figures.setdefault("weights", memory.weights)
    missing = {name: max(0, planned[name].bytes) for name in _COSTS if name not in figures}
    rest = sum(each.bytes for each in planned.values())
    rest = max(0, rest - sum(figures[name].bytes for name in _COSTS if name in figures))
    for name, nbytes in missing.items():
        share = rest * nbytes // max(sum(missing.values()), 1)
        figures[name] = Figure(bytes=share, low=0, high=rest, basis="estimated")
    memory = attrs.evolve(memory, **figures)
    parts = [getattr(memory, name) for name in ("context", *_COSTS, "kv_cache")]
    spare = memory.total.bytes - sum(part.bytes for part in parts)
    measured = all(part.basis == "measured" for part in parts)
    return attrs.evolve(memory, headroom=known(spare, "measured" if measured else "estimated"))


def log_alone(engine: str, logged: LoggedStart, obstacle: InputError | UnsupportedError) -> Verdict:
    """Say what the log shows of a start that cannot be planned, or raise if it shows no outcome."""
    if not (logged.failure or logged.kv_tokens):
        raise obstacle
    total = logged.total_bytes
    return Verdict(
        fits=not logged.failure,
        device=f"a card of {format_size(total)}" if total else "an unnamed card",
        engine=engine,
        problem=logged.failure,
        notes=tuple(_figures(logged)),
        warnings=(f"Only the log was read, and nothing is advised: {obstacle}.",),
    )


def _figures(logged: LoggedStart) -> Iterator[str]:
    for name, nbytes in logged.figures.items():
        yield f"Logged for {_LABELS.get(name, name)}: {format_size(nbytes)}."
    if logged.kv_tokens:
        yield f"The cache holds {logged.kv_tokens:,} tokens."
