"""vLLM 0.35, whose pipeline stages agree on a block size and drop spare embeddings."""

import attrs

from kvbudget.cards import Card
from kvbudget.models import DeltaAttention, GatedDeltaNet
from kvbudget_vllm import _refusals
from kvbudget_vllm._attention import cuda
from kvbudget_vllm._attention.backend import Blocks, Layer
from kvbudget_vllm._releases import v0_33, v0_34

_FLAGS = v0_34.RELEASE.flags.revised(
    harmless="""data-parallel-coordinator-startup-timeout-seconds dbo-schedule ec-events-config
        lora-split-k-reduction masked-token-ids/+ max-async-kv-loads-per-step max-tokenize-tokens
        mm-shm-cache-buffer-name mm-tensor-refs-config pp-microbatch-min-tokens""",
    features={
        "the batch": "async-scheduling-depth",
        "other recurrent kernels": "mamba-prefill-backend=(?i:triton)",
        "multimodal processing": "encoder-cache-size",
        "LoRA": "enable-lora-embedding-modules/0 max-expert-lora-rank",
    },
    drops="disable-cascade-attn log-config-file mamba-cache-mode",
)
_VARIABLES = v0_34.RELEASE.variables.revised(
    harmless="""VLLM_KIMI_K3_DSA_LL64 VLLM_MAX_MEDIA_PREPROCESSING_BYTES VLLM_MAX_STOP_TOKEN_IDS
        VLLM_MAX_TOKENIZE_TOKENS VLLM_PP_TRANSPORT VLLM_RESIDUAL_SP_MIN_TOKENS
        VLLM_ROCM_AITER_FLYDSL_SPARSE_MLA_MIN_TOKENS VLLM_ROCM_MUSE_SP_MIN_TOKENS
        VLLM_ROCM_USE_AITER_FLYDSL_SPARSE_MLA VLLM_STRICT_QUANT_SCHEME
        VLLM_XPU_SUPPORT_FP8_QUERY""",
    features={
        "models that are not modelled": "VLLM_ROCM_ENGRAM_HIP_VMM~ VLLM_K3_SHARDED_MARKOV~",
    },
    drops="VLLM_ENABLE_PREGRAD_PASSES VLLM_XPU_FORCE_N_CONTIG_WEIGHT",
)


def _image_prefix(layer: Layer) -> bool:
    """On Blackwell, FlashInfer takes this over from Triton only when it is named."""
    chosen = layer.major != 10 or layer.named_backend == "flashinfer"
    return chosen and not (layer.soft_cap or layer.sinks or layer.cache_dtype == "fp8_e5m2")


def _flashinfer_blocks(layer: Layer) -> Blocks:
    small = layer.head_size == 512 or (layer.has_images and _image_prefix(layer))
    return Blocks((16, 32, 64), exact=True) if small else cuda.flashinfer_blocks(layer)


def _checkpoints(card: Card, part: GatedDeltaNet) -> bool:
    """Triton's kernels now save states too, but not those that ROCm has for Kimi K3."""
    if isinstance(part, DeltaAttention) and part.full_rank_gate and card.platform == "rocm":
        return v0_34.RELEASE.checkpoints_delta_nets(card, part)
    return True


_BACKENDS = v0_34.RELEASE.backends.with_rows(
    *cuda.flash_family(cuda.flash_attention(wide_kernel=False)),
    cuda.FLASHINFER._replace(image_prefix=_image_prefix, blocks=_flashinfer_blocks),
)

RELEASE = attrs.evolve(
    v0_34.RELEASE,
    name="vllm-0.35",
    flags=_FLAGS,
    variables=_VARIABLES,
    refusals=v0_34.RELEASE.refusals_but(_refusals.recurrent_caching_is_chunked),
    implementations=v0_34.RELEASE.implementations.revised(
        generic="llama phi3 qwen2 qwen2_moe",
        lean="""gemma3_text gpt_oss granitemoehybrid nemotron_h qwen3_5_moe_text qwen3_5_text
            qwen3_moe qwen3_next""",
        any_name=True,
    ),
    fuses_hopper_experts=True,
    prefers_nvlink_exchange=True,
    backends=_BACKENDS,
    backends_share_a_preference=True,
    checkpoints_delta_nets=_checkpoints,
    aligns_all_stages=True,
    drafts_apart=True,
).vary("cuda", uncompiled_families=v0_33.UNCOMPILED | {"qwen3_5_moe_text", "qwen3_5_text"})
