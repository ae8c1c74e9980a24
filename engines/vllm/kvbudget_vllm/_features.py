"""Settling each of vLLM's features for a model, a card and the user's settings."""

from typing import NamedTuple

from kvbudget.models import Location, Model, ModelFiles, Weights, count_weights, read_files
from kvbudget.planning import Request
from kvbudget_vllm import _attention, _quirks
from kvbudget_vllm._batch import Batch, Context, choose_batch, choose_context
from kvbudget_vllm._cache_size import Sizing, choose_sizing
from kvbudget_vllm._dtypes import Dtypes, choose_dtypes
from kvbudget_vllm._graphs import Compilation, choose_compilation
from kvbudget_vllm._paging.groups import group_layers
from kvbudget_vllm._paging.layout import choose_paging, stage_caches, unaligned
from kvbudget_vllm._paging.pool import BlockPool
from kvbudget_vllm._parallel import Parallel, choose_parallel
from kvbudget_vllm._quantization import ONLINE_FP8, check_groups, choose_quantization, expert_tile
from kvbudget_vllm._release import Release
from kvbudget_vllm._settings import Settings


class Features(NamedTuple):
    """What each feature's own module settled."""

    files: ModelFiles
    weights: Weights
    dtypes: Dtypes
    parallel: Parallel
    context: Context
    batch: Batch
    compilation: Compilation
    sizing: Sizing
    pool: BlockPool

    @property
    def model(self) -> Model:
        return self.weights.model


def read_model_files(request: Request, settings: Settings) -> ModelFiles:
    weights_format = settings.load_format if settings.load_format in ("auto", "mistral") else "hf"
    location = Location(request.model, settings.revision, settings.config_format, weights_format)
    return request.reuse(read_files, location).overridden(settings.hf_overrides or {})


def settle(request: Request, release: Release, settings: Settings, files: ModelFiles) -> Features:
    """Raises ``InputError`` for settings that the engine itself would refuse."""
    card, environment, reuse = request.card, request.environment, request.reuse
    configured = reuse(_quirks.as_configured, files)
    tower = any(map(settings.accepts, configured.modalities))
    model = reuse(_quirks.as_served, files, configured, not settings.disable_sliding_window, tower)
    quantization = choose_quantization(files, settings.quantization)
    parallel = choose_parallel(model, settings, expert_tile(quantization), environment)
    dtypes = choose_dtypes(model, quantization, settings, release, card)
    context = choose_context(configured, settings, environment)
    batch = choose_batch(
        model, settings, context.length, release.batch_defaults(card, request.offline)
    )
    checkpoint = None if quantization is ONLINE_FP8 else files.checkpoint
    weights = reuse(count_weights, model, dtypes.element_bytes, quantization, checkpoint)
    reuse(check_groups, weights, parallel.split)

    block_size = _attention.choose_block_size(settings, release)
    paging = choose_paging(model, settings, release, card, block_size, context.length)
    caches = reuse(stage_caches, model, parallel.split, dtypes, parallel.stages)
    if settings.enable_prefix_caching and not release.aligns_all_stages:
        caches = [unaligned(stage, block_size) for stage in caches]
    overlapped = settings.async_scheduling_depth - 1 if settings.async_scheduling else 0
    pool = BlockPool(
        groups=group_layers({slot: each for on in caches for slot, each in on.items()}, paging),
        stages=tuple(caches),
        in_flight_tokens=(len(parallel.stages) + overlapped) * batch.tokens,
    )
    return Features(
        files=files,
        weights=weights,
        dtypes=dtypes,
        parallel=parallel,
        context=context,
        batch=batch,
        compilation=choose_compilation(settings, release),
        sizing=choose_sizing(settings, release),
        pool=pool,
    )
