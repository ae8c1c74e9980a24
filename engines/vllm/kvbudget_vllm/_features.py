"""Settling each of vLLM's features for a model, a card and the user's settings."""

from typing import NamedTuple

from kvbudget import InputError
from kvbudget.cards import Card
from kvbudget.models import Location, Model, ModelFiles, Weights, count_weights, read_files
from kvbudget.planning import Request
from kvbudget_vllm import _quantization
from kvbudget_vllm._attention.backend import Workspace
from kvbudget_vllm._attention.choice import Kernels, choose_kernels
from kvbudget_vllm._batch import Batch, Context, choose_batch, choose_context
from kvbudget_vllm._cache_size import Sizing, choose_sizing
from kvbudget_vllm._dtypes import Dtypes, choose_dtypes
from kvbudget_vllm._graphs import Compilation, choose_compilation
from kvbudget_vllm._implementations import Built, as_configured, as_served
from kvbudget_vllm._paging.layout import choose_paging, lay_out_pool, stage_caches
from kvbudget_vllm._paging.pool import BlockPool
from kvbudget_vllm._parallel import Parallel, choose_parallel
from kvbudget_vllm._release import Release
from kvbudget_vllm._settings import Settings
from kvbudget_vllm._variables import Variables, read_variables


class Features(NamedTuple):
    """What each feature's own module settled."""

    card: Card
    files: ModelFiles
    variables: Variables
    built: Built
    weights: Weights
    dtypes: Dtypes
    parallel: Parallel
    context: Context
    batch: Batch
    compilation: Compilation
    kernels: Kernels
    sizing: Sizing
    pool: BlockPool

    @property
    def model(self) -> Model:
        return self.weights.model

    @property
    def recurrent(self) -> bool:
        return any(group.kind == "recurrent" for group in self.pool.groups)


def read_model_files(request: Request, settings: Settings) -> ModelFiles:
    weights_format = settings.load_format if settings.load_format in ("auto", "mistral") else "hf"
    location = Location(request.model, settings.revision, settings.config_format, weights_format)
    return request.reuse(read_files, location).overridden(settings.hf_overrides or {})


def settle(request: Request, release: Release, settings: Settings, files: ModelFiles) -> Features:
    """Raises ``InputError`` for settings that the engine itself would refuse."""
    card, reuse = request.card, request.reuse
    variables = read_variables(request.environment, release.variables, card.platform)
    built = reuse(as_configured, files, release.implementations)
    tower = any(map(settings.accepts, built.model.modalities))
    windows, latent = not settings.disable_sliding_window, not variables.vllm_mla_disable
    model = reuse(as_served, files, built, windows, tower, latent)
    quantization = _quantization.choose_quantization(files, settings.quantization)
    parallel = choose_parallel(model, settings, _quantization.expert_tile(quantization), variables)
    dtypes = choose_dtypes(model, quantization, settings, release, card)
    context = choose_context(
        built.model, settings, variables, yarn_extends=release.yarn_extends_context
    )
    batch = choose_batch(
        model, settings, context.length, release.batch_defaults(card, request.offline)
    )
    if quantization and release.quantizations is not None:
        methods = release.quantizations
        if why := _quantization.method_refusal(quantization, methods, settings, card, dtypes.model):
            raise InputError(f"{release.name} {why}")
    checkpoint = None if quantization is _quantization.ONLINE_FP8 else files.checkpoint
    weights = reuse(count_weights, model, dtypes.element_bytes, quantization, checkpoint)
    reuse(_quantization.check_groups, weights, parallel.split)

    workspace = Workspace(batch.tokens, variables.vllm_flashinfer_workspace_buffer_size)
    kernels = choose_kernels(model, quantization, dtypes, settings, release, card, workspace)
    caches = reuse(stage_caches, model, parallel.split, dtypes, parallel.stages, kernels)
    paging = choose_paging(
        model, settings, variables, release, card, kernels.block_size, context.length
    )
    features = Features(
        card=card,
        files=files,
        variables=variables,
        built=built,
        weights=weights,
        dtypes=dtypes,
        parallel=parallel,
        context=context,
        batch=batch,
        compilation=choose_compilation(model, settings, variables, release),
        kernels=kernels,
        sizing=choose_sizing(settings, variables, release),
        pool=lay_out_pool(model, caches, paging, settings, release, batch.tokens),
    )
    for refusal in release.refusals:
        if why := refusal(features, settings):
            raise InputError(why)
    return features
