"""A vLLM worker whose memory logic is kvbudget's: `--worker-cls vllm_worker.Worker`."""

from contextlib import ExitStack

import torch.distributed as dist
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

import kvbudget
from kvbudget.compat.vllm import MemorySnapshot, determine_available_memory

BACKEND = "fake"  # The fork's own, such as "ascend".


class Worker(WorkerBase):
    def init_device(self):
        self.card = kvbudget.open_device(f"{BACKEND}:{self.local_rank}")
        ranks = self.parallel_config.world_size
        dist.init_process_group(
            "gloo", self.distributed_init_method, world_size=ranks, rank=self.rank
        )
        self.starting = ExitStack()
        self.starting.enter_context(kvbudget.startup_lock(self.card, group=dist.group.WORLD))
        self.card.empty_cache()
        self.init_snapshot = MemorySnapshot(device=self.card)
        self.model_runner = ModelRunner(self.card)

    def load_model(self, **_):
        self.model_runner.load_model()

    def get_kv_cache_layer_configs(self):
        model, parallel = self.model_config, self.parallel_config
        spec = AttentionSpec(
            block_size=self.cache_config.block_size,
            num_kv_heads=model.get_num_kv_heads(parallel),
            head_size=model.get_head_size(),
            dtype=model.dtype,
        )
        layers = range(*model.get_layers_start_end_indices(parallel))
        return {f"layers.{each}.attn": FullAttentionManager.layer_config(spec) for each in layers}

    def determine_available_memory(self):
        return determine_available_memory(
            self.init_snapshot,
            self.model_runner.profile_run,
            gpu_memory_utilization=self.cache_config.resolved_gpu_memory_utilization,
            kv_cache_memory_bytes=self.cache_config.kv_cache_memory_bytes,
            graph_memory=self.model_runner.profile_graph_memory,
        )

    def initialize_from_config(self, kv_cache_config):
        with self.starting:  # Lets the next instance start once the cache is allocated.
            self.model_runner.initialize_kv_cache(kv_cache_config)

    def compile_or_warm_up_model(self):
        self.graph = self.card.capture_graph(self.model_runner.decode)
        return CompilationTimes(language_model=0.0, encoder=0.0)


class ModelRunner:
    """Stands for the fork's own runner, with allocations in place of a model."""

    def __init__(self, card):
        self.card = card

    def load_model(self):
        self.weights = self.card.allocate(2 * kvbudget.GiB)

    def profile_run(self):
        self.card.release(self.card.allocate(kvbudget.GiB))

    def profile_graph_memory(self):
        graphs = []
        cost = kvbudget.graph_cost(
            self.card, lambda: graphs.append(self.card.capture_graph(self.decode))
        )
        self.card.release_graph(graphs.pop())
        return cost

    def decode(self):
        self.card.release(self.card.allocate(256 * kvbudget.MiB))

    def initialize_kv_cache(self, kv_cache_config):
        self.cache = self.card.allocate(kv_cache_config.kv_cache_tensors[0].size)
