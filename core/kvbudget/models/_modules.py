"""Sets of modules, as quantization configs name them."""

import fnmatch
import math
import re
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from kvbudget._errors import InputError

_MATCHING_SECONDS = 2
_MOST_REPEATS = 10_000
_WRAPPER_PREFIX = re.compile(r"^((model|language_model|backbone|transformer|decoder)\.)+")
_IN_ONE_LAYER = re.compile(r"layers\.(\d+)\.(.+)")
_LATER_EXPERT = re.compile(r"\.experts\.[1-9]")
_FULL_PREFIXES = ("", "model.", "model.language_model.", "language_model.model.", "backbone.")
# Fused matrices go by one member's name, and experts in Mixtral's style by the usual ones.
_USUAL_NAMES = {
    "qkv_proj": "q_proj",
    "in_proj_qkvz": "in_proj_qkv",
    **dict.fromkeys(("gate_up_proj", "w1", "w3", "w13"), "up_proj"),
    "w2": "down_proj",
}


class Modules:
    """A set of modules, as quantization configs write them: names, globs and ``re:`` patterns.

    Names are grouped by layer, since a config may list tens of thousands.
    """

    def __init__(self, patterns: Iterable[object] = ()) -> None:
        self._expressions = _Expressions()
        self._globs: defaultdict[str | None, set[str]] = defaultdict(set)
        for pattern in map(str, patterns):
            if pattern.startswith("re:"):
                self._expressions.add(pattern.removeprefix("re:"))
                continue
            name = _WRAPPER_PREFIX.sub("", pattern)
            parent, dot, last = name.rpartition(".")
            name = parent + dot + _USUAL_NAMES.get(last, last)
            found = _IN_ONE_LAYER.fullmatch(name)
            layer, name = found.groups() if found else (None, name)
            if not _LATER_EXPERT.search(name):  # A layer's experts all share the first's format.
                self._globs[layer].add(name)

    def holds(self, layer: int | None, name: str) -> bool:
        path = name if layer is None else f"layers.{layer}.{name}"
        return (
            any(_names(glob, name) for glob in self._globs.get(str(layer), ()))
            or any(_names(glob, path) for glob in self._globs.get(None, ()))
            or self._expressions.match(path)
        )


def _names(glob: str, path: str) -> bool:
    """Whether ``glob`` names the module or one that holds it, by whole components."""
    if "*" in glob:
        return fnmatch.fnmatchcase(f".{path}.", f"*.{glob.lstrip('*.')}.*")
    return f".{glob}." in f".{path}."


class _Expressions:
    """A config is a stranger's text, and a pattern can take years to fail. So time is limited."""

    def __init__(self) -> None:
        self._compiled: list[Any] = []
        self._matched: dict[str, bool] = {}
        self._seconds_left: float = _MATCHING_SECONDS

    def add(self, pattern: str) -> None:
        import regex  # Unlike re, it takes a timeout.

        # Compiling unrolls counted repeats, and no timeout covers that.
        counts = re.findall(r"\{\s*(\d{1,9})", pattern)
        if math.prod(max(int(count), 1) for count in counts) > _MOST_REPEATS:
            raise _invalid(pattern, f"it repeats over {_MOST_REPEATS:,} times")
        try:
            self._compiled.append(regex.compile(pattern))
        except (regex.error, RecursionError) as error:
            raise _invalid(pattern, str(error)) from None

    def match(self, path: str) -> bool:
        if self._compiled and path not in self._matched:
            self._matched[path] = any(self._matches(each, path) for each in self._compiled)
        return self._matched.get(path, False)

    def _matches(self, expression: Any, path: str) -> bool:
        started = time.process_time()
        try:
            seconds = max(self._seconds_left, 0)
            return any(expression.match(each + path, timeout=seconds) for each in _FULL_PREFIXES)
        except TimeoutError:
            raise _invalid(expression.pattern, "it takes too long to match") from None
        finally:
            self._seconds_left -= time.process_time() - started


def _invalid(pattern: str, reason: str) -> InputError:
    return InputError(
        f"the pattern {pattern!r:.80} in the quantization config is invalid: {reason}; simplify it"
    )
