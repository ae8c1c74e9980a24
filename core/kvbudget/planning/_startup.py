"""Playing one rank's start-up on a fake device, and profiling it as a real one would be."""

from typing import Any

import attrs

from kvbudget._errors import DeviceOutOfMemoryError, InputError
from kvbudget._measuring.peaks import watch_peaks
from kvbudget._measuring.profiling import profile
from kvbudget._measuring.readings import snapshot, without_collecting
from kvbudget._profile import Profile
from kvbudget._registry.devices import open_device
from kvbudget._units import format_size
from kvbudget.planning import _estimates
from kvbudget.planning._deployment import Deployment
from kvbudget.planning._models.weights import shards, vocab_rows
from kvbudget.planning._tensors import Logits, held, load, plain_sampler, spike

# The fake has far more memory than any card, so that a shortfall is measured rather than raised.
ROOM_BYTES = 1 << 48
_PROMPT_LOGPROB_ROWS = 1024
_MOST_CONTEXT_TOKENS = 64 * 1024


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Startup:
    """``compile_bytes`` of the profile's peak come from compiling with an empty cache.

    ``reserved_growth_bytes`` is how far the allocator's reservation grew in the warm-up.
    """

    profile: Profile
    parameter_bytes: int
    measured: bool = False
    compile_bytes: int = 0
    reserved_growth_bytes: int = 0


def play_startup(deployment: Deployment, layers: range) -> Startup:
    """Load the stage that holds ``layers``, and run the engine's dummy batches on it."""
    try:
        with without_collecting():
            return _Rank(deployment, layers).start()
    except DeviceOutOfMemoryError:
        raise InputError(
            f"this model and batch need over {format_size(ROOM_BYTES)} a card; "
            "check the config's sizes and --max-num-batched-tokens"
        ) from None


class _Rank:
    def __init__(self, deployment: Deployment, layers: range) -> None:
        self._deployment = deployment
        self._layers = layers
        self._model = model = deployment.model
        self._engine = deployment.request.engine
        self._device: Any = open_device(f"fake:{ROOM_BYTES},allocator={self._engine.allocator}")
        self._element_bytes = deployment.weights.element_bytes
        self._column_bytes = deployment.batch_tokens * self._element_bytes
        self._hidden_bytes = model.hidden * self._column_bytes
        self._first, self._last = layers == deployment.stages[0], layers == deployment.stages[-1]
        # Like parts reuse one another's blocks, so one of each sort gives the same peak as all.
        shares = shards(model, deployment.split)
        distinct = dict.fromkeys(model.layers[layers.start : layers.stop])
        self._shards = list(dict.fromkeys(shares[part] for layer in distinct for part in layer))
        self._compile_bytes = self._reserved_growth_bytes = 0

    def start(self) -> Startup:
        deployment, device = self._deployment, self._device
        baseline = snapshot(device)
        sections = deployment.sections(self._layers)
        tensors = list(deployment.weights.on_rank(sections, deployment.split))
        load(device, [*tensors, self._model.rotary_elements * self._element_bytes])
        return Startup(
            profile=profile(device, self._profile_run, baseline=baseline),
            parameter_bytes=sum(tensors),
            compile_bytes=self._compile_bytes,
            reserved_growth_bytes=self._reserved_growth_bytes,
        )

    def _profile_run(self) -> None:
        deployment, device = self._deployment, self._device
        if library_bytes := _estimates.library_bytes(deployment):
            device.malloc(library_bytes)
        for width in max((shard.workspaces for shard in self._shards), key=sum):
            device.allocate(width * self._column_bytes)
        with watch_peaks(device) as warm:
            with held(device, self._encode()):
                self._batch(prompt_logprobs=False)
            if deployment.extensible:
                self._rehearse()
        if deployment.compiles and deployment.request.cold and self._first:
            with watch_peaks(device) as cold:
                self._compile()
            self._compile_bytes = max(0, (cold.allocated_bytes or 0) - (warm.allocated_bytes or 0))

    def _encode(self) -> int:
        """Run the vision tower on its largest input, and give the size of what it returns."""
        tower, deployment = self._model.tower, self._deployment
        if tower is None or not self._first or deployment.settings.skip_mm_profiling:
            return 0
        tokens = max(deployment.batch_tokens, min(tower.item_tokens, deployment.length))
        column = tokens * tower.patches_per_token * self._element_bytes
        raised = tower.mlp_width * column // deployment.split.tower_ranks
        spike(self._device, *[tower.width * column] * 4, raised, raised)
        return tokens * self._model.hidden * self._element_bytes

    def _batch(self, *, prompt_logprobs: bool) -> None:
        deployment, device = self._deployment, self._device
        with held(device, self._hidden_bytes):
            self._forward()
            if not self._last:
                return
            self._engine.sampler(device, self._logits(deployment.sequences))
            if prompt_logprobs:
                rows = min(_PROMPT_LOGPROB_ROWS, deployment.batch_tokens, deployment.length)
                plain_sampler(device, self._logits(rows))

    def _forward(self) -> None:
        """Besides the hidden states there is a residual, and an unfused norm's output."""
        deployment = self._deployment
        context_tokens = min(8 * deployment.length, _MOST_CONTEXT_TOKENS)
        with held(self._device, *[self._hidden_bytes] * (1 if deployment.compiles else 2)):
            for shard in self._shards:
                spike(
                    self._device,
                    *(width * self._column_bytes for width in shard.temporaries),
                    shard.context_width * context_tokens * self._element_bytes,
                    self._hidden_bytes,
                )

    def _rehearse(self) -> None:
        """The warm-up step by which an extensible cache is sized."""
        device = self._device
        device.empty_cache()
        reserved = device.reserved()
        self._batch(prompt_logprobs=True)
        self._reserved_growth_bytes = device.reserved() - reserved

    def _compile(self) -> None:
        """Tuning the first compiled kernel runs it on a stand-in for the embedding matrix."""
        rows = vocab_rows(self._model, self._deployment.split.ranks)
        embedding = rows * self._model.embedding_width * self._element_bytes
        spike(self._device, embedding, self._hidden_bytes, self._hidden_bytes)

    def _logits(self, rows: int) -> Logits:
        ranks = self._deployment.split.ranks
        return Logits(rows, vocab_rows(self._model, ranks) * ranks, ranks, self._element_bytes)
