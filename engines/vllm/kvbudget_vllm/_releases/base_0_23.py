"""vLLM 0.23, the oldest on which anything here sits. It is planned only under vllm-ascend.

Variables that choose among kernels whose differences lie within the estimates' ranges count as
harmless. The flags that it "drops" are of other releases, and are ignored all the same.
"""

from kvbudget_vllm import _refusals, _rules
from kvbudget_vllm._attention import cuda
from kvbudget_vllm._batch import defaults_by_memory, one_batch_a_stage
from kvbudget_vllm._implementations import Implementations
from kvbudget_vllm._options import Options
from kvbudget_vllm._quantization import METHODS
from kvbudget_vllm._release import Release
from kvbudget_vllm._tensors import plain_sampler

_FLAGS = Options(
    harmless="""aggregate-engine-logging/0 allow-credentials/0 allowed-headers
        allowed-local-media-path allowed-media-domains/+ allowed-methods allowed-origins api-key/+
        api-server-count calculate-kv-scales/0 chat-template chat-template-content-format
        code-revision cohere-is-reasoning-model/0 collect-detailed-traces/+
        cp-kv-cache-interleave-size cpu-distributed-timeout-seconds cudagraph-metrics/0
        custom-histogram-buckets data-parallel-address data-parallel-backend
        data-parallel-external-lb/0 data-parallel-hybrid-lb/0 data-parallel-multi-port-external-lb/0
        data-parallel-rank data-parallel-rpc-port data-parallel-start-rank
        data-parallel-supervisor-port dbo-decode-token-threshold dbo-prefill-token-threshold
        dcp-comm-backend dcp-kv-cache-interleave-size default-chat-template-kwargs device-ids
        disable-access-log-for-endpoints disable-async-output-proc/0 disable-cascade-attn/0
        disable-fastapi-docs/0 disable-frontend-multiprocessing/0 disable-log-stats/0
        disable-mm-preprocessor-cache/0 disable-nccl-for-dp-synchronization/0
        disable-uvicorn-access-log/0 distributed-executor-backend distributed-timeout-seconds
        download-dir dp-supervisor-probe-failure-threshold dp-supervisor-probe-interval-s
        dp-supervisor-probe-timeout-s enable-auto-tool-choice/0 enable-ep-weight-filter/0
        enable-flashinfer-autotune/0 enable-force-include-usage/0 enable-layerwise-nvtx-tracing/0
        enable-log-deltas/0 enable-log-outputs/0 enable-log-requests/0
        enable-logging-iteration-details/0 enable-mfu-metrics/0 enable-offline-docs/0
        enable-per-request-metrics/0 enable-prompt-tokens-details/0 enable-reasoning/0
        enable-request-id-headers/0 enable-server-load-tracking/0 enable-sleep-mode/0
        enable-ssl-refresh/0 enable-tokenizer-info-endpoint/0 exclude-tools-when-tool-choice-none/0
        expert-placement-strategy fail-on-environ-validation/0 fingerprint-mode fingerprint-value
        generation-config grpc-port grpc/0 guided-decoding-backend h11-max-header-count
        h11-max-incomplete-event-size headless/0 hf-token/? host ignore-patterns/+
        interleave-mm-strings/0 io-processor-plugin ir-op-priority kv-cache-metrics-sample
        kv-cache-metrics/0 kv-events-config log-config-file log-error-stack/0 log-level
        logging-config logprobs-mode lora-dtype lora-modules/+ mamba-cache-mode
        mamba-cache-philox-rounds master-addr master-port max-cpu-loras max-log-len
        max-long-partial-prefills max-num-partial-prefills max-num-queued-reqs max-num-queued-tokens
        max-parallel-loading-workers max-seq-len-to-capture max-tokenize-tokens middleware
        mm-encoder-fp8-scale-path mm-encoder-fp8-scale-save-margin mm-encoder-fp8-scale-save-path
        mm-hasher-algorithm mm-processor-cache-gb mm-processor-cache-type
        mm-shm-cache-max-object-size-mb model-loader-extra-config multi-step-stream-outputs/0
        node-rank num-lookahead-slots num-scheduler-steps numa-bind-cpus/+ numa-bind-nodes/+
        numa-bind/0 offload-num-in-group offload-params/+ offload-prefetch-step otlp-traces-endpoint
        override-generation-config port preemption-mode prefix-caching-hash-algo profiler-config
        pt-load-map-location ray-workers-use-nsight/0 reasoning-config reasoning-effort-map
        reasoning-parser reasoning-parser-plugin renderer-num-workers response-role
        return-tokens-as-token-ids/0 root-path safetensors-load-strategy
        safetensors-prefetch-block-size safetensors-prefetch-num-threads scheduler-cls
        scheduler-delay-factor scheduler-reserve-full-isl/0 scheduling-policy seed
        served-model-name/+ show-hidden-metrics-for-version shuffle-safetensors-files/0
        shutdown-timeout skip-tokenizer-init/0 specialize-active-lora/0 sse-keep-alive-interval
        ssl-ca-certs ssl-cert-reqs ssl-certfile ssl-ciphers ssl-keyfile stream-interval
        structured-outputs-config swap-space tokenizer tokenizer-mode tokenizer-pool-size
        tokenizer-revision tokens-only/0 tool-call-parser tool-parser-plugin tool-server
        tool-strict-level trust-remote-code/0 trust-request-chat-template/0
        trust-request-mm-kwargs/0 uds use-fp64-gumbel/0 use-tqdm-on-load/0 use-v2-block-manager/0
        uvicorn-log-level watchdog-config worker-extension-cls""",
    features={
        "the size of the cache": """gpu-memory-utilization kv-cache-memory-bytes
            num-gpu-blocks-override""",
        "the batch": """max-model-len max-num-seqs max-num-batched-tokens enable-chunked-prefill/0
            async-scheduling/0 performance-mode long-prefill-token-threshold""",
        "parallelism": """tensor-parallel-size pipeline-parallel-size data-parallel-size
            data-parallel-size-local enable-expert-parallel/0 nnodes disable-custom-all-reduce/0""",
        "the cache's layout": """kv-cache-dtype block-size enable-prefix-caching/0
            disable-sliding-window/0 disable-hybrid-kv-cache-manager/0 kv-cache-dtype-skip-layers/+
            kv-sharing-fast-prefill/0""",
        "recurrent state": "mamba-cache-dtype mamba-ssm-cache-dtype mamba-block-size",
        "other recurrent kernels": """mamba-backend gdn-prefill-backend=auto
            enable-mamba-cache-stochastic-rounding/0""",
        "graphs": """enforce-eager/0 max-cudagraph-capture-size cudagraph-capture-sizes/+
            optimization-level compilation-config""",
        "other attention kernels": "attention-backend attention-config override-attention-dtype",
        "other kernels": "moe-backend linear-backend kernel-config",
        "other weights": """dtype quantization allow-deprecated-quantization/0 hf-overrides revision
            config-format load-format quantization-config hf-config-path""",
        "another implementation": "model-impl=auto worker-cls=auto logits-processors/+ config",
        "a platform's features": "additional-config",
        "a task other than generating": """runner=auto|generate convert=auto|none task=auto|generate
            pooler-config~ enable-flash-late-interaction/0~""",
        "further inputs and outputs": r"""max-logprobs=\d{1,3}|1000 enable-prompt-embeds/0
            enable-return-routed-experts/0""",
        "multimodal processing": r"""language-model-only/0 limit-mm-per-prompt mm-encoder-tp-mode
            skip-mm-profiling/0 enable-mm-embeds/0 mm-processor-kwargs mm-encoder-only/0
            mm-encoder-attn-backend mm-encoder-attn-dtype video-pruning-rate=0\.?0*
            mm-tensor-ipc=direct_rpc disable-chunked-mm-input/0""",
        "decoding video on the card": "media-io-kwargs=(?!.*pynvvideocodec).*",
        "speculative decoding": "speculative-config spec-method spec-model spec-tokens",
        "LoRA": """enable-lora/0 enable-tower-connector-lora/0 default-mm-loras max-loras
            max-lora-rank fully-sharded-loras/0 lora-target-modules/+
            enable-mixed-moe-lora-format/0""",
        "offloading": "cpu-offload-gb offload-group-size=0 offload-backend cpu-offload-params/+",
        "context parallelism": "decode-context-parallel-size prefill-context-parallel-size=1",
        "experts over replicas": """all2all-backend enable-dbo/0
            ubatch-size=0 enable-elastic-ep/0""",
        "expert load balancing": "enable-eplb/0 eplb-config",
        "a cache connector": """kv-transfer-config ec-transfer-config kv-offloading-size
            kv-offloading-backend enable-cumem-allocator/0""",
        "weight transfer": "weight-transfer-config",
    },
    drops="""cohere-is-reasoning-model custom-histogram-buckets device-ids disable-async-output-proc
        disable-frontend-multiprocessing disable-mm-preprocessor-cache enable-per-request-metrics
        enable-reasoning grpc-port guided-decoding-backend log-level logging-config
        max-num-queued-reqs max-num-queued-tokens max-seq-len-to-capture max-tokenize-tokens
        mm-hasher-algorithm multi-step-stream-outputs num-lookahead-slots num-scheduler-steps
        preemption-mode reasoning-effort-map scheduler-delay-factor shuffle-safetensors-files
        sse-keep-alive-interval swap-space task tokenizer-pool-size tool-strict-level
        trust-request-mm-kwargs use-v2-block-manager watchdog-config""",
)
_VARIABLES = Options(
    harmless="""CMAKE_BUILD_TYPE CUDA_HOME CUDA_VISIBLE_DEVICES K_SCALE_CONSTANT LD_LIBRARY_PATH
        LOCAL_RANK MAX_JOBS MOONCAKE_PREFERRED_SEGMENT MOONCAKE_REQUESTER_LOCAL_HOSTNAME NO_COLOR
        NVCC_THREADS Q_SCALE_CONSTANT S3_ACCESS_KEY_ID S3_ENDPOINT_URL S3_SECRET_ACCESS_KEY VERBOSE
        VLLM_ALLOW_INSECURE_SERIALIZATION VLLM_ALLOW_RUNTIME_LORA_UPDATING
        VLLM_ALLREDUCE_USE_FLASHINFER VLLM_ALLREDUCE_USE_SYMM_MEM VLLM_API_KEY VLLM_ASSETS_CACHE
        VLLM_ASSETS_CACHE_MODEL_CLEAN VLLM_AUDIO_FETCH_TIMEOUT VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER
        VLLM_CACHE_ROOT VLLM_CI_USE_S3 VLLM_COMPILE_CACHE_SAVE_FORMAT VLLM_COMPUTE_NANS_IN_LOGITS
        VLLM_CONFIGURE_LOGGING VLLM_CONFIG_ROOT VLLM_CPU_ATTN_SPLIT_KV VLLM_CPU_CI_ENV
        VLLM_CPU_INT4_W4A8 VLLM_CPU_KVCACHE_SPACE VLLM_CPU_NUM_OF_RESERVED_CPU
        VLLM_CPU_OMP_THREADS_BIND VLLM_CPU_SGL_KERNEL VLLM_CPU_SIM_MULTI_NUMA VLLM_CUDART_SO_PATH
        VLLM_CUDA_COMPATIBILITY_PATH VLLM_CUSTOM_SCOPES_FOR_PROFILING VLLM_DBO_COMM_SMS
        VLLM_DEBUG_DUMP_PATH VLLM_DEBUG_LOG_API_SERVER_RESPONSE VLLM_DEBUG_MFU_METRICS
        VLLM_DEBUG_WORKSPACE VLLM_DEEPEPLL_NVFP4_DISPATCH
        VLLM_DEEPEP_HIGH_THROUGHPUT_FORCE_INTRA_NODE VLLM_DEEPEP_LOW_LATENCY_USE_MNNVL
        VLLM_DEEP_GEMM_WARMUP VLLM_DISABLE_LOG_LOGO VLLM_DISABLE_PYNCCL
        VLLM_DISABLE_REQUEST_ID_RANDOMIZATION VLLM_DISABLE_SHARED_EXPERTS_STREAM
        VLLM_DISTRIBUTED_USE_SPLIT_GROUP VLLM_DIST_IDENT VLLM_DOCKER_BUILD_CONTEXT VLLM_DO_NOT_TRACK
        VLLM_DP_MASTER_IP VLLM_DP_MASTER_PORT VLLM_DP_RANK VLLM_DP_RANK_LOCAL
        VLLM_ELASTIC_EP_DRAIN_REQUESTS VLLM_ENABLE_CUDAGRAPH_GC VLLM_ENABLE_CUDA_COMPATIBILITY
        VLLM_ENABLE_FLA_PACKED_RECURRENT_DECODE VLLM_ENABLE_INDUCTOR_COORDINATE_DESCENT_TUNING
        VLLM_ENABLE_INDUCTOR_MAX_AUTOTUNE VLLM_ENABLE_PREGRAD_PASSES VLLM_ENABLE_RESPONSES_API_STORE
        VLLM_ENABLE_V1_MULTIPROCESSING VLLM_ENFORCE_STRICT_TOOL_CALLING
        VLLM_ENGINE_ITERATION_TIMEOUT_S VLLM_ENGINE_READY_TIMEOUT_S
        VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS VLLM_FLASHINFER_ALLREDUCE_BACKEND
        VLLM_FLASHINFER_ALLREDUCE_FUSION_THRESHOLDS_MB VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR
        VLLM_FLASHINFER_MOE_BACKEND VLLM_FLOAT32_MATMUL_PRECISION VLLM_FORCE_AOT_LOAD VLLM_GC_DEBUG
        VLLM_GPT_OSS_HARMONY_SYSTEM_INSTRUCTIONS VLLM_GPT_OSS_SYSTEM_TOOL_MCP_LABELS
        VLLM_GPU_NIC_PCIE_MAPPING VLLM_HAS_FLASHINFER_CUBIN VLLM_HOST_IP
        VLLM_HTTP_TIMEOUT_KEEP_ALIVE VLLM_HUMMING_INPUT_QUANT_CONFIG VLLM_HUMMING_MOE_GEMM_TYPE
        VLLM_HUMMING_USE_F16_ACCUM VLLM_IMAGE_FETCH_TIMEOUT VLLM_KEEP_ALIVE_ON_ENGINE_DEATH
        VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES VLLM_LOGGING_COLOR VLLM_LOGGING_CONFIG_PATH
        VLLM_LOGGING_LEVEL VLLM_LOGGING_PREFIX VLLM_LOGGING_STREAM VLLM_LOG_BATCHSIZE_INTERVAL
        VLLM_LOG_MODEL_INSPECTION VLLM_LOG_STATS_INTERVAL VLLM_LOOPBACK_IP VLLM_LORA_DISABLE_PDL
        VLLM_LORA_ENABLE_DUAL_STREAM VLLM_LORA_RESOLVER_CACHE_DIR VLLM_LORA_RESOLVER_HF_REPO_LIST
        VLLM_MAIN_CUDA_VERSION VLLM_MARLIN_INPUT_DTYPE VLLM_MARLIN_USE_ATOMIC_ADD
        VLLM_MAX_AUDIO_CLIP_FILESIZE_MB VLLM_MAX_N_SEQUENCES VLLM_MEDIA_CACHE
        VLLM_MEDIA_CACHE_MAX_SIZE_MB VLLM_MEDIA_CACHE_TTL_HOURS VLLM_MEDIA_CONNECTOR
        VLLM_MEDIA_FETCH_MAX_RETRIES VLLM_MEDIA_LOADING_THREAD_COUNT VLLM_MEDIA_URL_ALLOW_REDIRECTS
        VLLM_MM_HASHER_ALGORITHM VLLM_MOE_ROUTING_SIMULATION_STRATEGY VLLM_MOE_USE_DEEP_GEMM
        VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT VLLM_MOONCAKE_BOOTSTRAP_PORT
        VLLM_MOONCAKE_DISK_STAGING_USABLE_RATIO VLLM_MOONCAKE_STORE_TIER_LOG
        VLLM_MQ_MAX_CHUNK_BYTES_MB VLLM_MSGPACK_ZERO_COPY_THRESHOLD
        VLLM_MULTI_STREAM_GEMM_TOKEN_THRESHOLD VLLM_MXFP4_USE_MARLIN VLLM_NCCL_INCLUDE_PATH
        VLLM_NCCL_SO_PATH VLLM_NIC_SELECTION_VARS VLLM_NIXL_EP_MAX_NUM_RANKS
        VLLM_NIXL_SIDE_CHANNEL_HOST VLLM_NIXL_SIDE_CHANNEL_PORT VLLM_NO_USAGE_STATS
        VLLM_NVFP4_GEMM_BACKEND VLLM_NVTX_SCOPES_FOR_PROFILING VLLM_OBJECT_STORAGE_SHM_BUFFER_NAME
        VLLM_PATTERN_MATCH_DEBUG VLLM_PLUGINS VLLM_PORT VLLM_PREFIX_CACHE_RETENTION_INTERVAL
        VLLM_PROCESS_NAME_PREFIX VLLM_RANDOMIZE_DP_DUMMY_INPUTS VLLM_RAY_BUNDLE_INDICES
        VLLM_RAY_DP_PACK_STRATEGY VLLM_RAY_DP_PLACEMENT_NODE_IPS VLLM_RAY_EXTRA_ENV_VARS_TO_COPY
        VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY VLLM_RAY_PER_WORKER_GPUS
        VLLM_RINGBUFFER_WARNING_INTERVAL VLLM_ROCM_AITER_MOE_DISPATCH_POLICY
        VLLM_ROCM_FP8_MFMA_PAGE_ATTN VLLM_ROCM_FP8_PADDING VLLM_ROCM_MOE_PADDING
        VLLM_ROCM_QUICK_REDUCE_CAST_BF16_TO_FP16 VLLM_ROCM_QUICK_REDUCE_MIN_SIZE_BYTES_MB
        VLLM_ROCM_QUICK_REDUCE_QUANTIZATION_MIN_SIZE_KB VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT
        VLLM_ROCM_SLEEP_MEM_CHUNK_SIZE VLLM_ROCM_USE_AITER_FP4BMM VLLM_ROCM_USE_AITER_FP4_ASM_GEMM
        VLLM_ROCM_USE_AITER_FP8BMM VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS
        VLLM_ROCM_USE_AITER_LINEAR VLLM_ROCM_USE_AITER_LINEAR_HIPBMM VLLM_ROCM_USE_AITER_MOE
        VLLM_ROCM_USE_AITER_PAGED_ATTN VLLM_ROCM_USE_AITER_RMSNORM VLLM_ROCM_USE_AITER_TRITON_GEMM
        VLLM_ROCM_USE_AITER_TRITON_ROPE VLLM_ROCM_USE_AITER_UNIFIED_ATTENTION
        VLLM_ROCM_USE_SKINNY_GEMM VLLM_RPC_BASE_PATH VLLM_RUST_FRONTEND_PATH VLLM_SERVER_DEV_MODE
        VLLM_SHARED_EXPERTS_STREAM_TOKEN_THRESHOLD VLLM_SKIP_MODEL_NAME_VALIDATION
        VLLM_SKIP_P2P_CHECK VLLM_SKIP_PRECOMPILED_VERSION_SUFFIX VLLM_SSM_CONV_STATE_LAYOUT
        VLLM_SYSTEM_START_DATE VLLM_TARGET_DEVICE VLLM_TEST_FORCE_FP8_MARLIN
        VLLM_TEST_FORCE_LOAD_FORMAT VLLM_TOOL_JSON_ERROR_AUTOMATIC_RETRY
        VLLM_TOOL_PARSE_REGEX_TIMEOUT_SECONDS VLLM_TPU_BUCKET_PADDING_GAP VLLM_TPU_MOST_MODEL_LEN
        VLLM_TPU_USING_PATHWAYS VLLM_TRACE_FUNCTION VLLM_TRITON_ATTN_USE_TD VLLM_TUNED_CONFIG_FOLDER
        VLLM_USAGE_SOURCE VLLM_USAGE_STATS_SERVER VLLM_USE_BYTECODE_HOOK VLLM_USE_DEEP_GEMM
        VLLM_USE_DEEP_GEMM_E8M0 VLLM_USE_DEEP_GEMM_TMA_ALIGNED_SCALES
        VLLM_USE_EXPERIMENTAL_PARSER_CONTEXT VLLM_USE_FASTOKENS VLLM_USE_FBGEMM
        VLLM_USE_FLASHINFER_MOE_FP16 VLLM_USE_FLASHINFER_MOE_FP4 VLLM_USE_FLASHINFER_MOE_FP8
        VLLM_USE_FLASHINFER_MOE_INT4 VLLM_USE_FLASHINFER_MOE_MXFP4_BF16
        VLLM_USE_FLASHINFER_MOE_MXFP4_MXFP8 VLLM_USE_FLASHINFER_MOE_MXFP4_MXFP8_CUTLASS
        VLLM_USE_FUSED_MOE_GROUPED_TOPK VLLM_USE_LAYERNAME VLLM_USE_MEGA_AOT_ARTIFACT
        VLLM_USE_MODELSCOPE VLLM_USE_NCCL_SYMM_MEM VLLM_USE_NVFP4_CT_EMULATIONS VLLM_USE_OINK_OPS
        VLLM_USE_PRECOMPILED VLLM_USE_PRECOMPILED_RUST VLLM_USE_RAY_COMPILED_DAG_CHANNEL_TYPE
        VLLM_USE_RAY_COMPILED_DAG_OVERLAP_COMM VLLM_USE_RAY_V2_EXECUTOR_BACKEND
        VLLM_USE_RAY_WRAPPED_PP_COMM VLLM_USE_RUST_FRONTEND VLLM_USE_SIMPLE_KV_OFFLOAD
        VLLM_USE_SPINLOOP_EXT VLLM_USE_STANDALONE_COMPILE VLLM_USE_TRITON_AWQ
        VLLM_V1_OUTPUT_PROC_CHUNK_SIZE VLLM_V1_USE_OUTLINES_CACHE VLLM_VIDEO_FETCH_TIMEOUT
        VLLM_WEIGHT_OFFLOADING_DISABLE_PIN_MEMORY VLLM_WORKER_MULTIPROC_METHOD
        VLLM_XGRAMMAR_CACHE_MB VLLM_XLA_CACHE_PATH VLLM_XLA_CHECK_RECOMPILATION VLLM_XLA_USE_SPMD
        VLLM_XPU_ENABLE_XPU_GRAPH VLLM_XPU_USE_SAMPLER_KERNEL VLLM_ZENTORCH_WEIGHT_PREPACK
        V_SCALE_CONSTANT""",
    features={
        "parallelism": "VLLM_PP_LAYER_PARTITION VLLM_DP_SIZE=1",
        "the batch": "VLLM_ALLOW_LONG_MAX_MODEL_LEN",
        "the cache's layout": """VLLM_MLA_DISABLE VLLM_ALLOW_CHUNKED_LOCAL_ATTN_WITH_HYBRID_KV_CACHE
            VLLM_KV_CACHE_LAYOUT""",
        "graphs": """VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS VLLM_USE_BREAKABLE_CUDAGRAPH
            VLLM_USE_AOT_COMPILE VLLM_DISABLE_COMPILE_CACHE""",
        "other attention kernels": "VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE",
        "the sampler": "VLLM_USE_FLASHINFER_SAMPLER",
        "batch invariance": "VLLM_BATCH_INVARIANT=0|false",
        "the other model runner": "VLLM_USE_V2_MODEL_RUNNER=0",
        "a stored cache size": "VLLM_ELASTIC_EP_SCALE_UP_LAUNCH=0|false",
        "another implementation": "VLLM_MODEL_REDIRECT_PATH",
        "other weights": "VLLM_HUMMING_ONLINE_QUANT_CONFIG VLLM_DISABLED_KERNELS",
        "decoding video on the card": "VLLM_VIDEO_LOADER_BACKEND=(?!pynvvideocodec).*",
        "quick all-reduce": """VLLM_ROCM_QUICK_REDUCE_QUANTIZATION
            VLLM_ROCM_QUICK_REDUCE_MAX_SIZE_BYTES_MB""",
        "other kernels": "VLLM_MAX_TOKENS_PER_EXPERT_FP4_MOE=163840",
        "AITER": "VLLM_ROCM_USE_AITER VLLM_ROCM_USE_AITER_MHA VLLM_ROCM_USE_AITER_MLA",
        "a limit on torch's allocator": """
            PYTORCH_ALLOC_CONF=(?!.*(per_process_memory_fraction|cudaMallocAsync)).*
            PYTORCH_CUDA_ALLOC_CONF=(?!.*(per_process_memory_fraction|cudaMallocAsync)).*""",
        "experts over replicas": "VLLM_DEEPEP_BUFFER_SIZE_MB",
        "offloading": "VLLM_WEIGHT_OFFLOADING_DISABLE_UVA",
        "models that are not modelled": "VLLM_SPARSE_INDEXER_MAX_LOGITS_MB~",
    },
)
_IMPLEMENTATIONS = Implementations(
    generic=frozenset({"ministral", "smollm3"}),
    spare_embeddings=frozenset({"cohere", "cohere2", "gemma2", "qwen3_5_moe_text", "qwen3_5_text"}),
    spare_heads=frozenset(
        {
            *("chatglm", "falcon", "gemma", "gemma3_text", "gemma4_text", "gpt2", "gpt_neox"),
            *(
                "gpt_oss",
                "granitemoe",
                "granitemoehybrid",
                "mixtral",
                "nemotron_h",
                "olmo",
                "olmo2",
            ),
            *("olmo3", "olmoe", "opt", "phi", "phimoe", "qwen2_moe", "qwen3_moe", "qwen3_next"),
            "starcoder2",
        }
    ),
)

RELEASE = Release(
    name="vllm-0.23",
    title="vLLM",
    platforms=(),
    flags=_FLAGS,
    variables=_VARIABLES,
    refusals=(
        _refusals.nodes_share_ranks,
        _refusals.scheduler_limits,
        _refusals.batch_holds_an_image,
        _refusals.graph_sizes_agree,
        _refusals.rounded_state_is_half,
    ),
    implementations=_IMPLEMENTATIONS,
    quantizations=METHODS,
    yarn_extends_context=True,
    batch_defaults=defaults_by_memory,
    batches_in_flight=one_batch_a_stage,
    sampler=plain_sampler,
    utilization=0.92,
    rule=_rules.additive,
    counts_null_block=False,
    backends=cuda.BACKENDS,
    block_size=16,
    checkpoints_delta_nets=lambda card, part: False,
    aligns_all_stages=False,
)
