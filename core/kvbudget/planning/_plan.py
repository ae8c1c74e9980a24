"""The planner's public function."""

import os
from typing import Any, Literal

import attrs

from kvbudget._errors import InputError
from kvbudget._profile import Profile
from kvbudget.planning import _remarks
from kvbudget.planning._advice import advise, longest_context, pin
from kvbudget.planning._cards import read_card
from kvbudget.planning._deployment import Request
from kvbudget.planning._engines import choose_engine
from kvbudget.planning._files import read_files
from kvbudget.planning._planner import Planner
from kvbudget.planning._records import Plan
from kvbudget.planning._settings import as_args, read_settings
from kvbudget.protocols import Device


def plan(
    model: str | os.PathLike[str],
    device: str | Device | None = None,
    *,
    engine: str | None = None,
    offline: bool = False,
    compile_cache: Literal["cold", "warm"] = "cold",
    profile: Profile | None = None,
    advice: bool = True,
    **settings: Any,
) -> Plan:
    """Work out whether ``model`` (a folder, a config file or a Hub id) starts on ``device``.

    ``device`` is a card such as ``"h100-80gb"``, a size, or a real device or its name, whose
    present free memory then counts. ``settings`` are vLLM's engine arguments, such as
    ``max_model_len``. ``offline`` takes the defaults of ``LLM()`` instead of the server's.
    ``profile`` replaces the estimates with a measurement. ``advice=False`` skips the search for
    flags that would fit.

    A model that does not fit is a result. Raises ``InputError`` for what the engine would refuse,
    and ``UnsupportedError`` for what is not modelled.
    """
    if compile_cache not in ("cold", "warm"):
        raise InputError(f"--compile-cache must be cold or warm, not {compile_cache!r}")
    chosen = read_settings(settings)
    card = read_card(device)
    request = Request(
        card=card,
        engine=choose_engine(engine, card.info.platform),
        files=read_files(os.fspath(model), chosen.revision, chosen.hf_overrides or {}),
        offline=offline,
        cold=compile_cache == "cold",
    )
    planner = Planner(request, profile)
    outcome = planner.solve(chosen)
    result = attrs.evolve(
        outcome.plan,
        cache=attrs.evolve(outcome.plan.cache, largest_model_len=longest_context(planner, outcome)),
        notes=tuple(_remarks.notes(outcome)),
        warnings=tuple(_remarks.warnings(outcome)),
    )
    if result.fits:
        return attrs.evolve(result, pin_args=as_args(pin(outcome)))
    if not advice:
        return result
    found = advise(planner, outcome)
    if any(each.args[:-1] == ("--max-model-len",) for each in found):
        return attrs.evolve(result, advice=found)
    return attrs.evolve(
        result, advice=found, problem=f"{result.problem} No context length alone can help."
    )
