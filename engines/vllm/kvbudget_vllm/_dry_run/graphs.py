"""Capturing only the largest graphs, and estimating what the others and the driver would take."""

from collections.abc import Callable
from typing import Any

from vllm import envs
from vllm.config import CompilationMode

from kvbudget.planning import Figure
from kvbudget.planning.emulated import Host, Meter
from kvbudget.planning.toolkit import added, around, estimate_graphs

# A gated MLP keeps about so many alive. The overheads cover the pool of graphs of the usual size.
_POOL_HIDDEN_STATES, _USUAL_GRAPH_TOKENS = 12, 512


class Graphs:
    """``charged`` says whether vLLM took an estimate of them from the cache."""

    def __init__(self, host: Host, config: Any, meter: Meter) -> None:
        self._host, self._config, self._meter = host, config, meter
        self._tokens: list[int] = []
        self._decoding: list[int] = []
        self._wrapper_bytes: dict[int, int] = {}
        self._taken_bytes = self._expected_bytes = 0
        self._is_estimating = self.charged = False
        host.simulation.on_import("flashinfer.decode", self._watch_wrappers)

    def watch(self, runner: Any, *, all_sizes: bool) -> None:
        """Call this once the model has loaded, since loading a drafter checks the sizes again."""
        compilation = self._config.compilation_config
        tokens = getattr(compilation, "prefill_cudagraph_capture_token_sizes", None)
        requests = getattr(compilation, "decode_cudagraph_capture_request_sizes", None)
        self._tokens = list(tokens or compilation.cudagraph_capture_sizes or ())
        self._decoding = list(requests or (n for n in self._tokens if n <= self._decode_tokens()))
        if not all_sizes:
            self._keep_largest()
        _wrap(runner, "profile_cudagraph_memory", self._estimate)
        _wrap(runner, "capture_model", self._capture)

    def settle(self) -> int:
        """Give what they took, or if vLLM stopped before it captured them, what it expected."""
        if self.charged and not self._taken_bytes:
            for each in self._unseen().items():
                self._meter.expect(*each)
            return self._expected_bytes
        return self._taken_bytes

    def _decode_tokens(self) -> int:
        drafted = getattr(self._config.speculative_config, "num_speculative_tokens", None) or 0
        return int(self._config.scheduler_config.max_num_seqs * (1 + drafted))

    def _keep_largest(self) -> None:
        """They set the size of the graphs' pool. The others would cost mostly time here."""
        sequences = self._config.scheduler_config.max_num_seqs
        for name, listed in vars(self._config.compilation_config).items():
            if "cudagraph_capture" in name and type(listed) is list and listed:
                limit = sequences if "request" in name else self._decode_tokens()
                decoding = [each for each in listed if each <= limit]
                listed[:] = sorted({max(listed), *decoding[-1:]})

    def _watch_wrappers(self, module: Any) -> None:
        """FlashInfer's decode kernel has a workspace for each size of graph."""
        wrapper, device = module.BatchDecodeWithPagedKVCacheWrapper, self._host.simulation.device
        make = wrapper.__init__

        def and_measure(own: Any, *args: Any, **kwargs: Any) -> None:
            before = device.allocator_stats().allocated_bytes
            make(own, *args, **kwargs)
            if size := getattr(own, "_fixed_batch_size", 0):
                grown = device.allocator_stats().allocated_bytes - before
                self._wrapper_bytes[size] = self._wrapper_bytes.get(size, 0) + grown

        wrapper.__init__ = and_measure

    def _unseen(self) -> dict[str, Figure]:
        """The attention backends have by now settled which kinds of graph there are."""
        config = self._config
        model, mode = config.model_config, config.compilation_config.cudagraph_mode
        count = len(self._tokens) * (mode.mixed_mode().name != "NONE")
        count += len(self._decoding) * mode.separate_routine()
        records = estimate_graphs(
            self._host.card,
            graphs=count * (2 if config.lora_config else 1),  # With adapters and without.
            layers=model.get_num_layers(config.parallel_config),
            sequences=0,
        )
        # Compiling cuts a model into the pieces, so here there are none to capture.
        is_cut = config.compilation_config.mode != CompilationMode.NONE
        is_cut = is_cut and mode.mixed_mode().name == "PIECEWISE"
        tokens = max(0, max(self._tokens, default=0) - _USUAL_GRAPH_TOKENS) * is_cut
        pool = _POOL_HIDDEN_STATES * tokens * model.get_hidden_size() * model.dtype.itemsize
        left_out = max(0, len(self._decoding) - len(self._wrapper_bytes))
        wrappers = left_out * min(self._wrapper_bytes.values(), default=0)
        rest = added(around(pool, pool / 2, pool / 2), around(wrappers, 0, wrappers / 4))
        return {"the driver's records of graphs": records, "graphs that were left out": rest}

    def _estimate(self, estimate: Callable[[], int]) -> int:
        """vLLM captures some graphs and extrapolates. A release that captures none charges none."""
        self._meter.profiled()
        device = self._host.simulation.device
        released, self._is_estimating = device.allocator_stats().released_bytes, True
        nbytes = estimate()
        self._is_estimating = False
        if device.allocator_stats().released_bytes == released:
            return nbytes
        self.charged = getattr(envs, "VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS", True)
        self._expected_bytes = int(nbytes + added(*self._unseen().values()).bytes)
        self._wrapper_bytes.clear()  # They are made again with the real cache.
        return self._expected_bytes

    def _capture(self, capture: Callable[[], int | None]) -> int | None:
        nbytes = capture()
        if self._is_estimating:
            return nbytes
        taken = nbytes or 0
        for subject, estimate in self._unseen().items():
            self._meter.take(subject, estimate)
            taken += estimate.bytes
        self._taken_bytes = max(self._taken_bytes, taken)
        return None if nbytes is None else taken


def _wrap(runner: Any, name: str, wrapper: Callable[[Callable[[], Any]], Any]) -> None:
    if method := getattr(runner, name, None):
        setattr(runner, name, lambda *args, **kwargs: wrapper(lambda: method(*args, **kwargs)))
