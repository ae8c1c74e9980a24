"""The command line of `vllm serve`, from a release's table of flags."""

import argparse
import functools
from collections import UserDict
from collections.abc import Callable, Sequence
from typing import TypeVar

import attrs

from kvbudget import InputError
from kvbudget.planning.toolkit import (
    Flags,
    Harmless,
    ServeCommand,
    flag,
    opposite_flags,
    pasted_words,
)
from kvbudget_vllm._former_flags import as_flags, modernized
from kvbudget_vllm._options import Options
from kvbudget_vllm._settings import Settings

_Value = TypeVar("_Value")
_SPELLINGS = {
    "-O": "--optimization-level",
    "-ac": "--attention-config",
    "-asc": "--api-server-count",
    "-cc": "--compilation-config",
    "-dc": "--diffusion-config",
    "-dcp": "--decode-context-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpa": "--data-parallel-address",
    "-dpb": "--data-parallel-backend",
    "-dpe": "--data-parallel-external-lb",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpl": "--data-parallel-size-local",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "-dpn": "--data-parallel-rank",
    "-dpp": "--data-parallel-rpc-port",
    "-dpr": "--data-parallel-start-rank",
    "-ep": "--enable-expert-parallel",
    "-n": "--nnodes",
    "-pcp": "--prefill-context-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-q": "--quantization",
    "-r": "--node-rank",
    "-sc": "--speculative-config",
    "-tp": "--tensor-parallel-size",
    "--attention-config.backend": "--attention-backend",
    "--cudagraph-capture-sizes": "--compilation-config.cudagraph_capture_sizes",
    "--device-memory-utilization": "--gpu-memory-utilization",
}
MODELLED = frozenset(
    {*(flag(field.name)[2:] for field in attrs.fields(Settings)), "cudagraph-capture-sizes"}
)
_OUR_OWN = {"dropped_flags", "kv_tokens"}
_SEVERAL_NAMES = ("--cpu-offload-params", "--kv-cache-dtype-skip-layers", "--lora-target-modules")
# NVIDIA Dynamo's worker takes these beside vLLM's.
_OF_DYNAMO = ("--dyn-default-thinking-mode", "--dyn-reasoning-parser", "--dyn-tool-call-parser")


class _Deferred(UserDict[str, _Value]):
    """Every release's flags are made as the engine loads, but only one release's are read."""

    def __init__(self, make: Callable[[], dict[str, _Value]]) -> None:
        self._make = make

    @functools.cached_property
    def data(self) -> dict[str, _Value]:  # type: ignore[override]
        return self._make()


@attrs.frozen(kw_only=True, eq=False, repr=False)
class _Flags(Flags):
    """Also reads the flags that the release has dropped, and passes their names on for a note."""

    table: Options

    def parse(self, parser: argparse.ArgumentParser, words: Sequence[str]) -> ServeCommand:
        words, dropped = modernized(pasted_words(words), self.table)
        joined = []
        for each in as_flags(words):
            several = each.name in _SEVERAL_NAMES
            joined += [each.typed] * bool(each.typed)
            joined += [",".join(each.values)] if several else each.values
        command = super().parse(parser, joined)
        if dropped:
            command.settings["dropped_flags"] = tuple(dict.fromkeys(dropped))
        return command


def command_line(table: Options, release_name: str) -> Flags:
    return _Flags(
        table=table,
        settings=Settings,
        launchers=("vllm serve", "-m vllm.entrypoints.openai.api_server"),
        spellings=_SPELLINGS,
        lists=("--cudagraph-capture-sizes",),
        harmless=_Deferred(lambda: _harmless(table)),
        reasons=_Deferred(lambda: _reasons(table)),
        unknown=f"{release_name} has no flag {{}}",
    )


def _harmless(table: Options) -> dict[str, Harmless]:
    """A harmless flag that the release has dropped is still ignored."""
    harmless = dict.fromkeys(_OF_DYNAMO, Harmless())
    for name, (nargs, feature, neutral, _) in table.unmodelled(MODELLED).items():
        forms = opposite_flags(f"--{name}") if nargs == 0 else []
        if neutral or not feature:
            forms.append(f"--{name}")
        harmless.update(dict.fromkeys(forms, Harmless(nargs, neutral)))
    return harmless


def _reasons(table: Options) -> dict[str, str]:
    reasons = {
        f"--{name} ": f"{{}} is for {option.feature}, whose memory is not modelled"
        for name, option in table.unmodelled(MODELLED).items()
        if option.feature
    }
    return reasons | {
        "--speculative-model ": "vLLM no longer has {}; give the draft in --speculative-config",
        "--config ": "--config files are not read; pass their settings as flags",
    }


def check_flags_exist(settings: Settings, table: Options, release_name: str) -> None:
    """Refuse a setting of another release, unless it asks for what this one does anyway."""
    for field in attrs.fields(Settings):
        value = getattr(settings, field.name)
        changed = value and value != field.default and field.name not in _OUR_OWN
        if changed and not table.has(flag(field.name)[2:]):
            raise InputError(f"{release_name} has no flag {flag(field.name)}; leave it out")
