"""The command line of `vllm serve`, from a release's table of flags."""

import functools
from collections import UserDict
from collections.abc import Callable
from typing import TypeVar

import attrs

from kvbudget import InputError
from kvbudget.planning.toolkit import Flags, Harmless, flag, opposite_flags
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
_OUR_OWN = {"kv_tokens"}


class _Deferred(UserDict[str, _Value]):
    """Every release's flags are made as the engine loads, but only one release's are read."""

    def __init__(self, make: Callable[[], dict[str, _Value]]) -> None:
        self._make = make

    @functools.cached_property
    def data(self) -> dict[str, _Value]:  # type: ignore[override]
        return self._make()


def command_line(table: Options, release_name: str) -> Flags:
    return Flags(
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
    harmless = {}
    for name, (nargs, feature, neutral, _) in table.unmodelled(MODELLED).items():
        forms = opposite_flags(f"--{name}") if nargs == 0 else []
        if neutral or not feature:
            forms.append(f"--{name}")
        harmless.update(dict.fromkeys(forms, Harmless(nargs, neutral)))
    return harmless


def _reasons(table: Options) -> dict[str, str]:
    reasons = {
        f"--{name} ": f"{{}} is for {option.feature}, whose memory is not modelled; leave it out"
        for name, option in table.unmodelled(MODELLED).items()
        if option.feature
    }
    return reasons | {
        "--config ": "--config files are not read; pass their settings as flags",
        "--rope-": "vLLM no longer has {}; pass its value in --hf-overrides",
    }


def check_flags_exist(settings: Settings, table: Options, release_name: str) -> None:
    """Refuse a setting of another release, unless it asks for what this one does anyway."""
    for field in attrs.fields(Settings):
        value = getattr(settings, field.name)
        changed = value and value != field.default and field.name not in _OUR_OWN
        if changed and not table.has(flag(field.name)[2:]):
            raise InputError(f"{release_name} has no flag {flag(field.name)}; leave it out")
