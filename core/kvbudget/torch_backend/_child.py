"""Calling a function in a short-lived process, which takes its device contexts with it."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar, cast

from kvbudget._errors import BackendUnavailableError, KVBudgetError
from kvbudget._registry.plugins import plugin_call

_Result = TypeVar("_Result")

_TIMEOUT_SECONDS = 120


def call_in_child(function: Callable[[], _Result]) -> _Result:
    """Return what ``function`` returns; any failure, even an abort, becomes one of our errors."""
    # multiprocessing would import the caller's main module again, and vendors print to stdout.
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer")
        try:
            child = subprocess.run(
                [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve()", answer],
                input=pickle.dumps(function),
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                capture_output=True,
                timeout=_TIMEOUT_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise BackendUnavailableError(
                f"the driver did not answer within {_TIMEOUT_SECONDS} s"
            ) from None
        if not answer.exists():
            last_words = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise BackendUnavailableError(
                f"loading the runtime ended the process with status {child.returncode}: "
                f"{last_words}"
            )
        outcome = pickle.loads(answer.read_bytes())
    if isinstance(outcome, KVBudgetError):
        raise outcome
    return cast(_Result, outcome)


def _serve() -> None:
    try:
        with plugin_call():
            outcome = pickle.load(sys.stdin.buffer)()
    except KVBudgetError as error:
        outcome = error
    Path(sys.argv[1]).write_bytes(pickle.dumps(outcome))
