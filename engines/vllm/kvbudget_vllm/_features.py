"""Settling each of vLLM's features for a model, a card and the user's settings."""

from typing import TYPE_CHECKING, NamedTuple

import attrs

from kvbudget import InputError, UnsupportedError
from kvbudget.cards import Card
from kvbudget.models import (
    Location,
    Model,
    ModelFiles,
    Quantization,
    Weights,
    count_weights,
    read_files,
)
from kvbudget.planning import Request
from kvbudget_vllm import _quantization
from kvbudget_vllm._attention import rocm
from kvbudget_vllm._attention.backend import Workspace
from kvbudget_vllm._attention.choice import Kernels, choose_kernels
from kvbudget_vllm._batch import Batch, Context, choose_batch, choose_context
from kvbudget_vllm._cache_size import Sizing, choose_sizing
from kvbudget_vllm._caching import Caching
from kvbudget_vllm._dtypes import Dtypes, choose_dtypes
from kvbudget_vllm._expert_kernels import ExpertKernel, choose_expert_kernel
from kvbudget_vllm._graphs import Compilation, choose_compilation
from kvbudget_vllm._implementations import Built, as_configured, as_served
from kvbudget_vllm._paging.pool import BlockPool
from kvbudget_vllm._paging.sparse import with_sparse_defaults
from kvbudget_vllm._parallel import Parallel, choose_parallel
from kvbudget_vllm._release import Release
from kvbudget_vllm._settings import Settings
from kvbudget_vllm._variables import Variables, read_variables

if TYPE_CHECKING:
    from kvbudget_vllm._speculation.choice import Speculation


class Features(NamedTuple):
    """What each feature's own module settled."""

    card: Card
    settings: Settings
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
    experts: ExpertKernel
    sizing: Sizing
    pool: BlockPool
    speculation: "Speculation | None"
    # What a cache connector changed, as a note.
    connection: str | None

    @property
    def model(self) -> Model:
        return self.weights.model

    @property
    def decode_rows(self) -> int:
        """The most tokens in a step that only decodes."""
        queries = 1 + (self.speculation.tokens if self.speculation else 0)
        return min(self.batch.tokens, self.batch.sequences * queries)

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
    for kind, feature in release.unmodelled_parts.items():
        if model.has(kind):
            raise UnsupportedError(f"a model with {feature} is not modelled for {release.name}")
    quantization = _quantization.choose_quantization(files, settings.quantization)
    speculation = connection = None
    if settings.speculative_config is not None:
        from kvbudget_vllm._speculation.choice import choose_speculation

        speculation = choose_speculation(request, release, settings, model, quantization)
    if settings.has_connector:
        from kvbudget_vllm._connectors import connect

        settings, connection = connect(request, model, settings, extensible=release.extensible)
    release = _with_backends_in_use(release, card, model, settings, variables)
    experts = reuse(
        choose_expert_kernel,
        model,
        quantization,
        card,
        _expert_kernel_name(settings, quantization),
        settings.enable_expert_parallel,
        release.fuses_hopper_experts,
    )
    parallel = choose_parallel(model, settings, experts.tile, variables)
    dtypes = choose_dtypes(model, quantization, settings, release, card)
    dtypes = with_sparse_defaults(dtypes, model, settings, variables, card)
    context = choose_context(
        built.model, settings, variables, yarn_extends=release.yarn_extends_context
    )
    if speculation and (longest := speculation.longest_context):
        context = Context(*(min(length, longest) for length in context))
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
    caching = Caching(request, release, settings, variables, model, parallel, context, batch)
    kernels, pool = _lay_out(caching, quantization, dtypes, speculation, workspace)
    features = Features(
        card=card,
        settings=settings,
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
        experts=experts._replace(replicas=parallel.split.expert_replicas),
        sizing=choose_sizing(settings, variables, release),
        pool=pool,
        speculation=speculation,
        connection=connection,
    )
    for refusal in release.refusals:
        if why := refusal(features, settings):
            raise InputError(why)
    return features


def _expert_kernel_name(settings: Settings, quantization: Quantization | None) -> str:
    """FlashInfer's expert kernels take no adapters."""
    plain = quantization is None or quantization.name == "fp8"
    by_lora = settings.enable_lora and settings.moe_backend == "auto" and plain
    return "triton" if by_lora else settings.moe_backend


def _lay_out(
    caching: Caching,
    quantization: Quantization | None,
    dtypes: Dtypes,
    speculation: "Speculation | None",
    workspace: Workspace,
) -> tuple[Kernels, BlockPool]:
    request, release, settings, _, model, *_ = caching
    if settings.has_cache_formats and dtypes.quantized_cache:
        from kvbudget_vllm._cache_formats import lay_out_formats

        return lay_out_formats(caching, dtypes, workspace)
    kernels = choose_kernels(
        model, quantization, dtypes, settings, release, request.card, workspace
    )
    if speculation:
        from kvbudget_vllm._speculation.caches import lay_out_speculating

        return lay_out_speculating(caching, speculation, dtypes, kernels, workspace)
    return kernels, caching.pool(caching.stages(model, dtypes, kernels), caching.paging(kernels))


def _with_backends_in_use(
    release: Release, card: Card, model: Model, settings: Settings, variables: Variables
) -> Release:
    backends = release.backends
    if card.platform == "rocm" and (variables.vllm_rocm_use_aiter or settings.has_connector):
        backends = rocm.as_switched(backends, variables, connected=settings.has_connector)
    if settings.has_cache_formats and card.platform in ("cuda", "rocm"):
        from kvbudget_vllm import _cache_formats

        backends = _cache_formats.backends(backends)
    if settings.decode_context_parallel_size > 1:
        from kvbudget_vllm import _context_parallel

        _context_parallel.check(model, settings, variables, card)
        backends = _context_parallel.backends(backends)
    return release if backends is release.backends else attrs.evolve(release, backends=backends)
