"""The flags of a pasted `vllm serve` command: modelled, harmless, or refused."""

import argparse
import json
from collections.abc import Sequence
from typing import Any

import attrs

from kvbudget._errors import InputError, UnsupportedError
from kvbudget.planning._settings import Settings, flag, read_switch

_OTHER_SPELLINGS = {
    "tensor_parallel_size": ["-tp"],
    "pipeline_parallel_size": ["-pp"],
    "data_parallel_size": ["-dp"],
    "enable_expert_parallel": ["-ep"],
    "quantization": ["-q"],
    "compilation_config": ["-cc"],
    "gpu_memory_utilization": ["--device-memory-utilization"],
    "kv_cache_memory_bytes": ["--kv-cache-memory"],
}

# Flags that leave device memory alone, by the number of values that they take.
_HARMLESS = {
    0: """aggregate-engine-logging allow-credentials allow-deprecated-quantization
        cudagraph-metrics disable-fastapi-docs disable-frontend-multiprocessing disable-log-requests
        disable-log-stats disable-uvicorn-access-log enable-auto-tool-choice
        enable-force-include-usage enable-log-deltas enable-log-outputs enable-log-requests
        enable-logging-iteration-details enable-mfu-metrics enable-offline-docs
        enable-per-request-metrics enable-prompt-tokens-details enable-reasoning
        enable-request-id-headers enable-server-load-tracking enable-sleep-mode enable-ssl-refresh
        enable-tokenizer-info-endpoint exclude-tools-when-tool-choice-none
        fail-on-environ-validation grpc headless interleave-mm-strings kv-cache-metrics
        log-error-stack numa-bind return-tokens-as-token-ids skip-tokenizer-init tokens-only
        trust-remote-code trust-request-chat-template trust-request-mm-kwargs use-tqdm-on-load
        disable-custom-all-reduce disable-cascade-attn disable-mm-preprocessor-cache
        calculate-kv-scales""",
    1: """allowed-headers allowed-local-media-path allowed-methods allowed-origins api-server-count
        chat-template chat-template-content-format code-revision collect-detailed-traces
        config-format default-chat-template-kwargs device-ids disable-access-log-for-endpoints
        distributed-executor-backend distributed-timeout-seconds download-dir generation-config
        grpc-port guided-decoding-backend host kv-cache-metrics-sample kv-events-config load-format
        log-config-file log-level logging-config long-prefill-token-threshold master-addr
        master-port max-log-len max-logprobs max-num-queued-reqs max-num-queued-tokens
        max-parallel-loading-workers media-io-kwargs middleware mm-processor-cache-gb
        mm-processor-cache-type model-loader-extra-config nnodes node-rank otlp-traces-endpoint
        override-generation-config prefix-caching-hash-algo profiler-config reasoning-config
        reasoning-parser reasoning-parser-plugin renderer-num-workers response-role root-path
        safetensors-load-strategy scheduling-policy seed show-hidden-metrics-for-version
        shutdown-timeout sse-keep-alive-interval ssl-ca-certs ssl-cert-reqs ssl-certfile ssl-ciphers
        ssl-keyfile stream-interval structured-outputs-config swap-space tokenizer tokenizer-mode
        tokenizer-revision tool-call-parser tool-parser-plugin tool-server uds uvicorn-log-level
        watchdog-config""",
    "+": "allowed-media-domains api-key ignore-patterns served-model-name",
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
_SHORT_UNMODELLED = {"-sc": "--speculative-config", "-dcp": "--decode-context-parallel-size"}


class _Ignore(argparse.Action):
    """Notes the flag and drops its values, which may be secrets."""

    def __call__(
        self, _: object, namespace: argparse.Namespace, values: object, name: str | None = None
    ) -> None:
        namespace.ignored = [*namespace.ignored, str(name).replace("_", "-")]


def _both_spellings(flags: Sequence[str]) -> list[str]:
    underscored = [each[:2] + each[2:].replace("-", "_") for each in flags]
    return list(dict.fromkeys([*flags, *underscored]))


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "engine settings",
        "vLLM's flags, with hyphens or underscores; a switch also has a --no- form",
    )
    for field in attrs.fields(Settings):
        name, is_switch = flag(field.name), field.metadata["read"] is read_switch
        options: dict[str, Any] = {"action": "store_true"} if is_switch else {"metavar": "X"}
        options |= {"dest": field.name, "default": None}
        group.add_argument(name, help=field.metadata["summary"], **options)
        others = _both_spellings([name, *_OTHER_SPELLINGS.get(field.name, [])])[1:]
        opposites = [f"--no-{name[2:]}"] * is_switch
        if name.startswith("--enable-"):
            opposites.append(name.replace("--enable-", "--disable-"))
        for flags, kind in ((others, options), (opposites, options | {"action": "store_false"})):
            if flags:
                group.add_argument(
                    *_both_spellings(flags), help=argparse.SUPPRESS, **kind
                )
    for count, names in _HARMLESS.items():
        prefixes = ("--", "--no-") if count == 0 else ("--",)
        flags = _both_spellings([prefix + name for name in names.split() for prefix in prefixes])
        nargs: Any = count
        group.add_argument(
            *flags, action=_Ignore, nargs=nargs, dest="ignored", default=[], help=argparse.SUPPRESS
        )


def read_engine_flags(args: argparse.Namespace) -> tuple[dict[str, Any], list[str]]:
    """Give the settings that were passed, and the words that belong to no flag."""
    settings = {field.name: getattr(args, field.name) for field in attrs.fields(Settings)}
    words = []
    leftovers = iter(args.unknown)
    for word in leftovers:
        if not word.startswith("-"):
            words.append(word)
            continue
        path, equals, value = word.partition("=")
        name, _, key = path.partition(".")
        name = {"-cc": "--compilation-config"}.get(name, name).replace("_", "-")
        setting = name[2:].replace("-", "_")
        if key and setting in ("compilation_config", "limit_mm_per_prompt", "hf_overrides"):
            value = value if equals else next(leftovers, "")
            settings[setting] = _with_field(settings[setting], key.replace("-", "_"), value)
        elif key and name[2:] in _HARMLESS[1].split():
            args.ignored = [*args.ignored, name]
            if not equals:
                next(leftovers, None)
        else:
            raise _refusal(_SHORT_UNMODELLED.get(name, name))
    return settings, words


def _with_field(whole: Any, key: str, text: str) -> dict[str, Any]:
    """vLLM lets a JSON argument be given one field at a time, as in ``-cc.cudagraph_mode=NONE``."""
    if isinstance(whole, str) or "." in key:
        raise InputError(f"give the field {key!r} inside one JSON object, with no dotted flag")
    try:
        value = json.loads(text)
    except ValueError:
        value = text
    return {**(whole or {}), key: value}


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
