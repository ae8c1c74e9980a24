"""The backends for sparse attention. Their blocks are those that suit the layer's indexer too."""

from collections.abc import Sequence

from kvbudget import MiB
from kvbudget.models import CompressedAttention, LatentAttention
from kvbudget_vllm._attention.backend import FP8, Backend, Blocks, Layer, Workspace, always

PACKED_FP8, PACKED_FP4 = "fp8_ds_mla", "nvfp4_ds_mla"
_COMPRESSED_BLOCK = 256


def _of_64(layer: Layer) -> Blocks:
    return Blocks((64,))


def _packed(layer: Layer) -> Blocks:
    return Blocks((64,), packed=layer.cache_dtype is not None)


def _fa4_limit(layer: Layer) -> str | None:
    served = layer.heads in (8, 16, 32, 64, 128) and layer.part.top_k % 128 == 0
    return None if served else f"does not take {layer.heads} heads of this shape"


def _flashinfer_limit(layer: Layer) -> str | None:
    assert isinstance(layer.part, LatentAttention)
    served = layer.part.nope_dim in (128, 192)
    return None if served else f"does not take a 'qk_nope_head_dim' of {layer.part.nope_dim}"


def _flashmla_limit(layer: Layer) -> str | None:
    lacks = layer.cache_dtype == PACKED_FP4 and layer.major != 10
    return f"reads {PACKED_FP4} only on data-centre Blackwell" if lacks else None


def _flashinfer_workspace(layer: Layer, workspace: Workspace) -> int:
    return workspace.flashinfer_bytes


def _whole_blocks(layer: Layer) -> str | None:
    """Several layers' pages lie in each block, so a larger block cannot be split."""
    served = layer.block_size in (None, _COMPRESSED_BLOCK)
    return None if served else f"needs a block size of {_COMPRESSED_BLOCK}"


def _needs_fp8(layer: Layer) -> str | None:
    plain = layer.major == 10 and layer.named_backend == _FLASHINFER_V4.name
    return None if plain or layer.cache_dtype else "reads only an fp8 cache"


_LATENT = Backend(
    "", latent=True, sparse=True, dtypes=("bfloat16",), head_sizes=(576,), blocks=_of_64
)
_COMPRESSED = _LATENT._replace(
    caches=(*FP8, PACKED_FP8),
    head_sizes=(512,),
    limits=[_whole_blocks, _needs_fp8],
    blocks=lambda layer: Blocks((_COMPRESSED_BLOCK,), exact=True, packed=True),
)
_FLASHINFER_V4 = _COMPRESSED._replace(
    name="flashinfer_mla_sparse_dsv4",
    majors=(10, 12),
    blocks=lambda layer: Blocks((_COMPRESSED_BLOCK,), exact=True, packed=layer.major == 12),
    workspace_bytes=lambda layer, workspace: 128 * MiB,
)
_BY_BLOCKS = Backend(
    "minimax_m3_sparse",
    sparse=True,
    caches=(*FP8, "fp8_e5m2"),
    head_sizes=(128,),
    scales_per_head=always,
    blocks=lambda layer: Blocks((128,), exact=True),
)
CUDA_ROWS = (
    _LATENT._replace(name="flash_attn_mla_sparse", majors=(9,), dtypes=("bfloat16", "float16")),
    _LATENT._replace(
        name="flash_attn_mla_sparse_fa4",
        majors=(10,),
        limits=[_fa4_limit],
        workspace_bytes=_flashinfer_workspace,
    ),
    _LATENT._replace(
        name="flashmla_sparse",
        majors=(9, 10),
        caches=(*FP8, PACKED_FP8, PACKED_FP4),
        limits=[_flashmla_limit],
        blocks=_packed,
    ),
    _LATENT._replace(
        name="flashinfer_mla_sparse",
        majors=(10,),
        dtypes=("bfloat16", "float16"),
        caches=FP8,
        limits=[_flashinfer_limit],
        workspace_bytes=_flashinfer_workspace,
    ),
    _LATENT._replace(
        name="flashinfer_mla_sparse_sm90",
        majors=(9,),
        caches=FP8,
        workspace_bytes=_flashinfer_workspace,
    ),
    _LATENT._replace(
        name="flashinfer_mla_sparse_sm120",
        majors=(12,),
        caches=(*FP8, PACKED_FP8),
        limits=[lambda layer: None if layer.part.top_k == 2048 else "needs 2048 for 'index_topk'"],
        blocks=lambda layer: Blocks((64,), packed=True),
        workspace_bytes=_flashinfer_workspace,
    ),
    _COMPRESSED._replace(name="flashmla_sparse_dsv4", majors=(9, 10)),
    _FLASHINFER_V4,
    _BY_BLOCKS,
)
ROCM_ROWS = (
    _LATENT._replace(
        name="rocm_aiter_mla_sparse",
        dtypes=("bfloat16", "float16"),
        caches=(*FP8, PACKED_FP8),
        blocks=lambda layer: Blocks((1, 16), packed=layer.cache_dtype == PACKED_FP8),
    ),
    _COMPRESSED._replace(name="rocm_flashmla_sparse_dsv4"),
    _BY_BLOCKS,
)


def cuda_order(layer: Layer) -> Sequence[str]:
    """The model's own code chooses for MiniMax-M3 and DeepSeek V4."""
    if not layer.latent:
        return [_BY_BLOCKS.name]
    named = layer.named_backend
    if isinstance(layer.part, CompressedAttention):
        flashmla = named.startswith("flashmla_sparse") or layer.major != 12
        flashmla &= named != _FLASHINFER_V4.name
        return ["flashmla_sparse_dsv4" if flashmla else _FLASHINFER_V4.name]
    if named != "auto":
        return [named]
    if layer.major == 12:
        return ["flashinfer_mla_sparse_sm120"]
    if layer.major != 10:
        return "flash_attn_mla_sparse", "flashmla_sparse", "flashinfer_mla_sparse_sm90"
    if not layer.cache_dtype and layer.heads > 16:
        return "flashmla_sparse", "flashinfer_mla_sparse"
    return "flash_attn_mla_sparse_fa4", "flashinfer_mla_sparse", "flashmla_sparse"


def rocm_order(layer: Layer) -> Sequence[str]:
    if not layer.latent:
        return [_BY_BLOCKS.name]
    if isinstance(layer.part, CompressedAttention):
        return ["rocm_flashmla_sparse_dsv4"]
    return ["rocm_aiter_mla_sparse" if layer.named_backend == "auto" else layer.named_backend]
