"""The command line of `sglang serve`. Flags other than the settings and these are refused."""

from collections.abc import Sequence

from kvbudget.planning.toolkit import Flags, Harmless
from kvbudget_sglang._settings import Settings

# After a slash is the number of values, as argparse counts them, where that is not one.
_SERVING = """
    admin-api-key allow-auto-truncate/0 allow-local-media-files/0 allow-private-media-hosts/0
    allowed-local-media-paths/* allowed-media-domains/+ api-key asr-max-buffer-seconds
    asr-max-concurrent-sessions batch-notify-size chat-template completion-template
    constrained-json-disable-any-whitespace/0 constrained-json-max-whitespace-cnt
    constrained-json-whitespace-pattern default-chat-template-kwargs detokenizer-worker-num
    disable-fast-image-processor/0 disable-outlines-disk-cache/0 disable-tokenizer-batch-decode/0
    dynamic-batch-tokenizer-batch-size dynamic-batch-tokenizer-batch-timeout enable-cache-report/0
    enable-custom-logit-processor/0 enable-dynamic-batch-tokenizer/0 enable-http-worker-reuseport/0
    enable-http2/0 enable-response-store/0 enable-session-radix-cache/0 enable-ssl-refresh/0
    enable-streaming-session/0 enable-strict-thinking/? enable-tokenizer-batch-encode/0
    fastapi-root-path file-storage-path grammar-backend grpc-mode/0 grpc-port
    grpc-response-timeout-secs hf-chat-template-name host http2-initial-connection-window-size
    http2-max-concurrent-streams image-processor-backend incremental-streaming-output/0
    limit-mm-data-per-request media-url-max-file-size-mb media-url-timeout mm-io-worker-num
    mm-process-config mm-processor-worker-num port preferred-sampling-params reasoning-parser
    return-input-ids/0 return-output-ids/0 sampling-defaults served-model-name sidecar sidecar-args
    skip-server-warmup/0 skip-tokenizer-init/0 smg-grpc-mode/0 ssl-ca-certs ssl-certfile ssl-keyfile
    ssl-keyfile-password stream-interval stream-output/0 stream-response-default-include-usage/0
    strip-thinking-cache/0 tokenizer-backend tokenizer-mode tokenizer-path tokenizer-worker-num
    tool-call-parser tool-server trust-mm-content-hashes/0 trust-request-chat-template/0 warmups
    weight-version
"""
_OBSERVING = """
    bucket-e2e-request-latency/+ bucket-inter-token-latency/+ bucket-time-to-first-token/+
    collect-tokens-histogram/0 crash-dump-folder decode-log-interval enable-forward-pass-metrics/0
    enable-layerwise-nvtx-marker/0 enable-metrics/0 enable-metrics-for-all-schedulers/0
    enable-mfu-metrics/0 enable-request-time-stats-logging/0 enable-trace/0 export-metrics-to-file/0
    export-metrics-to-file-dir extra-metric-labels forward-pass-metrics-ipc-name
    forward-pass-metrics-worker-id gc-freeze-on-idle-secs gc-threshold/+ gc-warning-threshold-secs
    generation-tokens-buckets/+ kv-events-config load-publish-endpoint
    load-snapshot-publish-interval log-level log-level-http log-requests/0 log-requests-format
    log-requests-level log-requests-target/+ log-schedule-decisions/0 otlp-service-name
    otlp-traces-endpoint prompt-tokens-buckets/+ show-time-cost/0 soft-watchdog-timeout
    tokenizer-metrics-allowed-custom-labels/+ tokenizer-metrics-custom-labels-header trace-modules
    uvicorn-access-log-exclude-prefixes/* watchdog-timeout
"""
_SCHEDULING = """
    abort-on-priority-when-disabled/0 default-priority-value disable-chunked-prefix-cache/0
    disable-priority-preemption/0 enable-dp-attention-local-control-broadcast/0
    enable-dynamic-chunking/0 enable-mixed-chunk/0 enable-prefill-delayer/0
    enable-priority-scheduling/0 load-balance-method max-queued-requests min-free-slots-delay
    num-continuous-decode-steps num-reserved-decode-tokens pp-async-batch-depth
    pp-max-micro-batch-size prefill-decode-interval prefill-delayer-max-delay-ms
    prefill-delayer-max-delay-passes prefill-delayer-mode prefill-delayer-queue-min-ratio
    prefill-delayer-token-usage-low-watermark prefill-max-requests
    priority-scheduling-preemption-threshold radix-eviction-policy radix-eviction-policy-config
    random-seed retraction-policy schedule-conservativeness schedule-low-priority-values-first/0
    schedule-policy scheduler-recv-interval sleep-on-idle/0 speculative-accept-threshold-acc
    speculative-accept-threshold-single speculative-attention-mode speculative-ngram-capacity
    speculative-ngram-match-type speculative-ngram-max-trie-depth tbo-token-distribution-threshold
"""
_LOADING = """
    base-gpu-id disaggregation-bootstrap-port disaggregation-decode-polling-interval
    disaggregation-ib-device disaggregation-transfer-backend dist-init-addr dist-timeout
    download-dir enable-p2p-check/0 gpu-id-step model-checksum/? model-loader-extra-config
    mooncake-ib-device nccl-init-addr nccl-port node-rank numa-node/+ trust-remote-code/0
    weight-loader-disable-mmap/0 weight-loader-drop-cache-after-load/0
    weight-loader-prefetch-checkpoints/0 weight-loader-prefetch-num-threads
"""
# The hierarchical cache's further levels are in the host's memory and on disk.
_HOST_CACHE = """
    enable-hicache/0 enable-hierarchical-cache/0 hicache-host-memory-fraction hicache-io-backend
    hicache-mem-layout hicache-ratio hicache-size hicache-storage-backend
    hicache-storage-backend-extra-config hicache-storage-prefetch-policy hicache-write-policy
"""
# What these kernels take comes out of the part that SGLang sets aside, and never out of its pools.
_KERNELS = """
    bf16-gemm-backend deepep-config deepep-mode disable-cuda-graph-padding/0
    disable-custom-all-reduce/0 disable-flashinfer-autotune/0 disable-shared-experts-fusion/0
    dsa-paged-mqa-logits-backend dsa-topk-backend enable-aiter-allreduce-fusion/0
    enable-flashinfer-allreduce-fusion/0 enable-fused-qk-norm-rope/0
    enable-rocm-allreduce-fusion/0 enable-single-batch-overlap/0 enable-tf32-matmul/0
    enable-torch-compile/0 enforce-disable-flashinfer-allreduce-fusion/0
    enforce-shared-experts-fusion/0 flashinfer-allreduce-fusion-backend
    flashinfer-mla-disable-ragged/0 flashinfer-mxfp4-moe-precision fp4-gemm-backend fp8-gemm-backend
    linear-attn-prefill-backend mamba-backend mamba-track-interval mm-attention-backend
    sampling-backend speculative-moe-a2a-backend
    speculative-moe-runner-backend torch-compile-max-bs triton-attention-num-kv-splits
    triton-attention-reduce-in-fp32/0 triton-attention-split-tile-size
"""
# Flags that are harmless only with these values.
_NEUTRAL = {
    "--attn-cp-size": "1",
    "--cpu-offload-gb": "0",
    "--dcp-size": "1",
    "--device": "cuda",
    "--ep-num-redundant-experts": "0",
    "--linear-attn-backend": "triton",
    "--model-impl": "auto|sglang",
    "--model-type": "auto|llm",
    "--moe-dp-size": "1",
    "--speculative-draft-attention-backend": "aiter|dsa|fa3|flashinfer|nsa|triton|trtllm_mla",
}
_SPELLINGS = {
    "--attention-context-parallel-size": "--attn-cp-size",
    "--attention-data-parallel-size": "--attn-dp-size",
    "--cuda-graph-bs": "--cuda-graph-bs-decode",
    "--data-parallel-size": "--dp-size",
    "--decode-context-parallel-size": "--dcp-size",
    "--dp": "--dp-size",
    "--ep": "--ep-size",
    "--expert-parallel-size": "--ep-size",
    "--model-path": "--model",
    "--moe-data-parallel-size": "--moe-dp-size",
    "--piecewise-cuda-graph-max-tokens": "--cuda-graph-max-bs-prefill",
    "--pipeline-parallel-size": "--pp-size",
    "--pp": "--pp-size",
    "--quant": "--quantization",
    "--speculative-draft-model": "--speculative-draft-model-path",
    "--tensor-parallel-size": "--tp-size",
    "--tp": "--tp-size",
}
_FEATURES = {
    "LoRA adapters": ("lora",),
    "offloading": ("offload", "--kt-", "paged-experts"),
    "context parallelism": ("-cp-", "-cp ", "dcp-", "kv-cache-sharding"),
    "another way of sizing the pools": ("unified-memory", "hisparse", "replayssm", "int8-mamba"),
    "redundant experts": ("eplb", "redundant-experts"),
    "an embedding model": ("--is-embedding",),
    "a separate encoder": ("--encoder-", "--language-only"),
    "symmetric memory": ("symm-mem", "nccl-nvls"),
}
_SHARED = {
    "dtype": "dtype",
    "hf_overrides": "json_model_override_args",
    "kv_cache_dtype": "kv_cache_dtype",
    "max_model_len": "context_length",
    "max_num_batched_tokens": "chunked_prefill_size",
    "max_num_seqs": "max_running_requests",
    "pipeline_parallel_size": "pp_size",
    "quantization": "quantization",
    "revision": "revision",
    "tensor_parallel_size": "tp_size",
}


def command_line(launchers: Sequence[str]) -> Flags:
    harmless = {name: Harmless(values=values) for name, values in _NEUTRAL.items()}
    for entry in f"{_SERVING}{_OBSERVING}{_SCHEDULING}{_LOADING}{_HOST_CACHE}{_KERNELS}".split():
        name, _, count = entry.partition("/")
        harmless[f"--{name}"] = Harmless(0 if count == "0" else count or None)
    return Flags(
        settings=Settings,
        launchers=launchers,
        spellings=_SPELLINGS,
        lists=("--cuda-graph-bs", "--cuda-graph-bs-decode"),
        harmless=harmless,
        paths=("speculative_draft_model_path",),
        shared=_SHARED,
        reasons={
            fragment: f"{{}} is for {feature}, whose memory is not modelled; leave it out"
            for feature, fragments in _FEATURES.items()
            for fragment in fragments
        },
        unknown="the effect of {} on SGLang's memory is not modelled",
    )
