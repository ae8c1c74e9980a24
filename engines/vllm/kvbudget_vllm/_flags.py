"""The flags of `vllm serve` that are not settings: other spellings, harmless and refused ones."""

from typing import Any

from kvbudget.planning.toolkit import Flags, Harmless
from kvbudget_vllm._settings import Settings

_SPELLINGS = {
    "-O": "--optimization-level",
    "-ac": "--attention-config",
    "-asc": "--api-server-count",
    "-cc": "--compilation-config",
    "-dcp": "--decode-context-parallel-size",
    "-dp": "--data-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-n": "--nnodes",
    "-pp": "--pipeline-parallel-size",
    "-q": "--quantization",
    "-r": "--node-rank",
    "-sc": "--speculative-config",
    "-tp": "--tensor-parallel-size",
    "--attention-config.backend": "--attention-backend",
    "--cudagraph-capture-sizes": "--compilation-config.cudagraph_capture_sizes",
    "--device-memory-utilization": "--gpu-memory-utilization",
}

# Flags that leave device memory alone, by the values that they take, as argparse counts them.
_HARMLESS: dict[Any, str] = {
    0: """aggregate-engine-logging allow-credentials allow-deprecated-quantization
        calculate-kv-scales cohere-is-reasoning-model cudagraph-metrics data-parallel-external-lb
        data-parallel-hybrid-lb disable-cascade-attn disable-custom-all-reduce
        disable-fastapi-docs disable-frontend-multiprocessing disable-log-requests
        disable-log-stats disable-mm-preprocessor-cache disable-uvicorn-access-log
        enable-log-requests
        enable-auto-tool-choice enable-force-include-usage enable-layerwise-nvtx-tracing
        enable-log-deltas enable-log-outputs enable-logging-iteration-details enable-mfu-metrics
        enable-offline-docs enable-per-request-metrics enable-prompt-tokens-details
        enable-reasoning enable-request-id-headers enable-server-load-tracking enable-sleep-mode
        enable-ssl-refresh enable-tokenizer-info-endpoint exclude-tools-when-tool-choice-none
        fail-on-environ-validation grpc headless interleave-mm-strings kv-cache-metrics
        log-error-stack no-enable-eplb no-enable-flashinfer-autotune no-enable-lora numa-bind
        ray-workers-use-nsight return-tokens-as-token-ids
        shuffle-safetensors-files skip-tokenizer-init tokens-only trust-remote-code
        trust-request-chat-template trust-request-mm-kwargs use-tqdm-on-load""",
    None: """allowed-headers allowed-local-media-path allowed-methods allowed-origins
        api-server-count chat-template chat-template-content-format code-revision
        cpu-distributed-timeout-seconds data-parallel-address data-parallel-backend
        data-parallel-rank data-parallel-rpc-port data-parallel-size-local data-parallel-start-rank
        default-chat-template-kwargs device-ids
        disable-access-log-for-endpoints distributed-executor-backend distributed-timeout-seconds
        download-dir fingerprint-mode fingerprint-value generation-config grpc-port
        guided-decoding-backend h11-max-header-count h11-max-incomplete-event-size host
        io-processor-plugin kv-cache-metrics-sample kv-events-config log-config-file
        log-level logging-config logprobs-mode long-prefill-token-threshold master-addr master-port
        max-log-len max-num-queued-reqs max-num-queued-tokens
        max-parallel-loading-workers max-tokenize-tokens media-io-kwargs middleware
        mm-hasher-algorithm mm-processor-cache-gb mm-processor-cache-type
        mm-shm-cache-max-object-size-mb model-loader-extra-config nnodes node-rank
        otlp-traces-endpoint override-generation-config port prefix-caching-hash-algo
        profiler-config pt-load-map-location reasoning-config reasoning-effort-map reasoning-parser
        reasoning-parser-plugin renderer-num-workers response-role root-path
        safetensors-load-strategy safetensors-prefetch-block-size safetensors-prefetch-num-threads
        scheduling-policy seed show-hidden-metrics-for-version shutdown-timeout
        sse-keep-alive-interval ssl-ca-certs ssl-cert-reqs ssl-certfile ssl-ciphers ssl-keyfile
        stream-interval structured-outputs-config swap-space tokenizer tokenizer-mode
        tokenizer-revision tool-call-parser tool-parser-plugin tool-server tool-strict-level uds
        uvicorn-log-level watchdog-config""",
    "+": """allowed-media-domains api-key collect-detailed-traces custom-histogram-buckets
        ignore-patterns numa-bind-cpus numa-bind-nodes served-model-name""",
    "?": "hf-token",
}

# Flags that leave it alone with the values that match.
_HARMLESS_VALUES = {
    "--convert": "auto|none",
    "--cpu-offload-gb": r"0\.?0*",
    "--decode-context-parallel-size": "1",
    "--max-logprobs": r"\d{1,3}|1000",  # The warm-up asks for this many for each prompt token.
    "--model-impl": "auto",
    "--moe-backend": "auto|triton",
    "--prefill-context-parallel-size": "1",
    "--runner": "auto|generate",
    "--task": "auto|generate",
}

# The first of these fragments found in a flag names the feature behind it.
_UNMODELLED = {
    "spec": "speculative decoding",
    "lora": "LoRA",
    "offload": "offloading",
    "context-parallel": "context parallelism",
    "data-parallel": "data parallelism across nodes",
    "transfer": "a cache connector",
    "eplb": "expert load balancing",
    "mm-": "multimodal processing",
}

FLAGS = Flags(
    settings=Settings,
    launchers=("vllm serve", "-m vllm.entrypoints.openai.api_server"),
    spellings=_SPELLINGS,
    lists=("--cudagraph-capture-sizes",),
    harmless={
        **{f"--{name}": Harmless(n) for n, names in _HARMLESS.items() for name in names.split()},
        **{name: Harmless(values=values) for name, values in _HARMLESS_VALUES.items()},
    },
    reasons={
        "--config ": "--config files are not read; pass their settings as flags",
        "--rope-": "vLLM no longer has {}; pass its value in --hf-overrides",
        **{
            fragment: f"{{}} is for {feature}, whose memory is not modelled; leave it out"
            for fragment, feature in _UNMODELLED.items()
        },
    },
)
