"""Generated sequences of calls, which find faults that depend on order or on size."""

import random
from contextlib import suppress
from typing import Any, NamedTuple

from kvbudget._capabilities import supports
from kvbudget._measuring.readings import snapshot
from kvbudget._records import Snapshot
from kvbudget.conformance._trial import (
    GRANULARITY,
    Broken,
    Mismatch,
    Skipped,
    Trial,
    describe_failure,
    expect,
    retrying,
    rule,
)
from kvbudget.protocols import Capability

_LENGTH = 24
_GIVEN_BACK_BY = {"allocate": "release", "malloc": "free"}
_NEEDS = {
    "allocate": Capability.CACHED_ALLOCATION,
    "malloc": Capability.RAW_ALLOCATION,
    "empty_cache": Capability.EMPTY_CACHE,
    "reset_peaks": Capability.PEAK_RESET,
}
# A device may hold a request in whole elements, and so in a few bytes less.
_ELEMENT_BYTES = 16


class Step(NamedTuple):
    method: str
    handle: str = ""
    nbytes: int = 0

    def __str__(self) -> str:
        if self.nbytes:
            return f"{self.handle} = device.{self.method}({self.nbytes})"
        return f"device.{self.method}({self.handle})"


@rule()
def generated_sequences_keep_the_counters_right(trial: Trial) -> None:
    methods = [method for method, need in _NEEDS.items() if supports(trial.device, need)]
    if not _GIVEN_BACK_BY.keys() & methods:
        raise Skipped("no cached_allocation or raw_allocation: there is nothing to play")
    for seed in range(trial.sequences):
        steps = _generate(random.Random(seed), methods, trial.size)
        if failure := _failure(trial, steps):
            if isinstance(failure, Mismatch):
                trial.skip_if_disturbed()
            steps, failure = _shrink(trial, steps, failure)
            raise Broken(f"{describe_failure(failure)}, in: {'; '.join(map(str, steps))}")


def _generate(rng: random.Random, methods: list[str], largest: int) -> list[Step]:
    steps: list[Step] = []
    live: list[Step] = []
    weights = [3 if method in _GIVEN_BACK_BY else 1 for method in methods]
    for number in range(_LENGTH):
        (method,) = rng.choices(methods, weights)
        if live and rng.random() < 0.4:
            taken = live.pop(rng.randrange(len(live)))
            steps.append(Step(_GIVEN_BACK_BY[taken.method], taken.handle))
        elif method in _GIVEN_BACK_BY:
            # Small sizes try an allocator's pools, and only large ones show in free memory.
            sizes = int(largest ** rng.random()), rng.randrange(largest // 3, largest * 2 // 3)
            live.append(Step(method, f"h{number}", rng.choice(sizes)))
            steps.append(live[-1])
        else:
            steps.append(Step(method))
    return steps


def _failure(trial: Trial, steps: list[Step]) -> Exception | None:
    try:
        retrying(lambda: _Player(trial).play(steps))
    except Exception as error:
        return error
    return None


def _shrink(trial: Trial, steps: list[Step], failure: Exception) -> tuple[list[Step], Exception]:
    """Drop every step that the failure does not need, unless the attempts leak too much."""
    least_free = max(trial.free_bytes() // 2, trial.free_bytes() - 16 * trial.size)
    for step in reversed(steps):
        if trial.free_bytes() < least_free:
            break
        fewer = [
            each
            for each in steps
            if each is not step and not (step.nbytes and each.handle == step.handle)
        ]
        if found := _failure(trial, fewer):
            steps, failure = fewer, found
    return steps, failure


class _Held(NamedTuple):
    step: Step
    handle: Any
    counted_bytes: int


class _Player:
    """Plays steps, and holds each one's readings against those before it."""

    def __init__(self, trial: Trial) -> None:
        self._trial, self._device = trial, trial.device
        self._held: dict[str, _Held] = {}
        trial.settle()
        self._start = self._last = self._read()
        self._least_peak, self._most_peak = 0, self._start.peak_allocated_bytes or 0

    def play(self, steps: list[Step]) -> None:
        try:
            for step in steps:
                self._play(step)
            for held in list(self._held.values()):
                self._play(Step(_GIVEN_BACK_BY[held.step.method], held.step.handle))
        finally:
            for held in self._held.values():
                with suppress(Exception):  # It must not hide the failure.
                    getattr(self._device, _GIVEN_BACK_BY[held.step.method])(held.handle)
        cached = any(step.method == "allocate" for step in steps)
        if not cached or supports(self._device, Capability.EMPTY_CACHE):
            left = self._start.free_bytes - self._trial.settled_free_bytes()
            self._trial.expect_about("giving everything back left behind", left, 0)

    def _play(self, step: Step) -> None:
        call, before = getattr(self._device, step.method), self._last
        if step.nbytes:
            if not self._has_room(step.nbytes):
                return
            self._held[step.handle] = _Held(step, call(step.nbytes), 0)
            nbytes, counted = step.nbytes, None
        elif step.handle:
            if (held := self._held.pop(step.handle, None)) is None:
                return
            call(held.handle)
            nbytes, counted = -held.step.nbytes, -held.counted_bytes
        else:
            call()
            nbytes = counted = 0
        self._last = after = self._read()
        growth = (after.allocated_bytes or 0) - (before.allocated_bytes or 0)
        if step.method == "allocate":
            self._held[step.handle] = self._held[step.handle]._replace(counted_bytes=growth)
        if after.allocated_bytes is not None:
            _check_allocated(step, growth, counted)
            self._check_peaks(step, after)
        self._check_free(step, nbytes, before, after)

    def _has_room(self, nbytes: int) -> bool:
        live = sum(held.step.nbytes for held in self._held.values())
        taken = max(live, self._start.free_bytes - self._last.free_bytes)
        return taken + nbytes + GRANULARITY <= 2 * self._trial.size

    def _check_peaks(self, step: Step, after: Snapshot) -> None:
        allocated, reserved = after.allocated_bytes or 0, after.reserved_bytes or 0
        expect(allocated <= reserved, f"{allocated} bytes are allocated, of {reserved} reserved")
        if step.method == "reset_peaks":  # A runtime may reset its peak to zero.
            self._least_peak, self._most_peak = 0, allocated
        elif step.method == "allocate":
            self._least_peak = max(self._least_peak, allocated)
            self._most_peak = max(self._most_peak, allocated)
        peak = after.peak_allocated_bytes or 0
        expect(
            self._least_peak <= peak <= self._most_peak + GRANULARITY,
            f"{step.method} left the allocated peak at {peak} bytes, not at {self._most_peak}",
        )
        expect(
            after.peak_reserved_bytes is None or after.peak_reserved_bytes >= reserved,
            f"{step.method} left the reserved peak below what is reserved",
        )

    def _check_free(self, step: Step, nbytes: int, before: Snapshot, after: Snapshot) -> None:
        expect(after.total_bytes == before.total_bytes, f"{step.method} changed the total")
        fall, what = before.free_bytes - after.free_bytes, f"{step.method} lowered free memory by"
        if step.method in ("malloc", "free"):
            self._trial.expect_about(what, fall, nbytes)
        elif after.reserved_bytes is not None and before.reserved_bytes is not None:
            self._trial.expect_about(what, fall, after.reserved_bytes - before.reserved_bytes)
        elif self._start.free_bytes == after.free_bytes and nbytes > self._trial.size // 4:
            raise Mismatch(f"free memory never moved, although {nbytes} bytes were allocated")

    def _read(self) -> Snapshot:
        if supports(self._device, Capability.SYNCHRONIZE):
            self._device.synchronize()
        return snapshot(self._device, settle=False, own_usage=False)


def _check_allocated(step: Step, growth: int, expected: int | None) -> None:
    if step.method == "allocate":
        right = -_ELEMENT_BYTES < growth - step.nbytes <= GRANULARITY
        expect(right, f"allocating {step.nbytes} bytes was counted as {growth}")
    else:
        expected = expected or 0
        expect(
            growth == expected,
            f"{step.method} changed allocated memory by {growth} bytes, not by {expected}",
        )
