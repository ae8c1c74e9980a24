"""vLLM 0.34, which maps its cache after warm-up and by default takes all free memory."""

import attrs

from kvbudget import GiB
from kvbudget_vllm import _refusals
from kvbudget_vllm._attention import rocm
from kvbudget_vllm._quantization import METHODS, Method
from kvbudget_vllm._releases import v0_33

_FLAGS = v0_33.RELEASE.flags.revised(
    harmless="""cache-aware-admission-threshold cache-aware-admission-window
        checkpoint-prepare-on-startup/0 headless-client-handshake-address max-num-inflight-kv-loads
        shuffle-safetensors-files/0""",
    features={
        "the size of the cache": "enable-extensible-kv-cache/0",
    },
)
_VARIABLES = v0_33.RELEASE.variables.revised(
    harmless="""VLLM_COMPILE_ON_ONE_RANK VLLM_CONFIDENTIAL_COMPUTE
        VLLM_FLASHINFER_CUTEDSL_MOE_LOCALIZE_MEMSET_OVERLAP VLLM_ML4_FUSIONS
        VLLM_MOONCAKE_STORE_SELECTIVE_LEASE VLLM_MORI_DISPATCH_INTER_KERNEL_SWITCH_THRESHOLD
        VLLM_MORI_EP_V2 VLLM_P2P_TRANSFER_STALL_TIMEOUT_S VLLM_RELOAD_MODE
        VLLM_ROCM_PARALLEL_INDEX_TOPK VLLM_SKINNY_GEMM_MAX_WEIGHT_BYTES VLLM_USE_FUSED_MQA_TOPK""",
    features={
        "other weights": """VLLM_FP8_MOE_REQUANT=none VLLM_FP8_MOE_REQUANT_ACT~
            VLLM_USE_LOCALITY_DOMAINS=0|false VLLM_MOE_LOCALIZE_BACKFILL~
            VLLM_FLASHINFER_CUTEDSL_MOE_LOCALIZE_FREE_FULL_WEIGHTS~""",
        "models that are not modelled": "VLLM_SPARSE_INDEXER_MAX_DECODE_LOGITS_MB~",
    },
    drops="VLLM_CUSTOM_ALLREDUCE_ALGO VLLM_MARLIN_INPUT_DTYPE VLLM_USE_V2_MODEL_RUNNER",
)

RELEASE = attrs.evolve(
    v0_33.RELEASE,
    name="vllm-0.34",
    flags=_FLAGS,
    variables=_VARIABLES,
    refusals=v0_33.RELEASE.refusals_but(_refusals.stages_agree_on_layout),
    implementations=v0_33.RELEASE.implementations.revised(
        generic="gemma olmoe", drops_windows=True
    ),
    quantizations=METHODS | {"w4afp8": Method(["w4afp8"], (9, 0))},
    captures_prefills=True,
    extensible=True,
    block_size=64,
    window_blocks_divide=True,
).vary(
    "rocm",
    backends=rocm.BACKENDS._replace(order=rocm.triton_first_on_radeon),
    margin_floor_bytes=3 * GiB,
)
