"""The backends of vLLM on CUDA, as 0.33 has them. Later releases replace rows."""

from collections.abc import Sequence

from kvbudget import MiB
from kvbudget.models import Attention, LatentAttention
from kvbudget_vllm._attention import sparse
from kvbudget_vllm._attention.backend import (
    FP8,
    HALF,
    PER_TOKEN_HEAD,
    Backend,
    Backends,
    Blocks,
    Layer,
    Limit,
    Workspace,
    always,
)

_LATENT_HEADS = (320, 512, 576)
_FROM_AMPERE = range(8, 100)
# The widths of a head's plain part, its rotary part and its values that the prefill kernels take.
_PREFILL_SHAPES = ((128, 64, 128), (192, 64, 256), (64, 64, 128), (256, 0, 256))


def flash_version(layer: Layer) -> int:
    """FlashAttention 3 is Hopper's and 4 is Blackwell's, but each leaves out some heads."""
    if layer.major == 9:
        forced = layer.mixed_heads and not layer.cache_dtype
        return 4 if forced or layer.head_size > 256 else 3
    shape = layer.head_size, layer.value_size
    served = layer.head_size <= 128 or shape in ((256, 256), (192, 128))
    return 4 if layer.major == 10 and served else 2


def _wide_kernel_version(layer: Layer) -> int:
    """Up to 0.34, Blackwell's kernel for heads of 256 has few features, and pages of 128."""
    if layer.major == 10 and layer.head_size == 256:
        odd_block = layer.block_size and layer.block_size % 128
        if layer.sinks or layer.soft_cap or layer.cache_dtype or layer.has_images or odd_block:
            return 2
    return flash_version(layer)


def flash_blocks(layer: Layer) -> Blocks:
    if layer.major == 9 and layer.cache_dtype and layer.model_head_size == 512:
        return Blocks((64,), exact=True)
    return Blocks()


def _wide_kernel_blocks(layer: Layer) -> Blocks:
    wide = layer.major == 10 and layer.model_head_size == 256
    if wide and _wide_kernel_version(layer._replace(block_size=None)) == 4:
        return Blocks((128,), exact=True)
    return flash_blocks(layer)


def flash_attention(*, wide_kernel: bool) -> Backend:
    version = _wide_kernel_version if wide_kernel else flash_version

    def limit(layer: Layer) -> str | None:
        if layer.head_size > 256 and layer.major not in (9, 10):
            return f"does not take heads of {layer.head_size} on this card"
        if not layer.cache_dtype:
            return None
        if layer.major == 9 and not layer.image_prefix:
            served = version(layer) == 3 or layer.head_size == 512
        else:
            served = layer.major == 10 and version(layer) == 4
        return None if served else "does not read an fp8 cache here"

    return Backend(
        "flash_attn",
        majors=_FROM_AMPERE,
        caches=FP8,
        head_sizes=range(8, 513, 8),
        sinks=lambda layer: layer.major in (9, 10),
        image_prefix=lambda layer: version(layer) == 4,
        scales_per_head=lambda layer: layer.major in (9, 10),
        limits=[limit],
        blocks=_wide_kernel_blocks if wide_kernel else flash_blocks,
    )


def flashinfer_blocks(layer: Layer) -> Blocks:
    """Larger pages are for grouped heads on data-centre Blackwell."""
    larger = (128, 256, 512, 1024) if layer.major == 10 and layer.heads > layer.kv_heads else ()
    return Blocks((16, 32, 64, *larger), exact=True)


def _flashinfer_workspace(layer: Layer, workspace: Workspace) -> int:
    """A large batch outgrows the given size. TensorRT-LLM's kernels have a second workspace."""
    own = max(workspace.flashinfer_bytes, 16 * workspace.tokens * layer.heads * layer.head_size)
    return own + workspace.flashinfer_bytes * (layer.major == 10)


def _triton_fp8(layer: Layer) -> str | None:
    fp8 = (layer.cache_dtype or "").startswith("fp8")
    return "needs compute capability 8.9 for fp8" if fp8 and layer.capability < (8, 9) else None


def _e4m3_queries(*majors: int) -> Limit:
    """On these cards the backend has its queries quantized, which vLLM does only to E4M3."""

    def fault(layer: Layer) -> str | None:
        fails = layer.cache_dtype == "fp8_e5m2" and layer.major in majors
        return "fails on an fp8_e5m2 cache" if fails else None

    return fault


def _flex_limit(layer: Layer) -> str | None:
    if layer.soft_cap:
        return "does not cap attention logits"
    shares = isinstance(layer.part, Attention) and layer.part.borrows_cache
    return "does not share a cache between layers" if shares else None


def latent_prefill(layer: Layer) -> str | None:
    """Every latent backend prefills with FlashAttention, or with kernels of fewer shapes."""
    part = layer.part
    assert isinstance(part, LatentAttention)
    if layer.major < 8:
        return "has no prefill kernel for this card"
    if (part.nope_dim, part.rope_dim, part.value_dim) not in _PREFILL_SHAPES:
        return "has no prefill kernel for heads of this shape"
    return None


def _plain_width(*widths: int) -> Limit:
    def limit(layer: Layer) -> str | None:
        assert isinstance(layer.part, LatentAttention)
        served = layer.part.nope_dim in widths
        return None if served else f"does not take a 'qk_nope_head_dim' of {layer.part.nope_dim}"

    return limit


def composite(name: str, major: int, text: Backend, blocks: Blocks | None = None) -> Backend:
    """Triton attends within images, and another backend to the text."""

    def limit(layer: Layer) -> str | None:
        return text.objection(layer._replace(image_prefix=False, block_size=None))

    return TRITON._replace(
        name=name,
        majors=(major,),
        head_sizes=(256, 512),
        limits=[limit],
        blocks=(lambda layer: blocks) if blocks else text.blocks,
        own_layouts=text.own_layouts,
        workspace_bytes=text.workspace_bytes,
    )


def _unequal_fp8(layer: Layer) -> str | None:
    """Only version 3 reads it, and sinks need version 4."""
    served = not layer.cache_dtype or (layer.major == 9 and not layer.sinks)
    return None if served else "fails on an fp8 cache for this model"


def flash_family(flash: Backend) -> tuple[Backend, ...]:
    """FlashAttention, and the backends that are made of it."""
    unequal = flash._replace(name="flash_attn_diffkv", limits=[], faults=[_unequal_fp8])
    return flash, unequal, composite("triton_flash_attn", 9, flash)


TRITON = Backend(
    "triton_attn",
    dtypes=(*HALF, "float32"),
    caches=(*FP8, "fp8_e5m2", *PER_TOKEN_HEAD),
    head_sizes=range(32, 1 << 28),
    sinks=always,
    image_prefix=always,
    limits=[_triton_fp8],
    faults=[_e4m3_queries(*_FROM_AMPERE)],
)
TRITON_UNEQUAL = TRITON._replace(name="triton_attn_diffkv", caches=FP8)
FLEX = Backend(
    "flex_attention",
    dtypes=TRITON.dtypes,
    image_prefix=always,
    limits=[_flex_limit],
    own_layouts=always,
)
FLASHINFER = Backend(
    "flashinfer",
    majors=range(8, 13),
    caches=(*FP8, "fp8_e5m2"),
    head_sizes=(64, 128, 256, 512),
    sinks=lambda layer: layer.major in (9, 10, 12),
    faults=[_e4m3_queries(9, 10)],
    blocks=flashinfer_blocks,
    own_layouts=lambda layer: layer.major == 10,
    workspace_bytes=_flashinfer_workspace,
)
TRITON_MLA = Backend("triton_mla", latent=True, caches=FP8, limits=[_triton_fp8, latent_prefill])
_LATENT = TRITON_MLA._replace(head_sizes=_LATENT_HEADS)
_FLASHINFER_MLA = _LATENT._replace(
    name="flashinfer_mla",
    majors=(10,),
    limits=[latent_prefill, _plain_width(64, 128, 192)],
    blocks=lambda layer: Blocks((32, 64), exact=True),
    workspace_bytes=lambda layer, workspace: 128 * MiB,
)
_ROWS = (
    *flash_family(flash_attention(wide_kernel=True)),
    FLASHINFER,
    composite("triton_flashinfer", 10, FLASHINFER, Blocks((64,), exact=True)),
    TRITON,
    TRITON_UNEQUAL,
    FLEX,
    TRITON_MLA,
    _LATENT._replace(name="flash_attn_mla", majors=(9,), caches=()),
    _LATENT._replace(name="flashmla", majors=(9,), blocks=lambda layer: Blocks((64,), exact=True)),
    _FLASHINFER_MLA,
    _FLASHINFER_MLA._replace(
        name="tokenspeed_mla",
        limits=[
            latent_prefill,
            _plain_width(128),
            lambda layer: None if layer.cache_dtype else "reads only an fp8 cache",
        ],
    ),
    _LATENT._replace(
        name="cutlass_mla",
        majors=(10,),
        blocks=lambda layer: Blocks((128,), exact=True),
    ),
)


def by_model(layer: Layer, *, flash: bool) -> Sequence[str]:
    """The backend that the user or the model's own code settles, if any.

    ``flash`` says whether the card has FlashAttention 3 or 4.
    """
    if not layer.latent and layer.value_size != layer.head_size:
        if layer.named_backend.endswith("_diffkv"):
            return [layer.named_backend]
        return ["flash_attn_diffkv" if flash else "triton_attn_diffkv"]
    if layer.named_backend != "auto":
        return [layer.named_backend]
    return ["triton_attn"] if layer.mixed_heads and not flash else []


def _order(layer: Layer) -> Sequence[str]:
    if layer.sparse:
        return sparse.cuda_order(layer)
    if settled := by_model(layer, flash=layer.major in (9, 10)):
        return settled
    if layer.latent and layer.major == 10:
        return "flashinfer_mla", "tokenspeed_mla", "cutlass_mla", "triton_mla"
    if layer.latent:
        return ("flash_attn_mla", "flashmla", "triton_mla") if layer.major == 9 else ["triton_mla"]
    fastest = ["flashinfer", "flash_attn"] if layer.major == 10 else ["flash_attn", "flashinfer"]
    if layer.image_prefix and layer.major in (9, 10):
        fastest.insert(0, f"triton_{fastest[0]}")
    return *fastest, "triton_attn", "flex_attention"


BACKENDS = Backends({}, _order).with_rows(*_ROWS, *sparse.CUDA_ROWS)
