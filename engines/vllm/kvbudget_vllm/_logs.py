"""Reading a start-up log of vLLM or vllm-ascend, of any release from 0.10 on."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from kvbudget import GiB, MiB
from kvbudget.planning.toolkit import LoggedStart, flag

_ARGUMENTS, _ENGINE = "non-default args: ", " LLM engine (v"
_LONGEST_LINE = 20_000
_NUMBER = r"(-?\d{1,9}(?:\.\d+)?)"
_WANTED_LINE = re.compile(
    r"memory|Memory|cache|Cache|took|LLM engine|args: |prefill|oncurrency|rror|startup|failed"
    r"|Killed"
)
_ASCEND = re.compile(
    r"plugin ascend|vllm.ascend|NPU (graph|free|out of)|ACL graph|weights took [\d.]+ GB"
)
# The engine's line has these once its defaults are filled in, which differ between releases.
_RESOLVED = {
    "model": r"config: model='([^']*)'",
    "max_model_len": r"max_seq_len=(\d+)",
    "tensor_parallel_size": r"tensor_parallel_size=(\d+)",
    "pipeline_parallel_size": r"pipeline_parallel_size=(\d+)",
    "kv_cache_dtype": r"kv_cache_dtype=(\w+)",
    "enforce_eager": r"enforce_eager=(\w+)",
    "enable_prefix_caching": r"enable_prefix_caching=(True|False)",
    "max_num_batched_tokens": r"enabled with max_num_batched_tokens=(\d+)",
}
# A logged config shows all of its fields, of which these can be the user's and bear on memory.
_KEPT_FIELDS = {
    "compilation_config": ("mode", "cudagraph_mode", "cudagraph_capture_sizes"),
    "attention_config": ("backend",),
    "kernel_config": (),
    "eplb_config": (),
    "structured_outputs_config": (),
}
_OUT_OF_MEMORY = re.compile(r"(CUDA|HIP|NPU)( error:)? out of memory|OutOfMemoryError")
_PROGRESS = re.compile(r"took [\d.]+ Gi?B|KV cache (size|memory):|args: | LLM engine ")
_UTILIZATION_STEP = 0.05


def is_ascend(text: str) -> bool:
    return _ASCEND.search(text) is not None


def read_log(text: str) -> LoggedStart | None:
    """Read the last start in the text; None if it is no log of vLLM's."""
    start = text.rfind(_ARGUMENTS + "{")
    if start < 0 and (_ENGINE not in text or ") with config: model=" not in text):
        return None
    lines = (line[:_LONGEST_LINE] for line in text[max(start, 0) :].splitlines())
    text = "\n".join(filter(_WANTED_LINE.search, lines))
    release = _last(r" LLM engine \(v(\d[\w.+]*)\)", text)
    minor = int(found[1]) if (found := re.match(r"0\.(\d+)", release or "")) else None
    settings = _settings(text, minor)
    free = _sizes(rf"Free memory on device (?:\S+ )?\({_NUMBER}/", text)
    total = _sizes(rf"Free memory on device (?:\S+ )?\([\d.]+/{_NUMBER} GiB", text)
    total = total or _sizes(rf"total capacity of {_NUMBER} GiB", text)
    tokens = _last(r"KV cache size: ([\d,]+) tokens", text)
    concurrency = _last(rf"tokens per request: {_NUMBER}x", text)
    failure, remedies = _failure(text, settings)
    ran_out = None if failure else _OUT_OF_MEMORY.search(text)
    if ran_out:
        failure, remedies = _ran_out(text[: ran_out.start()], settings)
        if others := _neighbours_bytes(text[ran_out.start() :].partition("\n")[0]):
            failure += f" Other processes held {others / GiB:.2f} GiB of it."
            free = free or [each - others for each in total]
    return LoggedStart(
        words=tuple(_words(settings)),
        release=release,
        total_bytes=min(total, default=None),
        free_bytes=min(free, default=None),
        figures=_figures(text),
        kv_tokens=int(tokens.replace(",", "")) if tokens else None,
        max_concurrency=float(concurrency) if concurrency else None,
        failure=failure,
        ran_out=bool(ran_out),
        remedies=remedies,
        error=None if failure else _other_error(text),
    )


def _last(pattern: str, text: str) -> str | None:
    return next(reversed(re.findall(pattern, text)), None)


def _sizes(pattern: str, text: str) -> list[int]:
    """Every rank's figure. A log's GB are GiB."""
    return [round(float(each) * GiB) for each in re.findall(pattern, text)]


def _figures(text: str) -> dict[str, int]:
    def most(pattern: str) -> int | None:
        return max(_sizes(pattern, text), default=None)

    weights = most(rf"(?:Model loading|Loading model weights) took {_NUMBER} Gi?B")
    peak = most(rf"{_NUMBER} GiB for peak activation") or most(rf"peak memory increase: {_NUMBER}")
    graphs = most(rf"Graph capturing finished in \d+ secs, took {_NUMBER} GiB")
    non_torch = most(rf"{_NUMBER} GiB for non-torch") or most(rf"increase memory: {_NUMBER}GiB")
    if (consumed := most(rf"{_NUMBER} GiB for consumed memory")) and weights:
        non_torch = consumed - weights
        # In this form of the line, the peak includes the estimate of the graphs.
        estimate = most(rf"\(actual\), {_NUMBER} GiB \(estimated\)")
        peak = peak and max(0, peak - (estimate or 0))
    cache = _sizes(rf"Extended KV cache to \d+ blocks \({_NUMBER} GiB", text)
    cache = cache or _sizes(rf"\d+ KV cache blocks \({_NUMBER} GiB\) fit", text)
    if not cache:
        cache = _sizes(rf"Available KV cache memory: {_NUMBER} GiB", text)
        cache += _sizes(rf"(?i)current kv cache memory(?: in use is|:) {_NUMBER} GiB", text)
    cache += _sizes(rf"than the available KV cache memory \({_NUMBER} GiB", text)
    found = {
        "weights": weights,
        "activations": peak,
        "non_torch": non_torch,
        "graphs": graphs,
        "kv_cache": min(cache, default=None),
    }
    return {name: nbytes for name, nbytes in found.items() if nbytes is not None}


def _settings(text: str, minor: int | None) -> dict[str, Any]:
    settings = _non_default_arguments(_last(rf"{_ARGUMENTS}(\{{.*\}})", text) or "{}")
    for name, pattern in _RESOLVED.items():
        if (value := _last(pattern, text)) and settings.get(name) is None:
            settings[name] = {"True": True, "False": False}.get(value, value)
    model = settings.pop("model_tag", None)
    settings["model"] = model or settings.get("model")
    share = _last(rf"GPU memory utilization (?:is )?\({_NUMBER},", text)
    if minor is not None and minor < 20:
        share = share or "0.9"
    return ({"gpu_memory_utilization": float(share)} if share else {}) | settings


def _non_default_arguments(text: str) -> dict[str, Any]:
    """The line is the repr of a dict, which is parsed but never evaluated."""
    text = re.sub(r"<\w+\.(\w+): [^<>]*>", r"'\1'", text)  # An enum's member.
    text = re.sub(r"<(?:class|function) [^<>]*>", "None", text)
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        arguments = _plain(ast.parse(text, mode="eval").body)
        for name in arguments.keys() & _KEPT_FIELDS.keys():
            fields = arguments[name] if isinstance(arguments[name], dict) else {}
            arguments[name] = {key: fields[key] for key in _KEPT_FIELDS[name] if fields.get(key)}
        return dict(arguments)
    return {}


def _plain(node: ast.expr | None) -> Any:
    match node:
        case ast.Dict():
            pairs = zip(map(_plain, node.keys), map(_plain, node.values), strict=True)
            return {str(key): value for key, value in pairs if value is not None}
        case ast.Call():
            fields = {str(each.arg): _plain(each.value) for each in node.keywords}
            return {name: value for name, value in fields.items() if value is not None}
        case ast.List() | ast.Tuple():
            return list(map(_plain, node.elts))
        case ast.Attribute():  # torch.bfloat16
            return node.attr
        case ast.Constant() | ast.UnaryOp():
            return ast.literal_eval(node)
    return None


def _words(settings: dict[str, Any]) -> Iterator[str]:
    for name, value in settings.items():
        if isinstance(value, bool):
            yield flag(name if value else f"no_{name}")
        elif isinstance(value, list):
            yield from (flag(name), *map(str, value)) if value else ()
        elif value or value == 0:
            text = json.dumps(value, default=str) if isinstance(value, dict) else value
            yield f"{flag(name)}={text}"


def _failure(text: str, settings: dict[str, Any]) -> tuple[str | None, list[dict[str, Any]]]:
    """Say why the start failed, in words of our own, as the log's may hold anything."""
    if found := re.search(
        rf"\({_NUMBER}/[\d.]+ GiB\) on startup is less than.*?, {_NUMBER} GiB", text
    ):
        return f"The utilization asks for {found[2]} GiB, but only {found[1]} GiB was free.", []
    needs = rf"max seq len \((\d+)\), \({_NUMBER} GiB KV cache is needed.*?memory \({_NUMBER} GiB"
    if found := re.search(needs, text):
        length, needed, available = found.groups()
        longest = _last(r"maximum model length is (\d+)", text)
        return (
            f"One request of {int(length):,} tokens needs {needed} GiB of cache, and the cache had "
            f"{available} GiB.",
            [{"max_model_len": int(longest)}] if longest else [],
        )
    if "No available memory for the cache blocks" in text:
        return "The weights and the profile run left no memory for the cache.", []
    if found := re.search(
        r"max_num_seqs \((\d+)\) exceeds available Mamba cache blocks \((\d+)", text
    ):
        return (
            f"Each of {found[1]} sequences needs a block for its recurrent state, and the cache "
            f"had {found[2]}.",
            [{"max_num_seqs": int(found[2])}],
        )
    return None, []


def _neighbours_bytes(message: str) -> int:
    """In a container torch cannot tell which process is itself, and lists it with the others."""
    if "this process has" not in message:
        return 0
    sizes = re.findall(rf"Process \d+ has {_NUMBER} ([MG])iB", message)
    return round(sum(float(size) * (GiB if unit == "G" else MiB) for size, unit in sizes))


def _other_error(text: str) -> str | None:
    """An error that the start got past, as optional imports log, does not count."""
    if "startup complete" in text:
        return None
    rest = _PROGRESS.split(text)[-1]
    failed = re.search(r"Engine core initialization failed|EngineCore failed to start", text)
    if failed or re.search(r"ERROR.*\wError:", rest):
        found = re.search(r"\b(?!Runtime)([A-Z]\w{1,40}Error):", rest)
        return found[1] if found else "an error"
    return "SIGKILL" if re.search(r"\bKilled\b", rest) else None


def _ran_out(before: str, settings: dict[str, Any]) -> tuple[str, list[dict[str, Any]]]:
    if not re.search(r"(Model loading|Loading model weights) took", before):
        return "The card ran out of memory while the weights loaded.", []
    if "KV cache memory" not in before and "KV cache size" not in before:
        smaller: list[dict[str, Any]] = [
            {"max_num_batched_tokens": 1024, "max_num_seqs": 64},
            {"enforce_eager": True},
        ]
        return "The card ran out of memory in the profile run.", smaller
    share = float(settings.get("gpu_memory_utilization", 0.92))
    lower: list[dict[str, Any]] = [{"gpu_memory_utilization": round(share - _UTILIZATION_STEP, 4)}]
    if "startup complete" in before:
        return "It started, and the card ran out of memory while it served.", lower
    if "Graph capturing finished" in before:
        return "The card ran out of memory after the cache and the graphs were allocated.", lower
    if not settings.get("enforce_eager"):
        lower.append({"enforce_eager": True})
    return "The card ran out of memory beside the cache, in warm-up or capture.", lower
