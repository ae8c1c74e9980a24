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

from kvbudget._errors import InputError, KVBudgetError
from kvbudget._measuring.profiling import profile
from kvbudget._measuring.readings import snapshot
from kvbudget._profile import Profile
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
    with _importing_from(Path.cwd()), _reported(target):
        function = _find(target)
        arguments = [torch_device] if _takes_the_device(function) else []
        measured = profile(device, lambda: returned.append(function(*arguments)), baseline=baseline)
        batch = returned[0]
        if inspect.isroutine(batch) or isinstance(batch, functools.partial):
            return profile(device, batch, baseline=baseline)
    return measured


def _takes_the_device(function: Callable[..., object]) -> bool:
    first = next(iter(inspect.signature(function).parameters.values()), None)
    return first is not None and (first.default is first.empty or first.name == "device")


def _find(target: str) -> Any:
    source, _, path = target.rpartition(":")
    name, *attributes = path.split(".")
    if source.endswith(".py"):
        with _importing_from(Path(source).resolve().parent):
            members = runpy.run_path(source)
    else:
        members = vars(importlib.import_module(source))
    function = functools.reduce(getattr, attributes, members.get(name))
    if not callable(function):
        raise InputError(f"{source} has no function named {path}")
    return function


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))


@contextmanager
def _reported(target: str) -> Iterator[None]:
    try:
        yield
    except KVBudgetError:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, getattr(sys.modules.get("torch"), "OutOfMemoryError", ())):
            raise
        frames = traceback.extract_tb(error.__traceback__)
        own = [each for each in frames if Path(each.filename).stem == _module_stem(target)]
        where = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
        raise InputError(f"{target} failed{where} with {type(error).__name__}: {error}") from error


def _module_stem(target: str) -> str:
    source = target.rpartition(":")[0]
    return Path(source).stem if source.endswith(".py") else source.rpartition(".")[2]
