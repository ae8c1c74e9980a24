"""Telling an engine's own refusal from a shortfall of the stand-ins or of the files at hand."""

import dis
import re
import traceback
from collections.abc import Collection, Iterator, Sequence
from typing import Literal, NamedTuple

from kvbudget._errors import DeviceOutOfMemoryError, InputError, UnsupportedError
from kvbudget.planning.emulated._contract import Remark

_LONGEST_MESSAGE = 1500
_REFUSALS = ValueError, NotImplementedError, RuntimeError, AssertionError
_ABSENT_PACKAGE = re.compile(
    r"(not|be) installed|\binstall\b(?!.*transformers)|(failed to|could not|cannot) import",
    re.IGNORECASE,
)


class Failure(NamedTuple):
    """Only running out of ``memory`` and a ``refusal`` are the engine's verdict."""

    kind: Literal["memory", "refusal", "input", "shortfall"]
    message: str


def explain_failure(
    error: BaseException, remarks: Sequence[Remark], *, packages: Collection[str]
) -> Failure:
    """A refusal is raised on purpose in one of the engine's ``packages``."""
    chain = list(_chain(error))
    for each in chain:
        if isinstance(each, (InputError, UnsupportedError)):
            return Failure("input" if isinstance(each, InputError) else "shortfall", str(each))
    if missing := [each.subject for each in remarks if each.kind == "missing"]:
        return Failure("shortfall", missing[0])
    for each in chain:
        if isinstance(each, DeviceOutOfMemoryError) or type(each).__name__ == "OutOfMemoryError":
            return Failure("memory", _message(each))
    for each in chain:
        if isinstance(each, ImportError):
            return Failure("shortfall", f"a library does not load: {_message(each)}")
    message = _message(error)
    if _ABSENT_PACKAGE.search(message):
        return Failure("shortfall", f"the engine's environment lacks a library: {message}")
    if all(_is_deliberate(each, packages) for each in (chain[0], chain[-1])):
        return Failure("refusal", message)
    cause = chain[-1]
    return Failure("shortfall", f"{type(cause).__name__} in {_place(cause)}: {_message(cause)}")


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def _validated(error: BaseException) -> list[dict[str, object]]:
    """pydantic gathers what a class's checks raise, and prints all their input beside it."""
    return list(error.errors()) if type(error).__module__.startswith("pydantic") else []  # type: ignore[attr-defined]


def _is_deliberate(error: BaseException, packages: Collection[str]) -> bool:
    if not isinstance(error, _REFUSALS) or error.__traceback__ is None:
        return False
    if _validated(error):
        return True
    last = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    raised = "RAISE" in dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]]
    package = str(last.tb_frame.f_globals.get("__name__")).partition(".")[0]
    return raised and package in packages


def _message(error: BaseException) -> str:
    reasons = [
        ": ".join([*map(str, each["loc"]), str(each["msg"]).removeprefix("Value error, ")])  # type: ignore[call-overload]
        for each in _validated(error)
    ]
    frames = traceback.extract_tb(error.__traceback__)
    bare = f"{type(error).__name__} at `{frames[-1].line}`" if frames else type(error).__name__
    return " ".join(("; ".join(reasons) or str(error) or bare).split())[:_LONGEST_MESSAGE]


def _place(error: BaseException) -> str:
    """Name the innermost function that is neither torch's nor ours."""
    names = [
        f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"
        for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    theirs = [each for each in names if not each.startswith(("torch.", "kvbudget"))]
    return (theirs or names or ["the engine"])[-1]
