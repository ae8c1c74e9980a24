"""One rank's card in a dry run: adding what the allocator cannot see, and reading the result."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import attrs

from kvbudget._errors import DeviceOutOfMemoryError
from kvbudget._profile import Profile
from kvbudget._records import Snapshot
from kvbudget._units import format_size
from kvbudget.planning._contract import Request
from kvbudget.planning._estimates import added, estimate_context, known
from kvbudget.planning._records import Assumption, Figure, Memory
from kvbudget.planning.emulated._host import Host

_NOTHING = known(0, "emulated")


class Meter:
    """An engine's runner marks each step of the start-up, in the order of the methods here.

    Only plain figures stay in it once it has ``finished``, so it can then go to another process.
    """

    def __init__(self, host: Host) -> None:
        self._device: Any = host.simulation.device
        request = Request(model="", card=host.card, measured=host.measured)
        self._total = known(host.card.total_bytes, "measured" if host.measured else "given")
        self._estimates: dict[tuple[str, str], Figure] = {}
        self._step, self._peak_bytes, self._weights_bytes = "context", 0, 0
        self.take("the context", estimate_context(request, 1))
        self._baseline = self._loaded = self._profiled = self._end = self._read()
        self._watch = self._device.before_reset(self._note_peak)
        self._watch.__enter__()
        self._counts_peaks = True

    @property
    def has_profile(self) -> bool:
        return self._step == "graphs"

    def take(self, subject: str, estimate: Figure) -> None:
        """Take memory outside the allocator, which counts towards the step that is under way."""
        try:
            self._device.malloc(estimate.bytes)
        except DeviceOutOfMemoryError:
            # Only an estimate says that this is needed, so it gets what the allocator can spare.
            self._device.empty_cache()
            self._device.malloc(estimate.bytes)
        self.expect(subject, estimate)

    def expect(self, subject: str, estimate: Figure) -> None:
        """List an estimate that the engine has counted on, without taking its memory."""
        key = subject, self._step
        self._estimates[key] = added(self._estimates.get(key, _NOTHING), estimate)

    def assumptions(self) -> Iterator[Assumption]:
        """Give one for each estimate that was taken."""
        for (subject, figure), estimate in self._estimates.items():
            if estimate.high > estimate.low:
                yield Assumption(
                    text=f"Estimated for {subject}: {format_size(estimate.bytes)}.",
                    figure=figure,
                    bytes=estimate.bytes,
                    below_bytes=estimate.bytes - estimate.low,
                    above_bytes=estimate.high - estimate.bytes,
                )

    def baseline(self, free_bytes: int | None = None) -> None:
        """``free_bytes`` is the engine's own reading, if it has allocated more since."""
        now = self._read()
        free = now.free_bytes + (now.reserved_bytes or 0) if free_bytes is None else free_bytes
        self._baseline = Snapshot(
            free_bytes=free, total_bytes=now.total_bytes, reserved_bytes=0, allocated_bytes=0
        )
        self._step = "non_torch"

    def loaded(self, weights_bytes: int | None = None) -> None:
        """``weights_bytes`` is the engine's own figure, which leaves out its input buffers."""
        self._device.reset_peaks()
        self._loaded, self._peak_bytes = self._read(), 0
        allocated = self._loaded.allocated_bytes or 0
        self._weights_bytes = allocated if weights_bytes is None else weights_bytes

    @contextmanager
    def unless_reset(self) -> Iterator[None]:
        """The block's peak does not count if the engine resets the counter before it ends."""
        self._note_peak()
        self._counts_peaks = False
        try:
            yield
        finally:
            self._counts_peaks = True

    def profiled(self) -> None:
        if not self.has_profile:
            self._note_peak()
            self._device.empty_cache()
            self._profiled = attrs.evolve(self._read(), peak_allocated_bytes=self._peak_bytes)
            self._end, self._step = self._profiled, "graphs"

    def raise_transient(self, nbytes: int) -> None:
        """For an engine that keeps more free for a batch than its profile run took."""
        peak = max(self._peak(), (self._profiled.allocated_bytes or 0) + nbytes)
        self._profiled = attrs.evolve(self._profiled, peak_allocated_bytes=peak)

    def finished(self, *, started: bool) -> None:
        if started:
            self._device.empty_cache()
            self._end = self._read()
        self._watch.__exit__(None, None, None)
        del self._device, self._watch

    def profile(self, labels: Mapping[str, str]) -> Profile:
        """What is allocated beside the weights before a batch counts as its workspaces."""
        before = attrs.evolve(self._loaded, allocated_bytes=self._weights_bytes)
        return Profile(baseline=self._baseline, before=before, after=self._profiled, labels=labels)

    def memory(
        self,
        *,
        requested_bytes: int,
        cache_bytes: int,
        cache_taken_bytes: int,
        padding_bytes: int,
        graph_bytes: int,
        charged: Sequence[str],
        charges_unused: bool,
        assumptions: Sequence[Assumption],
    ) -> Memory:
        """Divide the card. The cache, of which ``cache_taken_bytes`` exist, has ``cache_bytes``.

        ``padding_bytes`` more were allocated with it. It would shrink as the ``charged`` figures
        grew; with none of those, its size was given. The graphs' figure has all that was taken
        after the profile run, and at least ``graph_bytes``.
        """
        weights, allocated = self._weights_bytes, self._profiled.allocated_bytes or 0
        buffers = max(0, (self._loaded.allocated_bytes or 0) - weights)
        consumed = self._profiled.used_bytes - self._baseline.used_bytes
        # A batch can use what the allocator holds unused, so some engines do not count that.
        held = allocated if charges_unused else self._profiled.reserved_bytes or 0
        later = self._end.used_bytes - self._profiled.used_bytes - cache_taken_bytes - padding_bytes
        sizes = {
            "context": self._baseline.used_bytes,
            "weights": weights,
            "activations": max(0, self._peak() - weights - buffers),
            "non_torch": max(0, consumed - held + buffers) + padding_bytes,
            "graphs": max(graph_bytes, later),
        }
        costs = {
            name: _figure(nbytes, [each for each in assumptions if each.figure == name])
            for name, nbytes in sizes.items()
        }
        whole = added(*costs.values())
        spare = self._total.bytes - whole.bytes - cache_bytes
        return Memory(
            total=self._total,
            requested=known(requested_bytes, "exact"),
            **costs,
            kv_cache=_what_is_left(cache_bytes, [costs[name] for name in charged])
            if charged
            else known(cache_bytes, "given"),
            headroom=_what_is_left(spare, [costs[name] for name in costs if name not in charged]),
        )

    def _peak(self) -> int:
        return self._profiled.peak_allocated_bytes or 0

    def _note_peak(self) -> None:
        if self._counts_peaks:
            peak = self._device.allocator_stats().peak_allocated_bytes
            self._peak_bytes = max(self._peak_bytes, peak)

    def _read(self) -> Snapshot:
        (free, total), counters = self._device.mem_get_info(), self._device.allocator_stats()
        return Snapshot(
            free_bytes=free,
            total_bytes=total,
            reserved_bytes=counters.reserved_bytes,
            allocated_bytes=counters.allocated_bytes,
        )


def _what_is_left(nbytes: int, costs: Sequence[Figure]) -> Figure:
    low = nbytes - sum(each.high - each.bytes for each in costs)
    high = nbytes + sum(each.bytes - each.low for each in costs)
    return Figure(bytes=nbytes, low=low, high=high, basis="emulated")


def _figure(nbytes: int, assumptions: Sequence[Assumption]) -> Figure:
    return Figure(
        bytes=nbytes,
        low=max(0, nbytes - sum(each.below_bytes for each in assumptions)),
        high=nbytes + sum(each.above_bytes for each in assumptions),
        basis="estimated" if any(each.bytes for each in assumptions) else "emulated",
    )
