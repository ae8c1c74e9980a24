"""The one worker that stands for a pipeline stage, and the readings of its card."""

import inspect
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from vllm import envs
from vllm.v1.worker.worker_base import WorkerWrapperBase

from kvbudget.planning import Assumption, Figure
from kvbudget.planning.emulated import Host, Job, Meter
from kvbudget.planning.toolkit import (
    estimate_communicator,
    estimate_multicast,
    estimate_non_torch,
)
from kvbudget_vllm._dry_run.compiling import Compiler
from kvbudget_vllm._dry_run.graphs import Graphs
from kvbudget_vllm._dry_run.weights import use_dummy_weights
from kvbudget_vllm._estimates import exchange_buffers, hccl_buffers

_PHASES = {
    "determine_available_memory": "profile",
    "initialize_from_config": "cache",
    "compile_or_warm_up_model": "warm-up",
}
_FLASHINFER_ALL_REDUCE = "VLLM_ALLREDUCE_USE_FLASHINFER"


class Report(NamedTuple):
    """``available_bytes`` is what the profile run left for the cache.

    ``tensor_bytes`` is what the allocator holds of the cache, if it holds it.
    """

    meter: Meter
    layers: int
    parameter_bytes: int
    requested_bytes: int | None
    available_bytes: int | None
    tensor_bytes: int | None
    graph_bytes: int
    charges_graphs: bool
    charges_unused: bool
    backends: list[str]
    assumptions: tuple[Assumption, ...]
    history: dict[str, Any] | None


class Stage:
    def __init__(self, host: Host, job: Job, config: Any) -> None:
        self._host, self._job, self._config = host, job, config
        self._worker: Any = None
        self._available_bytes: int | None = None
        self._communicators = 0
        self._has_multicast = False
        if job.snapshot:
            host.simulation.record_history()
        self._meter = Meter(host)
        self._graphs = Graphs(host, config, self._meter)
        host.simulation.on_communicator(self._add_communicator)
        use_dummy_weights(host, config)
        Compiler(host, config, self._meter, cold=job.cold).on_compile = self._compiled
        # vllm-ascend names such an exchange only to turn another feature off.
        self._exchanges_over_nvlink = host.card.platform == "cuda" and _replace_nvlink_exchange(
            config
        )
        # FlashInfer's all-reduce shares memory between processes, so only its workspace is taken.
        self._reduces_by_flashinfer = getattr(envs, _FLASHINFER_ALL_REDUCE, False)
        os.environ[_FLASHINFER_ALL_REDUCE] = "0"

    def load(self, start_worker: Callable[[], None]) -> None:
        """``start_worker`` opens the card and loads the model."""
        init_device = WorkerWrapperBase.init_device

        def and_mark(wrapper: Any) -> None:
            init_device(wrapper)
            self._worker = wrapper.worker
            baseline = getattr(self._worker, "init_snapshot", None)
            self._meter.baseline(getattr(baseline, "free_memory", None))
            self._host.begin("weights")

        WorkerWrapperBase.init_device = and_mark
        self._host.begin("device")
        start_worker()
        self._meter.loaded(getattr(self._runner, "model_memory_usage", None))
        parallel = self._config.parallel_config
        ranks = parallel.world_size * parallel.data_parallel_size
        self._meter.take("kernels and libraries", estimate_non_torch(self._host.card, ranks))
        if self._host.card.platform == "ascend" and (size := os.environ.get("HCCL_BUFFSIZE")):
            self._meter.take("HCCL_BUFFSIZE", hccl_buffers(int(size), ranks))
        if self._exchanges_over_nvlink:
            self._meter.take(
                "FlashInfer's exchange between experts", _exchange_buffers(self._config)
            )
        self._graphs.watch(self._runner, all_sizes=self._job.all_graphs)

    def call(self, method: object, run: Callable[[], Any]) -> Any:
        """Run one of the worker's methods."""
        phase = _PHASES.get(method) if isinstance(method, str) else None
        if phase:
            self._host.begin(phase)
        if phase == "cache":
            self._meter.profiled()  # A model that has no cache has no profile run.
        if phase == "warm-up" and self._reduces_by_flashinfer:
            self._add_multicast()
        result = run()
        if phase == "profile":
            self._meter.profiled()
            self._available_bytes = int(result)
            self._host.begin("cache")
        return result

    def report(self, *, started: bool) -> Report:
        if (cache := getattr(self._runner, "extensible_kv_cache", None)) is not None:
            growth = getattr(cache, "torch_reserve_growth_bytes", 0)
            self._meter.raise_transient(max(cache.reserved_headroom_bytes, growth))
        graph_bytes = self._graphs.settle()
        self._meter.finished(started=started)
        models: list[Any] = [getattr(self._runner, "model", None)] if started else []
        parameters = [
            p for each in models if hasattr(each, "parameters") for p in each.parameters()
        ]
        layers = self._config.compilation_config.static_forward_context.values()
        backends = [
            each.get_attn_backend()
            for each in layers
            if started and hasattr(each, "get_attn_backend")
        ]
        return Report(
            meter=self._meter,
            layers=self._layers(),
            parameter_bytes=sum(each.nbytes for each in parameters),
            requested_bytes=getattr(self._worker, "requested_memory", None),
            available_bytes=self._available_bytes,
            tensor_bytes=_storage_bytes(getattr(self._runner, "kv_caches", ()))
            if cache is None
            else None,
            graph_bytes=graph_bytes,
            charges_unused=hasattr(self._worker, "total_consumed"),
            charges_graphs=self._graphs.charged or cache is not None,
            backends=[each.__name__ for each in backends],
            assumptions=(*self._meter.assumptions(), *self._host.assumptions()),
            history=self._host.simulation.history() if self._job.snapshot else None,
        )

    @property
    def _runner(self) -> Any:
        return getattr(self._worker, "model_runner", None)

    def _layers(self) -> int:
        return int(self._config.model_config.get_num_layers(self._config.parallel_config))

    def _add_communicator(self) -> None:
        self._meter.take(
            "communicators", estimate_communicator(self._host.card, first=not self._communicators)
        )
        self._communicators += 1

    def _compiled(self) -> None:
        if getattr(self._config.compilation_config.pass_config, "fuse_allreduce_rms", False):
            self._add_multicast()

    def _add_multicast(self) -> None:
        card, ranks = self._host.card, self._config.parallel_config.tensor_parallel_size
        if card.overheads.multicast_bytes and ranks > 1 and not self._has_multicast:
            self._has_multicast = True
            self._meter.take("all-reduce buffers", estimate_multicast(card, _all_reduce_buffers()))


def _all_reduce_buffers() -> int:
    """FlashInfer's mnnvl workspace is one buffer, and trtllm's three. vLLM may choose neither."""
    from vllm.distributed import get_tp_group
    from vllm.distributed.device_communicators import flashinfer_all_reduce

    choose: Any = getattr(flashinfer_all_reduce, "_resolve_fi_ar_backend", lambda: "trtllm")
    chosen = choose(get_tp_group().cpu_group) if inspect.signature(choose).parameters else choose()
    name = chosen[0] if isinstance(chosen, tuple) else chosen
    return 0 if name is None else 1 if name == "mnnvl" else 3


def _replace_nvlink_exchange(config: Any) -> bool:
    """It maps other ranks' memory. Gathering every rank's tokens gives experts the same batch."""
    drafter = getattr(config.speculative_config, "draft_parallel_config", None)
    parallel = config.parallel_config
    if not (parallel.all2all_backend or "").startswith(("flashinfer_nvlink", "flashinfer_all2all")):
        return False
    if not parallel.use_sequence_parallel_moe:  # Gathering would turn it on.
        type(parallel).use_sequence_parallel_moe = False
    for each in filter(None, (parallel, drafter)):
        each.all2all_backend = "allgather_reducescatter"
    return bool(parallel.enable_expert_parallel and parallel.data_parallel_size > 1)


def _exchange_buffers(config: Any) -> Figure:
    ranks = config.parallel_config.data_parallel_size * config.parallel_config.tensor_parallel_size
    tokens = config.scheduler_config.max_num_batched_tokens
    return exchange_buffers(ranks, tokens, config.model_config.get_hidden_size())


def _storage_bytes(caches: Any) -> int | None:
    leaves = torch.utils._pytree.tree_leaves(caches)
    storages = [each.untyped_storage() for each in leaves if isinstance(each, torch.Tensor)]
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values()) or None
