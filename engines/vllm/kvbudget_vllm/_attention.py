"""What the choice of attention kernels means for memory."""

from kvbudget import InputError, MiB
from kvbudget.cards import Card
from kvbudget.models import Attention, LatentAttention, Model, round_up
from kvbudget_vllm._hardware import cuda_major
from kvbudget_vllm._quirks import quirks, tower_quirks
from kvbudget_vllm._release import Release
from kvbudget_vllm._settings import Settings

_KERNEL_BLOCK = 16  # Attention kernels take blocks of any multiple of this, but for these:
_LATENT_KERNEL_BLOCKS = {"flashinfer_mla": 32, "flashmla": 64, "cutlass_mla": 128}
_FLASHINFER_HEAD_SIZES = (64, 128, 256, 512)
_FLASHINFER_WORKSPACE_BYTES = 394 * MiB


def choose_block_size(settings: Settings, release: Release) -> int:
    multiple = _LATENT_KERNEL_BLOCKS.get(settings.attention_backend, _KERNEL_BLOCK)
    block_size = settings.block_size or round_up(release.block_size, multiple)
    if release.block_size_is_forced and (
        settings.enable_prefix_caching or settings.enable_chunked_prefill
    ):
        block_size = release.block_size
    if block_size % multiple:
        raise InputError(f"--block-size must be a multiple of {multiple}, not {block_size}")
    return block_size


def has_fp8_kernel(model: Model, card: Card, backend: str, cache_dtype: str) -> bool:
    """Whether vLLM could read an fp8 cache. Before Ada only FlashInfer can, from Ampere on."""
    if "fp8" in card.features:
        return True
    return not (
        cuda_major(card) != 8
        or backend not in ("auto", "flashinfer")
        or cache_dtype.endswith("per_token_head")
        or quirks(model).beyond_flashinfer
        or model.has(LatentAttention)
        or tower_quirks(model).unsplit_items
        or any(
            isinstance(part, Attention) and part.head_dim not in _FLASHINFER_HEAD_SIZES
            for part in model.parts
        )
    )


def workspace_bytes(model: Model, card: Card, backend: str, cache_dtype: str) -> int:
    """FlashInfer is the default on data-centre Blackwell, and for an fp8 cache off Hopper."""
    if backend == "auto" and card.platform == "cuda" and model.has(Attention):
        major = cuda_major(card)
        if major == 10 or (cache_dtype.startswith("fp8") and major != 9):
            backend = "flashinfer"
    return _FLASHINFER_WORKSPACE_BYTES if backend == "flashinfer" else 0
