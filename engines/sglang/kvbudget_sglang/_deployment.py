"""A server once every default is filled in."""

from typing import NamedTuple

from kvbudget import InputError
from kvbudget.planning import Request
from kvbudget_sglang import _fraction, _model, _speculation
from kvbudget_sglang._attention import Choice, Kernels, choose_kernels
from kvbudget_sglang._hardware import Hardware, hardware_of
from kvbudget_sglang._releases import Release
from kvbudget_sglang._settings import Settings
from kvbudget_sglang._variables import Variables, read_variables

_COMPRESSED_REQUESTS = 256
_FEW_REQUESTS = 32


class Deployment(NamedTuple):
    """``request_limit`` and ``transfer_slots`` are one attention group's."""

    release: Release
    hardware: Hardware
    loaded: _model.Loaded
    settings: Settings
    variables: Variables
    vision: _model.Vision
    dtype: str
    context: int
    kernels: Kernels
    batch: _fraction.Batch
    fraction: float
    scaled_for_aiter: bool
    image_reserve_bytes: int
    speculation: _speculation.Speculation | None
    request_limit: int | None
    transfer_slots: int
    stages: tuple[range, ...]

    @property
    def attention_ranks(self) -> int:
        return self.settings.tp_size // self.settings.attn_dp_size

    @property
    def chunk(self) -> int:
        """The tokens of one attention group's prefill, or -1 for no limit."""
        return self.batch.chunk // self.settings.attn_dp_size

    @property
    def overlaps(self) -> bool:
        """Whether a batch is launched before the last one's result is read."""
        return self.settings.pp_size == 1 and not self.settings.disable_overlap_schedule

    @property
    def cards(self) -> int:
        return self.settings.tp_size * self.settings.pp_size * self.settings.dp_size


def settle(request: Request, release: Release, given: Settings) -> Deployment:
    if request.profile:
        raise InputError("SGLang has no profile run, so a profile changes nothing; drop --profile")
    settings, variables = given.current(), read_variables(request.environment)
    _check_ranks(settings)
    loaded = _model.load(request, settings)
    choice = Choice(release, hardware_of(request.card), loaded, settings, variables)
    _model.check_quantization(loaded, settings, choice.hardware, release)
    vision = _model.vision(loaded, settings, release.text_only_forms)
    dtype = _model.model_dtype(loaded, settings)
    context = _model.context_length(loaded, settings, may_exceed=variables.longer_context)
    kernels = choose_kernels(choice, dtype)
    images = {"multimodal": vision.multimodal}
    batch = _fraction.choose_batch(choice, kernels, request.model, **images)
    speculation = _speculation.speculation(request, loaded, settings)
    limit = settings.max_running_requests or (_COMPRESSED_REQUESTS if loaded.compressed else None)
    limit = limit or (_speculation.DEFAULT_REQUESTS if speculation else None)
    deployment = Deployment(
        *choice,
        vision=vision,
        dtype=dtype,
        context=context,
        kernels=kernels,
        batch=batch,
        fraction=_fraction.static_fraction(choice, kernels, batch, context, **images),
        scaled_for_aiter=_fraction.aiter_scales(choice, kernels, context),
        image_reserve_bytes=_fraction.image_reserve_bytes(choice, **images),
        speculation=speculation,
        request_limit=limit and max(1, limit // settings.attn_dp_size),
        transfer_slots=_transfer_slots(settings),
        stages=_stages(len(loaded.model.layers), settings.pp_size),
    )
    _check_pages(deployment)
    return deployment


def _check_ranks(settings: Settings) -> None:
    ranks, groups = settings.tp_size, settings.attn_dp_size
    if groups > 1 and settings.dp_size > 1:
        raise InputError("SGLang takes --dp-size or --attn-dp-size, but not both")
    for name, size in (("attention groups", groups), ("expert ranks", settings.ep_size)):
        if ranks % size:
            raise InputError(f"--tp-size {ranks} is not a multiple of the {size} {name}")
    if ranks * settings.pp_size % settings.nnodes:
        raise InputError(f"--nnodes {settings.nnodes} does not divide the ranks; change --tp-size")
    if settings.dp_size > 1 and settings.nnodes > 1:
        raise InputError("SGLang keeps --dp-size replicas on one node; start a server on each")
    if settings.moe_dense_tp_size not in (None, 1, ranks):
        raise InputError("--moe-dense-tp-size must be 1, or the same as --tp-size")


def _check_pages(deployment: Deployment) -> None:
    kernels, chunk, speculation = deployment.kernels, deployment.chunk, deployment.speculation
    if chunk > 0 and chunk % kernels.page and deployment.settings.disaggregation_mode != "decode":
        raise InputError(
            f"each group's prefill chunk of {chunk:,} tokens must be whole pages of "
            f"{kernels.page}; change --chunked-prefill-size"
        )
    if speculation and speculation.branches > 1:
        paged = ("flashinfer", *["fa3", "triton"] * (speculation.algorithm != "ngram"))
        if kernels.page > 1 and kernels.backend not in paged:
            raise InputError(
                f"{kernels.backend} verifies no tree of draft tokens in pages of {kernels.page}; "
                "give --attention-backend flashinfer, or --speculative-eagle-topk 1"
            )


def _transfer_slots(settings: Settings) -> int:
    """A decode-only server with a small batch keeps room for requests that are still arriving."""
    if settings.disaggregation_mode != "decode":
        return 0
    if settings.disaggregation_decode_extra_slots is not None:
        return settings.disaggregation_decode_extra_slots
    limit = settings.max_running_requests
    each = max(1, limit // (settings.attn_dp_size * settings.dp_size)) if limit else 0
    return 2 * each if each <= _FEW_REQUESTS else 0


def _stages(layers: int, count: int) -> tuple[range, ...]:
    """The last stages take the layers that are left over."""
    if count > layers:
        raise InputError(f"--pp-size {count} is above the model's {layers} layers")
    each, longer = divmod(layers, count)
    starts = [stage * each + max(0, stage - (count - longer)) for stage in range(count + 1)]
    return tuple(map(range, starts, starts[1:]))
