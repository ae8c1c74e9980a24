"""What vLLM's flags say about compiling a model and capturing its graphs."""

from typing import NamedTuple

from kvbudget._errors import UnsupportedError
from kvbudget.planning._models.config import Config
from kvbudget.planning._settings import Settings

_MODES = {"0": False, "NONE": False, "3": True, "VLLM_COMPILE": True}
_GRAPH_MODES = ("NONE", "PIECEWISE", "FULL", "FULL_DECODE_ONLY", "FULL_AND_PIECEWISE")
_GRAPHS_AT_LEVEL = {"0": "NONE", "1": "PIECEWISE"}
# These choose among kernels, whose differences lie within the estimates' ranges.
_IGNORED = {"cache_dir", "compile_sizes", "custom_ops", "pass_config"}


class Compilation(NamedTuple):
    """``sizes`` are the batch sizes to capture if the user listed them."""

    compiles: bool
    piecewise_graphs: bool
    full_graphs: bool
    sizes: list[int]
    largest_size: int | None


def read_compilation(settings: Settings) -> Compilation:
    chosen = Config(settings.compilation_config or {}, name="--compilation-config")
    level = settings.optimization_level
    mode = chosen.get("mode")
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
        raise UnsupportedError(f"{what} in --compilation-config is not modelled; plan without it")
    if settings.enforce_eager:
        compiles, graphs = False, "NONE"
    return Compilation(
        compiles=compiles,
        # FULL also captures mixed batches, which cost about what piecewise graphs would.
        piecewise_graphs=graphs == "FULL" or (compiles and "PIECEWISE" in graphs),
        full_graphs="FULL" in graphs,
        sizes=sizes,
        largest_size=settings.max_cudagraph_capture_size or largest,
    )
