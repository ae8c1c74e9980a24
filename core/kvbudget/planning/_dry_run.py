"""The dry run's public function."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from kvbudget._errors import InputError
from kvbudget._storage import StrPath
from kvbudget.planning._contract import Engine
from kvbudget.planning._records import Verdict
from kvbudget.planning._settings import as_args
from kvbudget.protocols import Device

if TYPE_CHECKING:
    from kvbudget.planning.emulated import Session


def dry_run(
    model: str | os.PathLike[str],
    device: str | Device | None = None,
    *,
    engine: str | Engine | None = None,
    python: StrPath | None = None,
    args: Sequence[str] = (),
    offline: bool = False,
    compile_cache: Literal["cold", "warm"] = "cold",
    advice: bool = True,
    environment: Mapping[str, str] | None = None,
    run_model_code: bool = False,
    all_graphs: bool = False,
    rules: Sequence[StrPath] = (),
    save: StrPath | None = None,
    snapshot: StrPath | None = None,
    progress: Callable[[str], object] | None = None,
    log: Callable[[str], object] | None = None,
    session: "Session | None" = None,
    **settings: Any,
) -> Verdict:
    """Start the engine itself on fake cards. The arguments that ``plan`` has mean the same here.

    The engine is the one installed for ``python``; or else the release that ``engine`` names, whose
    environment is built on first use; or else the present environment's. It gets ``args`` as they
    are, and then ``settings`` as flags. ``run_model_code`` lets it run the Python in the model's
    repository. ``all_graphs`` captures every size, and not only the largest. ``rules`` are files of
    ``kvbudget_fake.register_rule`` functions.

    ``save`` and ``snapshot`` are files to write: a ``Profile``, and one for PyTorch's memory
    viewer. ``progress`` is told of each phase, and ``log`` of each line of the engine's output.
    A ``session`` keeps the engine imported between runs.

    Gives a ``Plan`` if the engine starts, and a ``Verdict`` with its message if it refuses or runs
    out of memory. Raises ``UnsupportedError`` where the stand-ins fall short.
    """
    from kvbudget.planning.emulated._running import Order, run

    if compile_cache not in ("cold", "warm"):
        raise InputError(f"--compile-cache must be cold or warm, not {compile_cache!r}")
    if isinstance(args, str) or isinstance(rules, (str, os.PathLike)):
        raise InputError("args and rules are lists; split a command line with shlex.split")
    given = {name: value for name, value in settings.items() if value is not None}
    order = Order(
        model=os.fspath(model),
        device=device,
        engine=engine,
        python=python,
        args=(*map(str, args), *as_args(given)),
        offline=offline,
        cold=compile_cache == "cold",
        advice=advice,
        environment=os.environ if environment is None else environment,
        run_model_code=run_model_code,
        all_graphs=all_graphs,
        rules=rules,
        save=save,
        snapshot=snapshot,
        progress=progress or (lambda _: None),
        log=log or (lambda _: None),
    )
    return run(order, session)
