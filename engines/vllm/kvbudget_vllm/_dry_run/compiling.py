"""Standing in for torch.compile, which would take minutes."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from vllm import envs
from vllm.compilation import monitor
from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper
from vllm.config import CompilationMode
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.platforms import current_platform

from kvbudget.planning import Assumption
from kvbudget.planning.emulated import Host, Meter

# In the logs of compiled starts, the peak is up to this many hidden states below an eager one's.
_FUSED_HIDDEN_STATES = 3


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
