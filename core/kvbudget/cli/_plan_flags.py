"""The flags of a pasted `vllm serve` command: modelled, harmless, or refused."""

import argparse
import json
import re
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from kvbudget._errors import UnsupportedError
from kvbudget.planning._settings import Settings, flag, read_object, read_settings, read_switch

_OTHER_SPELLINGS = {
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
    "--device-memory-utilization": "--gpu-memory-utilization",
    "--kv-cache-memory": "--kv-cache-memory-bytes",
}

# Flags that leave device memory alone, by the number of values that they take.
_HARMLESS: dict[Any, str] = {
    0: """aggregate-engine-logging allow-credentials allow-deprecated-quantization
        calculate-kv-scales cudagraph-metrics disable-cascade-attn disable-custom-all-reduce
        disable-fastapi-docs disable-frontend-multiprocessing enable-log-requests
        disable-log-stats disable-mm-preprocessor-cache disable-uvicorn-access-log
        enable-auto-tool-choice enable-force-include-usage enable-layerwise-nvtx-tracing
        enable-log-deltas enable-log-outputs enable-logging-iteration-details enable-mfu-metrics
        enable-offline-docs enable-per-request-metrics enable-prompt-tokens-details
        enable-reasoning enable-request-id-headers enable-server-load-tracking enable-sleep-mode
        enable-ssl-refresh enable-tokenizer-info-endpoint exclude-tools-when-tool-choice-none
        fail-on-environ-validation grpc headless interleave-mm-strings kv-cache-metrics
        log-error-stack numa-bind ray-workers-use-nsight return-tokens-as-token-ids
        shuffle-safetensors-files skip-tokenizer-init tokens-only trust-remote-code
        trust-request-chat-template trust-request-mm-kwargs use-tqdm-on-load""",
    1: """allowed-headers allowed-local-media-path allowed-methods allowed-origins api-server-count
        chat-template chat-template-content-format code-revision config-format
        cpu-distributed-timeout-seconds default-chat-template-kwargs device-ids
        disable-access-log-for-endpoints distributed-executor-backend distributed-timeout-seconds
        download-dir fingerprint-mode fingerprint-value generation-config grpc-port
        guided-decoding-backend h11-max-header-count h11-max-incomplete-event-size host
        io-processor-plugin kv-cache-metrics-sample kv-events-config load-format log-config-file
        log-level logging-config logprobs-mode long-prefill-token-threshold master-addr master-port
        max-log-len max-logprobs max-num-queued-reqs max-num-queued-tokens
        max-parallel-loading-workers max-tokenize-tokens media-io-kwargs middleware
        mm-processor-cache-gb mm-processor-cache-type model-loader-extra-config nnodes node-rank
        otlp-traces-endpoint override-generation-config port prefix-caching-hash-algo
        profiler-config reasoning-config reasoning-effort-map reasoning-parser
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

# The first of these fragments found in a flag names the feature behind it.
_UNMODELLED = {
    "spec": "speculative decoding",
    "lora": "LoRA",
    "offload": "offloading",
    "context-parallel": "context parallelism",
    "data-parallel": "data parallelism across nodes",
    "transfer": "a cache connector",
    "eplb": "expert load balancing",
    "rope": "a changed rope (use --hf-overrides)",
    "mm-": "multimodal processing",
    "cudagraph": "graph capture (use --compilation-config)",
}


class _Ignore(argparse.Action):
    """Notes the flag and drops its values, which may be secrets."""

    def __call__(
        self, _: object, namespace: argparse.Namespace, values: object, name: str | None = None
    ) -> None:
        namespace.ignored = [*namespace.ignored, name]


class _Merge(argparse.Action):
    """Collects the fields of a JSON argument, which may be given several times."""

    def __call__(
        self, _: object, namespace: argparse.Namespace, text: Any, name: str | None = None
    ) -> None:
        fields = getattr(read_settings({self.dest: text}), self.dest)
        setattr(namespace, self.dest, (getattr(namespace, self.dest) or {}) | fields)


def _opposites(name: str) -> list[str]:
    verb, _, rest = name[2:].partition("-")
    reverse = {"enable": "disable", "disable": "enable"}.get(verb)
    return [f"--no-{name[2:]}", *([f"--{reverse}-{rest}"] if reverse else [])]


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "engine settings",
        "vLLM's flags, with hyphens or underscores; a switch also has a --no- form",
    )
    hidden = argparse.SUPPRESS
    for field in attrs.fields(Settings):
        name, read, summary = flag(field.name), field.metadata["read"], field.metadata["summary"]
        if read is read_switch:
            group.add_argument(name, action="store_true", default=None, help=summary)
            group.add_argument(
                *_opposites(name), action="store_false", default=None, dest=field.name, help=hidden
            )
        elif read is read_object:
            group.add_argument(name, action=_Merge, metavar="JSON", help=summary)
        else:
            group.add_argument(name, metavar="VALUE", help=summary)
    for count, names in _HARMLESS.items():
        flags = [f"--{name}" for name in names.split()]
        if count == 0:
            flags += [opposite for name in flags for opposite in _opposites(name)]
        group.add_argument(
            *flags, action=_Ignore, nargs=count, dest="ignored", default=[], help=hidden
        )


def parse_serve_flags(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    """Parse, giving the engine's ``settings`` and the ``words`` that belong to no flag."""
    args, leftovers = parser.parse_known_args(list(_standard_spelling(words)))
    for word in leftovers:
        if word.startswith("-"):
            raise _refusal(word.partition("=")[0])
    args.settings = {field.name: getattr(args, field.name) for field in attrs.fields(Settings)}
    args.words = leftovers
    return args


def _standard_spelling(words: Sequence[str]) -> Iterator[str]:
    """Rewrite what vLLM's parser takes and argparse does not, such as ``-cc.mode=0``."""
    rest = deque(word for word in words if word != "--")
    while rest:
        word = rest.popleft()
        if not word.startswith("-"):
            yield word
            continue
        path, equals, value = word.partition("=")
        name, *keys = path.split(".")
        name = name.replace("_", "-")
        name = _OTHER_SPELLINGS.get(name, name)
        # argparse would take a negative size for a flag.
        if rest and not equals and (keys or re.match(r"-[\d.]", rest[0])):
            equals, value = "=", rest.popleft()
        yield name + equals + (_nested(keys, value) if keys else value)


def _nested(keys: list[str], text: str) -> str:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = text
    for key in reversed(keys):
        value = {key.replace("-", "_"): value}
    return json.dumps(value)


def _refusal(name: str) -> Exception:
    if name == "--config":
        return UnsupportedError("--config files are not read; pass their settings as flags")
    for fragment, feature in _UNMODELLED.items():
        if fragment in name:
            return UnsupportedError(
                f"{name} is for {feature}, whose memory is not modelled; plan without it"
            )
    from difflib import get_close_matches

    known = [flag(field.name) for field in attrs.fields(Settings)]
    known += ["--device", "--engine", "--offline", "--compile-cache", "--profile"]
    close = get_close_matches(name, known, n=1, cutoff=0.8)
    fix = f"did you mean {close[0]}?" if close else "plan without it"
    return UnsupportedError(f"{name} is not a flag whose effect on memory is modelled; {fix}")
