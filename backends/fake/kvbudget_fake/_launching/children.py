"""Keeping children on the machine. A real card stays visible to one with an emptied environment."""

import functools
import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from kvbudget_fake._imports import on_import, patched
from kvbudget_fake._launching import CARD_VARIABLE
from kvbudget_fake._launching.handover import Handover, python_path


@contextmanager
def keeping_children(handover: Handover) -> Iterator[None]:
    """Put the machine's variables back into the environment of each program that Python starts."""

    def completed(given: Mapping[Any, Any] | None) -> dict[str, str]:
        pairs = (os.environ if given is None else given).items()
        environment = {os.fsdecode(name): os.fsdecode(value) for name, value in pairs}
        if CARD_VARIABLE in environment:  # It may be another run's, or empty for no machine.
            return environment | {"PYTHONPATH": python_path(environment)}
        return environment | handover.variables(environment)

    def passing_environment(function: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def start(*args: Any, **kwargs: Any) -> Any:
            call = signature.bind(*args, **kwargs)
            call.arguments["env"] = completed(call.arguments.get("env"))
            return function(*call.args, **call.kwargs)

        return start

    def with_subprocess() -> Any:
        import subprocess

        start = passing_environment(vars(subprocess.Popen)["_execute_child"])
        return patched({"subprocess.Popen._execute_child": start})

    def with_multiprocessing() -> Any:
        from multiprocessing.util import spawnv_passfds

        def start(*args: Any) -> Any:
            from unittest import mock

            with mock.patch.dict(os.environ, completed(None)):
                return spawnv_passfds(*args)

        return patched({"multiprocessing.util.spawnv_passfds": start})

    with on_import({"subprocess": with_subprocess, "multiprocessing.util": with_multiprocessing}):
        yield
