"""The user's own workload, given as a function or named as MODULE:FUNCTION."""

import functools
import importlib
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any, cast

from kvbudget._errors import InputError
from kvbudget._measuring.baseline import infer_baseline
from kvbudget._measuring.profiling import profile
from kvbudget._measuring.readings import snapshot
from kvbudget._profile import Profile
from kvbudget.profiling._failures import reported
from kvbudget.protocols import Device


def names_a_function(target: str) -> bool:
    return re.fullmatch(r"([\w.]+|.+\.py):[^\W\d][\w.]*", target) is not None


def name_of(target: Callable[..., object] | str) -> str:
    return target if isinstance(target, str) else getattr(target, "__qualname__", repr(target))


def measure_function(
    target: Callable[..., object] | str, device: Device, torch_device: str | None
) -> Profile:
    """Call the function, importing it if it is named. If it returns a function, that is the batch.

    What the import allocates counts as weights, and so does all that the allocator held before.
    """
    if not (names_a_function(target) if isinstance(target, str) else callable(target)):
        raise InputError(f"give a function, or its name as MODULE:FUNCTION, not {target!r}")
    baseline = infer_baseline(snapshot(device))
    returned: object = None

    def call(function: Callable[[], object]) -> object:
        nonlocal returned
        returned = function()
        return returned

    with ExitStack() as stack:
        stack.enter_context(reported(functools.partial(_failure, name_of(target))))
        if isinstance(target, str):
            source, _, path = target.rpartition(":")
            stack.enter_context(_as_script(source))
            target = _find(source, path)
        function = _given_the_device(target, torch_device)
        measured = profile(device, functools.partial(call, function), baseline=baseline)
        # A torch module is callable too, but needs inputs.
        if callable(returned) and not hasattr(returned, "forward"):
            return profile(device, returned, baseline=baseline)
    return measured


def _given_the_device(function: Callable[..., object], name: str | None) -> Callable[[], object]:
    parameters = inspect.signature(function).parameters
    if (named := parameters.get("device")) and named.kind is not named.POSITIONAL_ONLY:
        return functools.partial(function, device=name)
    first = next(iter(parameters.values()), None)
    if first and first.default is first.empty and first.kind is not first.VAR_KEYWORD:
        return functools.partial(function, name)
    return function


def _find(source: str, path: str) -> Callable[..., object]:
    found: Any = _import_file(source) if source.endswith(".py") else importlib.import_module(source)
    for attribute in path.split("."):
        found = getattr(found, attribute, None)
    if not callable(found):
        raise InputError(f"{source} has no function named {path}")
    return cast("Callable[..., object]", found)


def _import_file(source: str) -> ModuleType:
    """Import it under its own name, so that a neighbour which imports it loads no second copy."""
    file = Path(source).expanduser()
    name = file.stem
    while name in sys.modules:
        name += "_"
    spec: Any = importlib.util.spec_from_file_location(name, file)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def _as_script(source: str) -> Iterator[None]:
    """Give the code the import path and the arguments that `python` would."""
    is_file = source.endswith(".py")
    folder = str(Path(source).expanduser().resolve().parent if is_file else Path.cwd())
    arguments, sys.argv = sys.argv, [source]
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.argv = arguments
        with suppress(ValueError):
            sys.path.remove(folder)


def _failure(target: str, error: BaseException) -> str:
    source = target.rpartition(":")[0]
    stem = Path(source).stem if source.endswith(".py") else source.rpartition(".")[2]
    frames = traceback.extract_tb(error.__traceback__)
    own = [each for each in frames if Path(each.filename).stem == stem]
    return f"{target} failed" + (f" at {own[-1].filename}:{own[-1].lineno}" if own else "")
