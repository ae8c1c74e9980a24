"""The planner's public function."""

import os
from collections.abc import Mapping
from typing import Any, Literal

from kvbudget._errors import InputError
from kvbudget._profile import Profile
from kvbudget.planning._contract import Engine, Request
from kvbudget.planning._engines import engine_and_card
from kvbudget.planning._records import Plan
from kvbudget.protocols import Device


def plan(
    model: str | os.PathLike[str],
    device: str | Device | None = None,
    *,
    engine: str | Engine | None = None,
    offline: bool = False,
    compile_cache: Literal["cold", "warm"] = "cold",
    profile: Profile | None = None,
    advice: bool = True,
    environment: Mapping[str, str] | None = None,
    **settings: Any,
) -> Plan:
    """Work out whether ``model`` (a folder, a config file or a Hub id) starts on ``device``.

    ``device`` is a card such as ``"h100-80gb"``, a size, or a real device or its name, whose
    present free memory then counts. ``settings`` are the engine's arguments, such as
    ``max_model_len``, and ``environment`` its variables, by default this process's. ``offline``
    takes the defaults of the engine's Python class instead of its server's. ``profile`` replaces
    the estimates with a measurement. ``advice=False`` skips the search for flags that would fit.

    A model that does not fit is a result. Raises ``InputError`` for what the engine would refuse,
    and ``UnsupportedError`` for what is not modelled.
    """
    if compile_cache not in ("cold", "warm"):
        raise InputError(f"--compile-cache must be cold or warm, not {compile_cache!r}")
    engine, card, measured = engine_and_card(engine, device)
    request = Request(
        model=os.fspath(model),
        card=card,
        measured=measured,
        environment=os.environ if environment is None else environment,
        offline=offline,
        cold=compile_cache == "cold",
        profile=profile,
        advice=advice,
    )
    return engine.plan(request, engine.flags.read(settings))
