"""Playing one rank's start-up on a fake device, and profiling it as a real one would be."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from kvbudget import (
    DeviceOutOfMemoryError,
    InputError,
    Profile,
    format_size,
    open_device,
    watch_peaks,
)
from kvbudget.models import Shard, Tower
from kvbudget.planning.toolkit import profile_on_fake
from kvbudget_vllm._tensors import Logits, Sampler, held, load, plain_sampler, spike

# The fake has far more memory than any card, so that a shortfall is measured rather than raised.
_ROOM_BYTES = 1 << 48
_VERIFIED_CHUNK_BYTES = 1 << 30


class Encoding(NamedTuple):
    """A vision tower's run on its largest input, whose MLP is split over ``ranks``."""

    tower: Tower
    tokens: int
    ranks: int


class Scratch(NamedTuple):
    """Kernels share one ``workspace`` with the experts, which grows to the largest request.
    So much of it was ``loaded`` with the weights.

    The profile run takes ``profiled`` for a moment, and the warm-up each of ``warmed`` together.
    It leaves ``stranded`` reserved in pieces too small for the next layer. A step of its own takes
    ``context`` to extend a long prompt.
    """

    workspace: int = 0
    profiled: int = 0
    warmed: tuple[int, ...] = ()
    stranded: int = 0
    context: int = 0
    loaded: int = 0


class Work(NamedTuple):
    """All that a rank's start-up depends on, and so the key by which its result is reused.

    ``tensors`` are loaded for good. A batch of ``tokens`` passes through one of each sort of
    ``shards``, with ``context_tokens`` expanded beside it. The last stage has ``logits`` to sample,
    and ``prompt_logits`` in a warm-up that sizes the cache. ``compiled_embedding_bytes`` is set
    where compiling counts towards the peak. Experts work on ``expert_batches`` replicas' tokens at
    once. With speculation, a draft reads ``kept_states`` of each token, and the warm-up verifies
    ``verified_rows`` of logits. The residual has ``streams``. With
    ``short_prompts``, prompt logits are not taken over a full batch.
    """

    allocator: str | None
    tensors: tuple[int, ...]
    buffer_bytes: int
    shards: tuple[Shard, ...]
    hidden: int
    element_bytes: int
    tokens: int
    context_tokens: int
    encoding: Encoding | None
    sampler: Sampler
    logits: Logits | None
    prompt_logits: Logits | None
    compiles: bool
    warms_up: bool
    compiled_embedding_bytes: int
    expert_batches: int = 1
    kept_states: int = 0
    verified_rows: int = 0
    streams: int = 1
    short_prompts: bool = False
    expandable_segments: bool = False
    scratch: Scratch = Scratch()


class Startup(NamedTuple):
    """What a rank took, in the terms of ``Usage``.

    ``other_bytes`` is allocated or taken from the driver beside the parameters. ``compile_bytes``
    of the transient memory come from compiling with an empty cache.
    """

    parameter_bytes: int
    other_bytes: int
    unused_bytes: int
    workspace_bytes: int
    transient_bytes: int
    fragment_bytes: int = 0
    compile_bytes: int = 0


def _verify(device: Any, logits: Logits) -> None:
    """The rejection sampler widens the logits in chunks."""
    plain_sampler(device, logits)
    spike(
        device, logits.nbytes, min(_VERIFIED_CHUNK_BYTES, logits._replace(element_bytes=4).nbytes)
    )


def read_profile(measured: Profile, parameter_bytes: int) -> Startup:
    allocated, non_torch = measured.weights_bytes or 0, measured.non_torch_bytes or 0
    transient = measured.transient_bytes or 0
    workspaces = (measured.peak_increase_bytes or 0) - transient
    return Startup(
        parameter_bytes=parameter_bytes,
        other_bytes=allocated - parameter_bytes + non_torch,
        unused_bytes=measured.consumed_bytes - allocated - workspaces - non_torch,
        workspace_bytes=workspaces,
        transient_bytes=transient,
    )


def play_startup(work: Work) -> Startup:
    """Load a stage, and run the engine's dummy batches on it."""
    try:
        return _Rank(work).start()
    except DeviceOutOfMemoryError:
        raise InputError(
            f"this model and batch need over {format_size(_ROOM_BYTES)} a card; "
            "check the config's sizes and --max-num-batched-tokens"
        ) from None


class _Rank:
    def __init__(self, work: Work) -> None:
        self._work = work
        allocator = f",allocator={work.allocator}" if work.allocator else ""
        segments = f",expandable_segments={work.expandable_segments}"
        self._device: Any = open_device(f"fake:{_ROOM_BYTES}{allocator}{segments}")
        self._column_bytes = work.tokens * work.element_bytes
        self._hidden_bytes = work.hidden * self._column_bytes
        self._compile_bytes = self._reserved_growth_bytes = 0

    def start(self) -> Startup:
        work, device = self._work, self._device
        measured = profile_on_fake(
            device, lambda: load(device, [*work.tensors, work.buffer_bytes]), self._profile_run
        )
        startup = read_profile(measured, sum(work.tensors))
        fragments = max(0, self._reserved_growth_bytes - startup.transient_bytes)
        return startup._replace(
            transient_bytes=startup.transient_bytes + fragments,
            fragment_bytes=fragments,
            compile_bytes=self._compile_bytes,
        )

    def _profile_run(self) -> None:
        work, device = self._work, self._device
        columns = max(sum(shard.workspaces) for shard in work.shards) * work.expert_batches
        workspace = max(columns * self._column_bytes, work.scratch.workspace)
        device.allocate(max(0, workspace - work.scratch.loaded))
        with watch_peaks(device) as warm:
            with held(device, self._encode()):
                self._batch(work.sampler, (work.scratch.profiled,), work.logits)
            if work.warms_up:
                self._warm_up()
                spike(device, work.scratch.context)
            if work.warms_up and work.logits and work.verified_rows:
                with held(device, *[self._hidden_bytes] * (1 + work.kept_states)):
                    _verify(device, work.logits._replace(rows=work.verified_rows))
        if work.compiled_embedding_bytes:
            # Tuning the first compiled kernel runs it on a stand-in for the embedding matrix.
            with watch_peaks(device) as cold:
                spike(device, work.compiled_embedding_bytes, *[self._hidden_bytes] * 2)
            self._compile_bytes = max(0, (cold.allocated_bytes or 0) - (warm.allocated_bytes or 0))

    def _encode(self) -> int:
        """Run the vision tower, and give the size of what it returns."""
        work = self._work
        if work.encoding is None:
            return 0
        tower, tokens, ranks = work.encoding
        column = tokens * tower.patches_per_token * work.element_bytes
        raised = tower.mlp_width * column // ranks
        spike(self._device, *[tower.width * column] * 4, raised, raised)
        return tokens * work.hidden * work.element_bytes

    def _batch(self, sampler: Sampler, scratch: tuple[int, ...], logits: Logits | None) -> None:
        work, device = self._work, self._device
        with held(device, *[self._hidden_bytes] * (1 + work.kept_states)):
            self._forward(scratch)
            spike(device, work.kept_states * self._hidden_bytes)  # They are joined.
            if logits:
                sampler(device, logits)

    def _forward(self, scratch: tuple[int, ...]) -> None:
        """Besides the hidden states there is a residual, and an unfused norm's output."""
        work = self._work
        with held(self._device, *[self._hidden_bytes * work.streams] * (1 if work.compiles else 2)):
            for shard in work.shards:
                spike(
                    self._device,
                    *(width * self._column_bytes for width in shard.temporaries),
                    shard.context_width * work.context_tokens * work.element_bytes,
                    *(
                        scratch
                        if shard.caches and not shard.context_width * work.context_tokens
                        else ()
                    ),
                    self._hidden_bytes,
                )

    def _warm_up(self) -> None:
        """The steps by which an extensible cache is sized. They sample greedily."""
        work, device = self._work, self._device
        logits = work.prompt_logits
        if logits and work.short_prompts:
            with self._sizing():
                plain_sampler(device, logits)
            logits = work.logits
        with self._sizing():
            self._batch(plain_sampler, work.scratch.warmed, logits)
        self._reserved_growth_bytes += work.scratch.stranded

    @contextmanager
    def _sizing(self) -> Iterator[None]:
        device = self._device
        device.empty_cache()
        reserved = device.reserved()
        yield
        self._reserved_growth_bytes = max(self._reserved_growth_bytes, device.reserved() - reserved)
