"""Flags of vLLM's earlier releases, rewritten as what took their place."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvbudget_vllm._options import Options
from kvbudget_vllm._settings import Settings

FORMER_ATTENTION_FIELDS = frozenset(
    {
        *("disable_flashinfer_prefill", "use_cudnn_prefill", "use_fp4_indexer_cache"),
        *("use_prefill_decode_attention", "use_trtllm_ragged_deepseek_prefill"),
    }
)
_RENAMED = {
    "--disable-log-request": "--no-enable-log-requests",
    "--disable-log-requests": "--no-enable-log-requests",
    "--rope-scaling": "--hf-overrides.rope_scaling",
    "--rope-theta": "--hf-overrides.rope_theta",
}
_ONCE_TOOK_A_VALUE = ("--enable-chunked-prefill", "--enable-prefix-caching")
_PAIRS = re.compile(r"\w+=\d{1,9}(,\w+=\d{1,9})*")


class Flag(NamedTuple):
    """A flag as it was typed, or "" before the first, with the words up to the next."""

    typed: str
    values: list[str]

    @property
    def name(self) -> str:
        return self.typed.replace("_", "-")


def as_flags(words: Sequence[str]) -> list[Flag]:
    flags = [Flag("", [])]
    for word in words:
        if re.match(r"--?[A-Za-z]", word):
            flags.append(Flag(word, []))
        else:
            flags[-1].values.append(word)
    return flags


def modernized(words: Sequence[str], table: Options) -> tuple[list[str], list[str]]:
    """Give the words that now mean the same, and the forms among the old ones that are gone."""
    rewritten, gone = [], []
    for flag in as_flags(words):
        typed, equals, value = flag.typed.partition("=")
        split = Flag(typed, [value] * bool(equals) + flag.values)
        new = list(_replacement(split))
        if new:
            plain = split.name in _RENAMED or not table.has(split.name[2:])
            gone.append(split.name if plain else f"{split.name} {split.values[0]:.40}")
        elif split.name[2:].removeprefix("no-") in table.dropped:
            gone.append(split.name)
        rewritten += new or [flag.typed] * bool(flag.typed) + flag.values
    return rewritten, gone


def dropped_forms(settings: Settings) -> list[str]:
    """All that was given, and that the release no longer takes."""
    fields = sorted(FORMER_ATTENTION_FIELDS.intersection(settings.attention_config or ()))
    forms = [f"--attention-config.{field}" for field in fields]
    forms += ["--compilation-config.level"] * ("level" in (settings.compilation_config or ()))
    return [*settings.dropped_flags, *forms]


def _replacement(flag: Flag) -> Iterator[str]:
    name, (first, *rest) = flag.name, flag.values or [""]
    if name in _RENAMED:
        yield from (_RENAMED[name], *flag.values)
    elif name == "--cuda-graph-sizes":  # One number was the largest size, and several were all.
        several = bool(rest) and rest[0].isdecimal()
        yield "--cudagraph-capture-sizes" if several else "--max-cudagraph-capture-size"
        yield from flag.values
    elif name in _ONCE_TOOK_A_VALUE and first.lower() in ("true", "false"):
        yield from (name if first.lower() == "true" else f"--no-{name[2:]}", *rest)
    elif name == "--limit-mm-per-prompt" and _PAIRS.fullmatch(first):
        pairs = (pair.split("=") for pair in first.split(","))
        yield from (name, json.dumps({key: int(count) for key, count in pairs}), *rest)
