"""Planning from what a real start-up logged."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from kvbudget._errors import InputError, UnsupportedError
from kvbudget._units import format_size
from kvbudget.planning._contract import Engine, Request
from kvbudget.planning._estimates import estimate_context, known
from kvbudget.planning._records import Figure, Memory, Plan, Verdict
from kvbudget.planning._search import Search

_COSTS = ("weights", "activations", "non_torch", "graphs")
_LABELS = {"non_torch": "memory outside torch", "kv_cache": "the KV cache"}
_ROUNDS = 3


@attrs.frozen(kw_only=True, eq=False, repr=False)
class LoggedStart:
    """What an engine's ``read_log`` found. Whatever the log does not say is None.

    ``words`` are the model and flags, and ``free_bytes`` was free at the engine's baseline.
    ``figures`` has the tightest rank's bytes under the names of ``Memory``'s fields. ``failure``
    says why the start failed, and ``remedies`` are changes of settings that may avoid that.
    """

    words: tuple[str, ...]
    release: str | None = None
    total_bytes: int | None = None
    free_bytes: int | None = None
    figures: Mapping[str, int] = attrs.field(factory=dict)
    kv_tokens: int | None = None
    max_concurrency: float | None = None
    failure: str | None = None
    remedies: Sequence[Mapping[str, Any]] = ()


def plan_logged(
    engine: Engine,
    request: Request,
    logged: LoggedStart,
    settings: Mapping[str, Any],
    changes: Mapping[str, Any],
) -> Plan:
    """Correct the estimates until the logged settings give the logged cache; plan from there."""
    request = _calibrated(engine, request, logged, engine.flags.read(settings))

    def replan(more: Mapping[str, Any], advice: bool = False) -> Plan:
        chosen = engine.flags.read({**settings, **changes, **more})
        return engine.plan(attrs.evolve(request, advice=advice), chosen)

    plan = replan({}, request.advice)
    if changes:
        note = "The estimates are corrected by what the log shows for its own settings."
        return attrs.evolve(plan, notes=(note, *plan.notes))
    printed = {"kv_tokens": logged.kv_tokens, "max_concurrency": logged.max_concurrency}
    plan = attrs.evolve(
        plan,
        memory=_as_logged(plan.memory, logged),
        cache=attrs.evolve(plan.cache, **_given(printed)),
        notes=("Measured figures are from the log.",),
        warnings=(),
    )
    if logged.failure:
        search = Search(replan, plan)
        tried = (dict(each) for each in logged.remedies if plan.fits and request.advice)
        advice = plan.advice or tuple(map(search.describe, filter(search.fits, tried)))
        return attrs.evolve(
            plan, fits=False, marginal=False, problem=logged.failure, advice=advice, pin_args=()
        )
    if logged.kv_tokens:
        return attrs.evolve(
            plan, fits=True, marginal=False, problem=None, shortfall_bytes=0, advice=()
        )
    return attrs.evolve(plan, warnings=("The log ends early, so the verdict is planned.",))


def _given(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _calibrated(engine: Engine, request: Request, logged: LoggedStart, settings: Any) -> Request:
    request = attrs.evolve(
        request, card=attrs.evolve(request.card, **_given({"total_bytes": logged.total_bytes}))
    )

    def attempt() -> Plan:
        return engine.plan(attrs.evolve(request, advice=False), settings)

    if logged.free_bytes is not None:
        # The logged figure includes the communicators, which every plan adds for itself.
        alone, together = (estimate_context(request, n).bytes for n in (1, attempt().cards))
        context = max(0, request.card.total_bytes - logged.free_bytes - (together - alone))
        card = attrs.evolve(request.card, context_bytes=context)
        request = attrs.evolve(request, card=card, measured=True)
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
    missing = {name: max(0, planned[name].bytes) for name in _COSTS if name not in figures}
    rest = sum(each.bytes for each in planned.values())
    rest = max(0, rest - sum(logged.figures.get(name, 0) for name in _COSTS))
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
