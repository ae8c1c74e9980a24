"""From a model or a function to a report."""

from collections.abc import Callable
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import attrs

from kvbudget import rules
from kvbudget._budget import kv_budget
from kvbudget._capabilities import supports
from kvbudget._errors import InsufficientMemoryError, UnsupportedError
from kvbudget._profile import Profile
from kvbudget._registry.devices import open_device, use_device
from kvbudget._storage import StrPath, check_destination
from kvbudget.planning import Engine, choose_engine
from kvbudget.planning._cards import read_card
from kvbudget.profiling._model_run import LoadFormat, ModelRun, OnProgress
from kvbudget.profiling._report import Report
from kvbudget.profiling._user_function import measure_function, name_of
from kvbudget.protocols import Capability, Device


def profile_model(
    model: StrPath,
    device: Device | str | None = None,
    *,
    engine: Engine | str | None = None,
    load_format: LoadFormat = "auto",
    save: StrPath | None = None,
    on_progress: OnProgress | None = None,
    **settings: Any,
) -> Report:
    """Load a transformers model, run a batch like an engine's profile run, and size its cache.

    ``model`` is a folder, a config file or a Hub id, and ``settings`` are the engine's, as for
    ``plan``. ``save`` is checked before the run, and gets the profile. ``on_progress`` is told the
    present step, the bytes loaded so far, and their total if it is known. Not fitting is a result.
    """
    destination = _destination(save)
    opened = _open(device)
    engine = _engine(engine, opened)
    run = ModelRun(str(model), opened, engine, settings, _defaults(engine, opened), load_format)
    report = _measure(lambda: run.profile(on_progress), opened, run.settings, destination)
    if report.budget is None:
        return report
    if run.unplanned:
        return _warned(report, f"blocks are not counted, as {run.unplanned}")
    cache, problem = run.cache_within(report.budget.available_bytes)
    return attrs.evolve(report, cache=cache, problem=report.problem or problem)


def profile_function(
    function: Callable[..., object] | str,
    device: Device | str | None = None,
    *,
    engine: Engine | str | None = None,
    gpu_memory_utilization: float | None = None,
    save: StrPath | None = None,
) -> Report:
    """Measure a function, or the one named as ``MODULE:FUNCTION`` or ``FILE.py:FUNCTION``.

    If it returns a function, its own allocations are the weights, and that is the batch. Its
    parameter ``device``, or else a first one without a default, gets torch's name for the device.
    The engine only supplies the default utilization. Not fitting is a result.
    """
    destination = _destination(save)
    opened = _open(device)
    utilization = gpu_memory_utilization
    if utilization is None:
        utilization = _defaults(_engine(engine, opened), opened)["gpu_memory_utilization"]
    rules.requested(1, utilization)  # A bad one is refused before the run.
    place = "the device"

    def measure() -> Profile:
        nonlocal place
        has_torch = supports(opened, Capability.TORCH) and find_spec("torch")
        with use_device(opened), opened.torch_device() if has_torch else nullcontext() as name:
            place = name or place
            return measure_function(function, opened, name)

    report = _measure(measure, opened, {"gpu_memory_utilization": utilization}, destination)
    measured, target = report.profile, name_of(function)
    if measured and not (measured.consumed_bytes or measured.peak_increase_bytes):
        return _warned(report, f"{target} took no memory on {place}; check that it runs there")
    if measured and not measured.weights_bytes:
        return _warned(
            report,
            f"{target} loaded no weights before its batch; if it loads a model, have it return a "
            "function that runs the batch",
        )
    return report


def _measure(
    run: Callable[[], Profile], device: Any, settings: dict[str, Any], destination: Path | None
) -> Report:
    emulated = supports(device, Capability.SIMULATED)
    report = Report(device=read_card(device)[0].name, emulated=emulated, settings=settings)
    try:
        measured = run()
        report = attrs.evolve(report, profile=measured)
        if destination:
            measured.save(destination)
        budget = kv_budget(measured, settings["gpu_memory_utilization"])
    except InsufficientMemoryError as error:
        if report.profile is None and destination:
            report = _warned(report, f"{destination} was not written, as the run did not finish")
        return attrs.evolve(report, problem=str(error))
    problem = None if budget.available_bytes > 0 else f"Nothing is left for the cache: {budget}."
    report = attrs.evolve(report, budget=budget, problem=problem, warnings=budget.notes)
    if emulated:
        return _warned(
            report,
            "a fake has no GPU libraries, whose own memory a real device would add to non-torch",
        )
    return report


def _warned(report: Report, warning: str) -> Report:
    return attrs.evolve(report, warnings=(*report.warnings, warning))


def _destination(save: StrPath | None) -> Path | None:
    return None if save is None else check_destination(save, "profile")


def _open(device: Device | str | None) -> Any:
    return open_device(device) if device is None or isinstance(device, str) else device


def _engine(engine: Engine | str | None, device: Device) -> Engine:
    return choose_engine(engine, device) if engine is None or isinstance(engine, str) else engine


def _defaults(engine: Engine, device: Device) -> dict[str, Any]:
    if not hasattr(engine, "defaults"):
        raise UnsupportedError(f"{engine.name} has no profile run; use `kvbudget plan`")
    return dict(engine.defaults(read_card(device)[0]))
