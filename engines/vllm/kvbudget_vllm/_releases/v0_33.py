"""vLLM 0.33, which sizes its cache once, from a profile run."""

import attrs

from kvbudget.cards import Card
from kvbudget.models import DeltaAttention, GatedDeltaNet
from kvbudget_vllm import _refusals, _rules, _sparse_faults
from kvbudget_vllm._attention import rocm
from kvbudget_vllm._batch import overlapped_batches
from kvbudget_vllm._hardware import assumed_capability
from kvbudget_vllm._quantization import METHODS, on_rocm
from kvbudget_vllm._releases import base_0_23
from kvbudget_vllm._tensors import Sampler, flashinfer_sampler, widening_sampler
from kvbudget_vllm._variables import Variables

_FLAGS = base_0_23.RELEASE.flags.revised(
    harmless="""anthropic-disabled-thinking-effort cohere-format cohere-is-reasoning-model/0
        custom-histogram-buckets device-ids dp-sync-interval elastic-ep-max-dp-size
        enable-nccl-comm-suspend/0 enable-per-request-metrics/0 enable-scale-out/0
        enable-shm-tensor-arena/0 fault-tolerance-config grpc-port jit-monitor-mode
        jit-monitor-verbose/0 log-level logging-config long-prefill-token-threshold-adaptive/0
        max-lora-cls-labels max-num-queued-reqs max-num-queued-tokens max-num-scheduled-tokens
        mm-device-do-normalize/0 mm-hasher-algorithm per-request-spec-decode-metrics
        prefill-schedule-interval reasoning-effort-map replayssm-buffer-len sleep-mode-backend
        sleep-mode-offload-cudagraph/0 sleep-preserve-parameter-names/+ sse-keep-alive-interval
        tool-strict-level trust-request-mm-kwargs/0 video-pruning-method watchdog-config""",
    features={
        "the batch": "max-num-active-seqs",
        "parallelism": "enable-hc-sp/0 enable-batch-sharded-sampling/0",
        "the cache's layout": r"""prefix-match-unit prefix-cache-retention-interval=0
            watermark=0\.?0*""",
        "recurrent state": "enable-mamba-shared-prefix-checkpoint/0",
        "other recurrent kernels": "mamba-ssu-algorithm use-replayssm/0",
        "other kernels": "monokernel/0",
        "another implementation": "model-class-overrides",
        "a task other than generating": "diffusion-config",
        "further inputs and outputs": """return-sampling-mask/0 enable-trace-replay/0
            aux-output-config watermark-config""",
        "multimodal processing": "mm-processor-device=auto|cpu",
        "decoding video on the card": r"mm-ipc-gpu-memory-gb=0\.?0*",
        "LoRA": "enable-moe-shared-loras/0",
        "context parallelism": "dcp-q-replicate/0",
        "experts over replicas": "enable-fault-tolerance/0",
        "a cache connector": "ec-manager-config",
        "models that are not modelled": """engram-config swa-bounded-replay/0~
            sparse-indexer-topk-backend~ kda-prefill-backend~ kda-decode-backend~""",
    },
    drops="""calculate-kv-scales max-long-partial-prefills max-num-partial-prefills
        override-attention-dtype""",
)
_VARIABLES = base_0_23.RELEASE.variables.revised(
    harmless="""FORCE_COLOR VLLM_ADAPTIVE_VERIFICATION_PROFILE_CONTEXT_LEN
        VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC VLLM_B12X_MOE_FP4_FORCE_A16
        VLLM_BEAM_ALWAYS_CONSTRAIN_OUTPUT VLLM_BUILD_COMMIT VLLM_BUILD_PIPELINE VLLM_BUILD_URL
        VLLM_CHAT_TEMPLATE_FUEL VLLM_CHAT_TEMPLATE_RENDER_TIMEOUT
        VLLM_COHERE2_ATTN_MOE_DUAL_STREAM_TOKEN_THRESHOLD VLLM_CUSTOM_ALLREDUCE_ALGO
        VLLM_DEEPEP_V2_ALLOW_HYBRID_MODE VLLM_DEEPEP_V2_ALLOW_MULTIPLE_REDUCTION
        VLLM_DEEPEP_V2_PREFER_OVERLAP VLLM_EC_SIDE_CHANNEL_HOST VLLM_EC_SIDE_CHANNEL_PORT
        VLLM_ENABLE_COHERE_API VLLM_ENABLE_GEMM_RS VLLM_FASTSAFETENSORS_QUEUE_SIZE
        VLLM_FLASHINFER_AUTOTUNE_SKIP_OPS VLLM_FLASHINFER_MOE_A2A_LOW_PRECISION_COMBINE
        VLLM_GDN_DECODE_KERNEL VLLM_GPU_SYNC_CHECK VLLM_HTTP_MAX_REQUEST_BODY_SIZE VLLM_IMAGE_TAG
        VLLM_KIMI_K3_AUX_ATTN_RES_STREAM VLLM_KIMI_K3_GEMM_AR VLLM_KV_OFFLOAD_MAX_BATCH_DESCRIPTORS
        VLLM_MAX_AUDIO_DECODE_BYTES VLLM_MAX_AUDIO_DECODE_DURATION_S
        VLLM_MAX_AUDIO_PREPROCESS_WORKERS VLLM_MAX_BAD_WORDS_TOTAL_TOKENS
        VLLM_MAX_COMPLETION_PROMPTS VLLM_MAX_EMBED_DECODE_BYTES VLLM_MAX_IMAGE_PIXELS
        VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES
        VLLM_MAX_MEDIA_REQUEST_DOWNLOAD_SIZE_MB VLLM_MAX_NUM_BAD_WORDS VLLM_MAX_STOP_STRINGS
        VLLM_MINIMAX_M3_MSA_CUTLASS_MIN_BATCH VLLM_MOE_SKIP_PADDING VLLM_MOONCAKE_CONNECTOR_TIMEOUT
        VLLM_MOONCAKE_LOAD_RECV_THREADS VLLM_MORIIO_TRANSFER_TIMEOUT_S VLLM_P2P_HANDSHAKE_TIMEOUT_S
        VLLM_P2P_IDLE_TIMEOUT_S VLLM_P2P_MAX_PEERS VLLM_P2P_SIDE_CHANNEL_HOST
        VLLM_P2P_SIDE_CHANNEL_PORT VLLM_RAISE_ON_LOGIT_NANS VLLM_REGEX_COMPILATION_TIMEOUT_S
        VLLM_REQUEST_BODY_LOG_LEVEL VLLM_ROCM_AITER_MLA_ASM_PADDING VLLM_ROCM_MUSE_MOE_REDUCE_DTYPE
        VLLM_ROCM_USE_AITER_CUSTOM_AR VLLM_ROCM_USE_AITER_MOE_A4W4_DSV4
        VLLM_ROCM_USE_AITER_MOE_SITUV2 VLLM_ROCM_USE_AITER_TRITON_SPARSE_MLA
        VLLM_SKIP_VERSION_SUFFIX VLLM_SNAPSHOT_TIMEOUT_S VLLM_TRITON_FORCE_FIRST_CONFIG
        VLLM_TRITON_JIT_WARMUP_NUM_THREADS VLLM_TRITON_USE_TD VLLM_USE_DIRECT_DCP_A2A
        VLLM_USE_DIRECT_DCP_KV_GATHER VLLM_USE_DIRECT_DCP_Q_GATHER VLLM_USE_RUST_BENCH
        VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS VLLM_WSL2_ENABLE_PIN_MEMORY
        VLLM_XPU_FORCE_N_CONTIG_WEIGHT VLLM_XPU_INC_WNA16_BACKEND VLLM_XPU_PP_MICROBATCH""",
    features={
        "parallelism": "VLLM_REPLICATE_EMBED=0|false",
        "the other model runner": "VLLM_USE_V2_MODEL_RUNNER=1",
        "a stored cache size": "VLLM_ENABLE_STARTUP_PLAN=0|false",
        "another implementation": "VLLM_USE_HW_AGNOSTIC=0|false VLLM_ENABLE_HPC_OPS=0|false",
        "other weights": """VLLM_MXFP4_EMULATION_DEQUANT_AT_LOAD=0|false
            VLLM_MXFP8_EMULATION_DEQUANT_AT_LOAD=1|true""",
        "context parallelism": "VLLM_DCP_Q_REPLICATE",
        "models that are not modelled": """VLLM_DISABLE_DSV4_MEGAMOE_SHARED_EXPERT_FUSION~
            VLLM_KIMI_K3_SHARD_SP_SHARED_EXPERT~ VLLM_STEP5_SHARD_SP_SHARED_EXPERT~
            VLLM_ROCM_MUSE_MOE_ONLINE_QUANT~""",
    },
    drops="""K_SCALE_CONSTANT Q_SCALE_CONSTANT VLLM_CI_USE_S3 VLLM_CPU_SGL_KERNEL
        VLLM_ENGINE_ITERATION_TIMEOUT_S VLLM_FLASHINFER_ALLREDUCE_FUSION_THRESHOLDS_MB
        VLLM_FLASHINFER_MOE_BACKEND VLLM_MM_HASHER_ALGORITHM VLLM_MXFP4_USE_MARLIN
        VLLM_NIXL_EP_MAX_NUM_RANKS VLLM_NVFP4_GEMM_BACKEND VLLM_PREFIX_CACHE_RETENTION_INTERVAL
        VLLM_ROCM_USE_AITER_FP4_ASM_GEMM VLLM_ROCM_USE_AITER_PAGED_ATTN VLLM_TEST_FORCE_FP8_MARLIN
        VLLM_TPU_BUCKET_PADDING_GAP VLLM_TPU_MOST_MODEL_LEN VLLM_TRITON_ATTN_USE_TD VLLM_USE_FBGEMM
        VLLM_USE_FLASHINFER_MOE_FP16 VLLM_USE_FLASHINFER_MOE_FP4 VLLM_USE_FLASHINFER_MOE_FP8
        VLLM_USE_FLASHINFER_MOE_MXFP4_BF16 VLLM_USE_FLASHINFER_MOE_MXFP4_MXFP8
        VLLM_USE_FLASHINFER_MOE_MXFP4_MXFP8_CUTLASS VLLM_USE_NVFP4_CT_EMULATIONS
        VLLM_USE_RAY_COMPILED_DAG_CHANNEL_TYPE VLLM_USE_RAY_COMPILED_DAG_OVERLAP_COMM
        VLLM_USE_RAY_V2_EXECUTOR_BACKEND VLLM_USE_RAY_WRAPPED_PP_COMM VLLM_XPU_ENABLE_XPU_GRAPH
        V_SCALE_CONSTANT""",
)


def _card_sampler(card: Card, variables: Variables) -> Sampler | None:
    served = card.platform == "cuda" and assumed_capability(card) >= (8, 0)
    return flashinfer_sampler if served and variables.vllm_use_flashinfer_sampler else None


def _has_checkpointing_prefill(card: Card, part: GatedDeltaNet) -> bool:
    served = part.key_dim == part.value_dim == 128
    if isinstance(part, DeltaAttention) and card.platform == "rocm":
        return served and part.full_rank_gate and card.architecture == "gfx950"
    served &= part.full_rank_gate if isinstance(part, DeltaAttention) else True
    return served and card.platform == "cuda" and assumed_capability(card)[0] in (9, 10, 12)


UNCOMPILED = frozenset(
    {
        "deepseek_v32",
        "deepseek_v4",
        "glm_moe_dsa",
        "kimi_linear",
        "minimax_m3",
        "minimax_m3_vl_text",
    }
)
RELEASE = (
    attrs.evolve(
        base_0_23.RELEASE,
        name="vllm-0.33",
        platforms=("cuda", "rocm"),
        least_capability=(7, 5),
        flags=_FLAGS,
        variables=_VARIABLES,
        refusals=(
            *base_0_23.RELEASE.refusals,
            _refusals.cache_has_models_dtype,
            _refusals.recurrent_caching_is_chunked,
            _refusals.stages_agree_on_layout,
        ),
        faults=[
            _refusals.checkpoint_has_its_draft,
            _refusals.indexer_has_kernels,
            _sparse_faults.kimi_prefills_in_fp8,
            _sparse_faults.packed_blocks_hold_whole_tokens,
            _refusals.experts_take_the_dtype,
        ],
        implementations=base_0_23.RELEASE.implementations.revised(
            generic="glm gpt_neox olmo olmo2 olmo3 phi seed_oss starcoder2", spare_towers=False
        ),
        yarn_extends_context=False,
        batches_in_flight=overlapped_batches,
        sampler=widening_sampler,
        card_sampler=_card_sampler,
        charges_token_counts=True,
        rule=_rules.after_profile,
        counts_null_block=True,
        checkpoints_delta_nets=_has_checkpointing_prefill,
    )
    .vary("rocm", backends=rocm.BACKENDS, quantizations=on_rocm(METHODS))
    .vary("cuda", uncompiled_families=UNCOMPILED)
)
