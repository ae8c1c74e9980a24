"""Standing in for torch.compile, which would take minutes, and for all but the largest graphs."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from vllm import envs
from vllm.compilation import monitor
from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper
from vllm.config import CompilationMode
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.platforms import current_platform

from kvbudget.planning import Assumption, Figure
from kvbudget.planning.emulated import Host, Meter
from kvbudget.planning.toolkit import around

# In the logs of compiled starts, the peak is up to this many hidden states below an eager one's.
_FUSED_HIDDEN_STATES = 3
# A gated MLP keeps about so many alive. The overheads cover the pool of graphs of the usual size.
_POOL_HIDDEN_STATES, _USUAL_GRAPH_TOKENS = 12, 512


class GraphSizes(NamedTuple):
    """The sizes that vLLM meant to capture: in tokens, and for decoding in requests."""

    tokens: list[int]
    requests: list[int]

    def count(self, config: Any) -> int:
        """Count the graphs, once the attention backends have settled which kinds there are."""
        mode, sequences = (
            config.compilation_config.cudagraph_mode,
            config.scheduler_config.max_num_seqs,
        )
        decoding = self.requests or [
            n for n in self.tokens if n <= sequences * _query_length(config)
        ]
        mixed = len(self.tokens) * (mode.mixed_mode().name != "NONE")
        whole = mixed + len(decoding) * mode.separate_routine()
        return int(whole * (2 if config.lora_config else 1))  # With adapters and without.

    def piecewise_pool(self, config: Any) -> Figure:
        """Compiling cuts a model into the pieces, so here there are none to capture."""
        compilation, model = config.compilation_config, config.model_config
        is_cut = compilation.mode != CompilationMode.NONE
        is_cut = is_cut and compilation.cudagraph_mode.mixed_mode().name == "PIECEWISE"
        tokens = max(0, max(self.tokens, default=0) - _USUAL_GRAPH_TOKENS) * is_cut
        nbytes = _POOL_HIDDEN_STATES * tokens * model.get_hidden_size() * model.dtype.itemsize
        return around(nbytes, nbytes / 2, nbytes / 2)


def _query_length(config: Any) -> int:
    speculation = config.speculative_config
    return 1 + (speculation.num_speculative_tokens or 0) if speculation else 1


def graph_sizes(config: Any) -> GraphSizes:
    compilation = config.compilation_config
    tokens = getattr(compilation, "prefill_cudagraph_capture_token_sizes", None)
    requests = getattr(compilation, "decode_cudagraph_capture_request_sizes", None)
    return GraphSizes(
        list(tokens or compilation.cudagraph_capture_sizes or ()), list(requests or ())
    )


def keep_largest_graphs(config: Any) -> None:
    """They set the size of the graphs' pool. The others would cost mostly time here."""
    compilation = config.compilation_config
    sequences = config.scheduler_config.max_num_seqs
    for name, listed in vars(compilation).items():
        if "cudagraph_capture" in name and type(listed) is list and listed:
            limit = sequences * (1 if "request" in name else _query_length(config))
            decoding = [each for each in listed if each <= limit]
            listed[:] = sorted({max(listed), *decoding[-1:]})


class Compiler:
    """A compiled model runs eagerly, with vLLM's own fused kernels in place of Inductor's."""

    def __init__(self, host: Host, config: Any, meter: Meter, *, cold: bool) -> None:
        self._host, self._config, self._meter, self._cold = host, config, meter, cold
        self.on_compile: Callable[[], None] = lambda: None
        compilation = config.compilation_config
        self._ahead_of_time = envs.VLLM_USE_AOT_COMPILE and compilation.backend != "eager"
        self._cold |= envs.VLLM_DISABLE_COMPILE_CACHE
        self._tunes = compilation.backend == "inductor" and host.card.platform == "cuda"
        if compilation.mode == CompilationMode.STOCK_TORCH_COMPILE:
            compilation.mode = CompilationMode.NONE
        if compilation.mode != CompilationMode.NONE:
            self._choose_eager_kernels(compilation)

        def wrap(module: Any, *_: object, **__: object) -> None:
            module.aot_compiled_fn = self._first_call

        TorchCompileWithNoGuardsWrapper.__init__ = wrap

    def _choose_eager_kernels(self, compilation: Any) -> None:
        """Unfused, the code that Inductor would be given makes float32 copies of everything."""
        compilation.backend, compilation.ir_enable_torch_wrap = "eager", False
        named = [each for each in compilation.custom_ops if each.startswith("+")]
        compilation.custom_ops[:] = ["all", *named]
        if hasattr(self._config.kernel_config, "ir_op_priority"):
            priority = current_platform.get_default_ir_op_priority(self._config)
            self._config.kernel_config.ir_op_priority = priority

    def _first_call(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        module.aot_compiled_fn = lambda own, *args, **kwargs: own.forward(*args, **kwargs)
        model = self._config.model_config
        tokens = self._config.scheduler_config.max_num_batched_tokens
        hidden_bytes = tokens * model.get_hidden_size() * model.dtype.itemsize
        text = "The model was not compiled, and fused kernels may need fewer temporaries."
        self._host.assume(Assumption(text=text, below_bytes=_FUSED_HIDDEN_STATES * hidden_bytes))
        self.on_compile()
        given = inspect.signature(module.forward).bind(*args, **kwargs).arguments
        if self._cold and self._tunes and given.get("inputs_embeds") is None:
            self._tune_embedding(module, hidden_bytes)
        return module.forward(*args, **kwargs)

    def _tune_embedding(self, module: Any, hidden_bytes: int) -> None:
        """Inductor times its first kernel on a stand-in for the embedding matrix."""
        tables = [each for each in module.modules() if type(each) is VocabParallelEmbedding]
        if not tables or not hasattr(tables[0], "weight"):
            return
        weight = tables[0].weight
        watched = (
            monitor.monitor_torch_compile(self._config) if self._ahead_of_time else nullcontext()
        )
        with self._meter.unless_reset(), watched:
            sizes = weight.nbytes, hidden_bytes, hidden_bytes
            [torch.empty(each, dtype=torch.uint8, device=weight.device) for each in sizes]
