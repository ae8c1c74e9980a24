"""The user's own workload, named as MODULE:FUNCTION."""

import functools
import importlib
import inspect
import re
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kvbudget._errors import InputError
from kvbudget._measuring.profiling import profile
from kvbudget._measuring.readings import snapshot
from kvbudget._profile import Profile
from kvbudget._workloads.failures import reported
from kvbudget.protocols import Device


def names_a_function(target: str) -> bool:
    return re.fullmatch(r"([\w.]+|.+\.py):[^\W\d][\w.]*", target) is not None


def profile_function(target: str, device: Device, torch_device: str | None) -> Profile:
    """Import and call the function. If it returns a function, that is the batch.

    What the import allocates counts as weights. A function that takes an argument gets the name of
    the torch device.
    """
    baseline = snapshot(device)
    returned: list[object] = []
    source = Path(target.rpartition(":")[0])
    folder = source.resolve().parent if source.suffix == ".py" else Path.cwd()
    with _importing_from(folder), reported(functools.partial(_failure, target)):
        function, _module_globals = _find(target)  # Tensors among the globals must stay alive.
        arguments = [torch_device] if _takes_the_device(function) else []
        measured = profile(device, lambda: returned.append(function(*arguments)), baseline=baseline)
        batch = returned[0]
        if inspect.isroutine(batch) or isinstance(batch, functools.partial):
            return profile(device, batch, baseline=baseline)
    return measured


def _takes_the_device(function: Callable[..., object]) -> bool:
    first = next(iter(inspect.signature(function).parameters.values()), None)
    return first is not None and (first.default is first.empty or first.name == "device")


def _find(target: str) -> tuple[Any, dict[str, Any]]:
    source, _, path = target.rpartition(":")
    name, *attributes = path.split(".")
    is_file = source.endswith(".py")
    members = runpy.run_path(source) if is_file else vars(importlib.import_module(source))
    function = members.get(name)
    for attribute in attributes:
        function = getattr(function, attribute, None)
    if not callable(function):
        raise InputError(f"{source} has no function named {path}")
    return function, members


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))


def _failure(target: str, error: BaseException) -> str:
    source = target.rpartition(":")[0]
    stem = Path(source).stem if source.endswith(".py") else source.rpartition(".")[2]
    frames = traceback.extract_tb(error.__traceback__)
    own = [each for each in frames if Path(each.filename).stem == stem]
    return f"{target} failed" + (f" at {own[-1].filename}:{own[-1].lineno}" if own else "")
