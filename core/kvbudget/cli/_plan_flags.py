"""The flags of a pasted `vllm serve` command: modelled, harmless, or refused."""

import argparse
import json
import re
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from kvbudget._errors import InputError, UnsupportedError
from kvbudget.planning._settings import Settings, flag, read_object, read_settings, read_switch

_OTHER_SPELLINGS = {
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
    "--device-memory-utilization": "--gpu-memory-utilization",
}
_SETTING_FLAGS = [flag(field.name) for field in attrs.fields(Settings)]
_SHORTEST_PREFIX = 8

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
        api-server-count chat-template chat-template-content-format code-revision config-format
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
    "--load-format": "(?!bitsandbytes|gguf).*",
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


class _Ignore(argparse.Action):
    """Notes the flag and drops its values, which may be secrets."""

    def __call__(
        self, _: object, namespace: argparse.Namespace, values: object, name: str | None = None
    ) -> None:
        if name in _HARMLESS_VALUES and not re.fullmatch(_HARMLESS_VALUES[name], str(values)):
            raise _refusal(f"{name} {values}")
        namespace.ignored = [*namespace.ignored, name]


class _Merge(argparse.Action):
    """Collects the fields of a JSON argument, or the one that ``const`` names."""

    def __call__(
        self, _: object, namespace: argparse.Namespace, text: Any, name: str | None = None
    ) -> None:
        given = {self.const: text} if self.const else text
        fields = getattr(read_settings({self.dest: given}), self.dest)
        setattr(namespace, self.dest, _merged(getattr(namespace, self.dest), fields))


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _merged(old.get(key), value) for key, value in new.items()}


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
    group.add_argument(
        "--cudagraph-capture-sizes",
        action=_Merge,
        nargs="+",
        type=int,
        dest="compilation_config",
        const="cudagraph_capture_sizes",
        help=hidden,
    )
    for count, names in _HARMLESS.items():
        flags = [f"--{name}" for name in names.split()]
        if count == 0:
            flags += [f"--no-{name}" for name in names.split() if not name.startswith("no-")]
        if count is None:
            flags += _HARMLESS_VALUES
        group.add_argument(
            *flags, action=_Ignore, nargs=count, dest="ignored", default=[], help=hidden
        )


def parse_serve_flags(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    """Parse, giving the engine's ``settings`` and the ``words`` that belong to no flag."""
    args, leftovers = parser.parse_known_args(list(_standard_spelling(words)))
    if leftovers[1:3] == ["-m", "vllm.entrypoints.openai.api_server"]:
        del leftovers[:3]
    for word in leftovers:
        name, equals, _ = word.partition("=")
        if word.startswith("-"):
            raise _refusal(name, re.findall(r"--[\w-]+", parser.format_help()))
        if equals and re.fullmatch(r"[A-Z][A-Z\d_]+", name):
            raise InputError(f"{name} is an environment variable; set it before `kvbudget`")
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
        path, equals, value = re.sub(r"^-O(?=\d)", "-O=", word).partition("=")
        name, *keys = path.split(".")
        name = _full_name(name.replace("_", "-"))
        if (name, keys) == ("--attention-config", ["backend"]):
            name, keys = "--attention-backend", []
        # argparse would take a negative size for a flag.
        if rest and not equals and (keys or re.match(r"-[\d.]", rest[0])):
            equals, value = "=", rest.popleft()
        yield name + equals + (_nested(keys, value) if keys else value)


def _full_name(name: str) -> str:
    """Like vLLM, take the start of a flag for that flag, as in ``--gpu-memory-util``."""
    longer = [each for each in _SETTING_FLAGS if each.startswith(name)]
    if len(longer) == 1 and len(name) >= _SHORTEST_PREFIX:
        return longer[0]
    return _OTHER_SPELLINGS.get(name, name)


def _nested(keys: list[str], text: str) -> str:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = text
    for key in reversed(keys):
        value = {key.replace("-", "_"): value}
    return json.dumps(value)


def _refusal(name: str, own_flags: Sequence[str] = ()) -> Exception:
    if name == "--config":
        return UnsupportedError("--config files are not read; pass their settings as flags")
    if name.startswith("--rope-"):
        return UnsupportedError(f"vLLM no longer has {name}; pass its value in --hf-overrides")
    for fragment, feature in _UNMODELLED.items():
        if fragment in name:
            return UnsupportedError(
                f"{name} is for {feature}, whose memory is not modelled; leave it out"
            )
    from difflib import get_close_matches

    close = get_close_matches(name, [*_SETTING_FLAGS, *own_flags], n=1, cutoff=0.8)
    fix = f"did you mean {close[0]}?" if close else "leave it out"
    return UnsupportedError(f"the effect of {name} on memory is not modelled; {fix}")
