"""Reading a start-up log of SGLang, of any release from 0.4 on."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import attrs

from kvbudget import GiB
from kvbudget.planning.toolkit import LoggedStart, flag
from kvbudget_sglang._fraction import AITER_LONGEST_UNSCALED, AITER_SCALE
from kvbudget_sglang._settings import Settings

_ARGUMENTS = re.compile(r"server_args=(?:ServerArgs\(|\{')model_path")
_LONGEST_ARGUMENTS, _LONGEST_LINE = 200_000, 2000
_VALUE = r"""'(?:[^'\\\n]|\\.){0,9999}'|"(?:[^"\\\n]|\\.){0,9999}"|[\w.+-]{1,40}"""
_FIELD = re.compile(rf"[({{ ]'?(\w{{1,60}})(?:=|': )({_VALUE}|\[)")
_NUMBER = r"(\d{1,9}(?:\.\d{1,9})?)"
_WANTED_LINE = re.compile(r"mem|tokens|rror|xception|fired up")
_RANK = re.compile(r"\b(?:DP|PP|TP|EP)\d+")
_OUT_OF_MEMORY = re.compile(r"out of memory|OutOfMemoryError")
# Settings that are not modelled, and their values when they are off. The plan refuses any other.
_OFF = {
    **dict.fromkeys(("enable_hisparse", "enable_lora", "enable_symm_mem", "is_embedding"), False),
    **dict.fromkeys(("enable_unified_memory", "enable_eplb", "language_only"), False),
    **dict.fromkeys(("enable_linear_replayssm", "enable_linear_replayssm_spec"), False),
    **dict.fromkeys(("attn_cp_size", "dcp_size", "moe_dp_size"), 1),
    **dict.fromkeys(("cpu_offload_gb", "ep_num_redundant_experts"), 0),
}
_FRACTION_STEP = 0.05


def read_log(text: str) -> LoggedStart | None:
    """Read the last start in the text; None if it is no log of SGLang's."""
    starts = [found.start() for found in _ARGUMENTS.finditer(text)]
    if not (starts or re.search(r"Load weight begin\. avail mem=\d", text)):
        return None
    arguments, rest = "", text
    if starts:
        arguments, _, rest = text[starts[-1] :].partition("\n")
    fields = _fields(arguments[:_LONGEST_ARGUMENTS])
    lines = (line[:_LONGEST_LINE] for line in rest.splitlines())
    text = "\n".join(filter(_WANTED_LINE.search, lines))
    # SGLang does not log its version, but 1.0 has no such setting, and prints a dict.
    older = "enable_pdmux" in fields or arguments.startswith("server_args=ServerArgs")
    release = ("0.5" if older else "1.0") if fields else None
    settings = _as_given(fields, _last(r"context_len=(\d{1,9})", text))
    before = _free_before(text)
    after = min(_sizes(rf"Load weight end\..*?avail mem={_NUMBER}", text), default=None)
    # From 1.0 a draft frees some of what it loaded, before a reading that is not logged.
    unread = release == "1.0" and fields.get("speculative_algorithm") not in (None, "NGRAM")
    known = before is not None and after is not None and not unread
    tokens = _last(r"max_total_num_tokens=(\d{1,12}), chunked", text)
    failure, remedies = _failure(text, settings)
    if failure and not tokens:  # A window pool is logged beside the full one, and is smaller.
        tokens = max(map(int, re.findall(r"allocated\..*#tokens: (\d{1,12})", text)), default=None)
    # A context above the model's would have been refused before any weights.
    longer = before is not None and "context_length" in settings
    return LoggedStart(
        words=tuple(_words(settings)),
        release=release,
        total_bytes=min(_sizes(rf"total capacity of {_NUMBER} GiB", text), default=None),
        free_bytes=before,
        figures={"weights": (before or 0) - (after or 0)} if known else {},
        kv_tokens=tokens,
        failure=failure,
        ran_out=bool(failure and _OUT_OF_MEMORY.search(text)),
        remedies=remedies,
        error=None if failure or tokens else _other_error(text),
        variables={"SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1"} if longer else {},
    )


def _fields(arguments: str) -> dict[str, Any]:
    """The line is a repr, which may hold objects. A list counts only as being there."""
    fields: dict[str, Any] = {}
    for name, value in _FIELD.findall(arguments):
        with suppress(ValueError, SyntaxError):
            fields.setdefault(name, None if value == "[" else ast.literal_eval(value))
    phase = r"{}'?(?:=\w+\(|: \{{)'?backend'?(?:=|: )'(\w+)', '?max_bs'?(?:=|: )(\d+)"
    for name in ("decode", "prefill"):
        if found := re.search(phase.format(name), arguments):
            fields[f"cuda_graph_max_bs_{name}"] = int(found[2]) or None
            fields[f"disable_{name}_cuda_graph"] = found[1] == "disabled"
    return fields


def _as_given(fields: dict[str, Any], context: int | None) -> dict[str, Any]:
    """The log has each setting once SGLang has changed it, and planning would do so again."""
    defaults = {field.name: field.default for field in attrs.fields(Settings)} | _OFF
    settings = {
        name: fields[name]
        for name in ("model_path", *defaults)
        if fields.get(name) not in (None, "{}", defaults.get(name))
    }
    if settings.get("speculative_draft_model_path") == settings.get("model_path"):
        settings.pop("speculative_draft_model_path", None)
    groups = settings.get("attn_dp_size")
    groups = groups or (settings.get("dp_size") if settings.get("enable_dp_attention") else None)
    chunk, fraction = settings.get("chunked_prefill_size"), settings.get("mem_fraction_static")
    if isinstance(chunk, int) and chunk > 0 and isinstance(groups, int):
        settings["chunked_prefill_size"] = chunk * groups
    context = context or settings.get("context_length")
    short = isinstance(context, int) and context <= AITER_LONGEST_UNSCALED
    if settings.get("attention_backend") == "aiter" and not short and isinstance(fraction, float):
        settings["mem_fraction_static"] = round(fraction / AITER_SCALE, 12)
    return settings


def _words(settings: dict[str, Any]) -> Iterator[str]:
    for name, value in settings.items():
        if isinstance(value, bool):
            yield flag(name if value else f"no_{name}")
        else:
            yield f"{flag(name)}={value}"


def _last(pattern: str, text: str) -> int | None:
    return next(map(int, reversed(re.findall(pattern, text))), None)


def _sizes(pattern: str, text: str) -> list[int]:
    """Every rank's figure. A log's GB are GiB."""
    return [round(float(each) * GiB) for each in re.findall(pattern, text)]


def _free_before(text: str) -> int | None:
    """The least that any rank had free before its first weights. A draft's come second."""
    first: dict[tuple[str, ...], int] = {}
    for line in text.splitlines():
        prefix, found, rest = line.partition("Load weight begin. ")
        for size in _sizes(rf"^avail mem={_NUMBER}", rest) if found else ():
            first.setdefault(tuple(_RANK.findall(prefix)), size)
    return min(first.values(), default=None)


def _other_error(text: str) -> str | None:
    """Errors that optional imports log are within a line, and do not stop a start."""
    _, stopped, rest = text.partition("Scheduler hit an exception")
    raised = r"^(?:\[[^\]]*\] )?(?:\w+\.)*(\w{0,60}(?:Error|Exception)):"
    names = re.findall(raised, rest if stopped else text.rpartition("avail mem")[2], re.MULTILINE)
    if names and re.search("Capture cuda graph failed", text):
        return "an error in capturing graphs"
    return names[0] if names else "an error" if stopped else None


def _failure(text: str, settings: dict[str, Any]) -> tuple[str | None, list[dict[str, Any]]]:
    """Why the server stopped, and changes that leave more free where it ran out of memory."""
    if "memory capacity is unbalanced" in text:
        return "Some cards have far less free than others; stop what else runs on them.", []
    if re.search(r"Loaded weights leave no GPU memory|Not enough memory\. Please try", text):
        return "The weights leave no memory for the KV cache within the static fraction.", []
    if re.search(r"memory for hybrid \(mamba|state cache is too small", text):
        return "The static fraction leaves too little for one request's recurrent state.", []
    if re.search(r"SWA pool (\(\d+ tokens\) cannot|cap \()", text):
        return "The static fraction leaves too little for the window pool.", []
    if not (found := _OUT_OF_MEMORY.search(text)):
        return None, []
    earlier = text[: found.start()]
    if "Load weight end" not in earlier:
        return "The card ran out of memory while the weights loaded.", []
    remedies: list[dict[str, Any]] = []
    if isinstance(fraction := settings.get("mem_fraction_static"), float):
        remedies.append({"mem_fraction_static": round(fraction - _FRACTION_STEP, 2)})
    if isinstance(chunk := settings.get("chunked_prefill_size"), int) and chunk > 2048:
        remedies.append({"chunked_prefill_size": chunk // 2})
    if "fired up" in earlier:
        return "The server started, but a batch took more than the pools had left free.", remedies
    remedies.append({"disable_prefill_cuda_graph": True, "disable_decode_cuda_graph": True})
    return "The pools left too little free for the workspaces and the graphs.", remedies
