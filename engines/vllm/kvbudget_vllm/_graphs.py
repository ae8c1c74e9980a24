"""Compiling a model and capturing its graphs."""

from typing import NamedTuple

from kvbudget import UnsupportedError
from kvbudget.models import Config, Model
from kvbudget_vllm._release import Release
from kvbudget_vllm._settings import Settings
from kvbudget_vllm._variables import Variables

_MODES = {"0": False, "NONE": False, "3": True, "VLLM_COMPILE": True}
_GRAPH_MODES = ("NONE", "PIECEWISE", "FULL", "FULL_DECODE_ONLY", "FULL_AND_PIECEWISE")
_GRAPHS_AT_LEVEL = {"0": "NONE", "1": "PIECEWISE"}
# These choose among kernels, whose differences lie within the estimates' ranges.
_IGNORED = {
    *("cache_dir", "compile_cache_save_format", "compile_ranges_endpoints", "compile_sizes"),
    *("cudagraph_copy_inputs", "cudagraph_num_of_warmups", "cudagraph_specialize_lora"),
    *("custom_ops", "debug_dump_path", "fast_moe_cold_start", "inductor_compile_config"),
    *("pass_config", "use_inductor_graph_partition"),
}


class Compilation(NamedTuple):
    """``sizes`` are the batch sizes to capture if the user listed them."""

    compiles: bool
    piecewise_graphs: bool
    full_graphs: bool
    sizes: list[int]
    largest_size: int | None

    @property
    def captures(self) -> bool:
        return self.piecewise_graphs or self.full_graphs


def choose_compilation(
    model: Model, settings: Settings, variables: Variables, release: Release
) -> Compilation:
    chosen = Config(settings.compilation_config or {}, name="--compilation-config")
    level = settings.optimization_level
    modes = chosen.get("mode"), chosen.get("level")  # The second is its former name.
    mode = next((each for each in modes if each is not None), None)
    compiles = level != "0" if mode is None else _MODES.get(str(mode).upper())
    graphs = chosen.text("cudagraph_mode").upper()
    graphs = graphs or _GRAPHS_AT_LEVEL.get(level, "FULL_AND_PIECEWISE")
    if graphs not in _GRAPH_MODES:
        raise chosen.invalid("cudagraph_mode", graphs, f"one of {', '.join(_GRAPH_MODES)}")
    sizes = [
        chosen.checked_size("cudagraph_capture_sizes", size)
        for size in chosen.items("cudagraph_capture_sizes")
    ]
    largest = chosen.optional_size("max_cudagraph_capture_size")
    others = sorted(chosen.fields.keys() - chosen.read - _IGNORED)
    if others or compiles is None:
        what = repr(others[0]) if others else f"'mode' {mode}"
        raise UnsupportedError(f"{what} in --compilation-config is not modelled")
    if settings.enforce_eager:
        compiles, graphs = False, "NONE"
    breakable = variables.vllm_use_breakable_cudagraph
    if breakable is None:
        breakable = model.family_name in release.uncompiled_families
    return Compilation(
        compiles=compiles and release.compiles and not breakable,
        # FULL also captures mixed batches, which cost about what piecewise graphs would.
        piecewise_graphs=graphs == "FULL" or ((compiles or breakable) and "PIECEWISE" in graphs),
        full_graphs="FULL" in graphs,
        sizes=sizes,
        largest_size=settings.max_cudagraph_capture_size or largest,
    )


def compiling_is_charged(variables: Variables, release: Release, *, cold: bool) -> bool:
    """Whether the profile run's peak includes that of compiling."""
    uncached, ahead_of_time = variables.vllm_disable_compile_cache, variables.vllm_use_aot_compile
    if ahead_of_time is None:
        ahead_of_time = not uncached
    return (cold or uncached) and (release.charges_compile_peak or not ahead_of_time)
