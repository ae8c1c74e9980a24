"""vLLM's own answer for a model and a cache size, with no accelerator and no weights.

vLLM's argument handling, model classes (on the meta device), cache planning and block allocator
all run for real. The platform, the process groups and the executor are stand-ins. Works with vLLM
0.33.0 and 0.35.0.
"""

import json
import os
import sys
import tempfile
import time
from typing import Any
from unittest.mock import MagicMock

_scratch = tempfile.TemporaryDirectory()
# Without the first three, vLLM probes the network and reports its use.
os.environ.update(
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    HF_HUB_OFFLINE="1",
    VLLM_LOGGING_LEVEL="ERROR",
    VLLM_USE_V2_MODEL_RUNNER="1",
    VLLM_CACHE_ROOT=_scratch.name,
)

_CARD_BYTES = {"h100-80gb": 80 << 30, "l4": 22 << 30}


class Reference:
    def __init__(self) -> None:
        import vllm

        self.engine = "vllm-" + vllm.__version__.rpartition(".")[0]
        self._card = "l4"
        self._has_layer_configs = self.engine != "vllm-0.33"
        self._install_platform()

    def answer(self, folder: str, card: str, settings: dict[str, Any]) -> dict[str, Any]:
        """The context length, the cache as vLLM prints it, and the parameters on each stage."""
        from vllm.config import set_current_vllm_config
        from vllm.engine.arg_utils import EngineArgs
        from vllm.usage.usage_lib import UsageContext
        from vllm.v1.engine.core import EngineCore

        self._card = card
        config = EngineArgs(
            model=folder,
            skip_tokenizer_init=True,
            load_format="dummy",
            enforce_eager=True,
            distributed_executor_backend="mp",
            **settings,
        ).create_engine_config(UsageContext.OPENAI_API_SERVER)
        stage_count = config.parallel_config.pipeline_parallel_size
        with set_current_vllm_config(config):
            parameters, layers, layouts = zip(*self._build_stages(config), strict=True)
            block_size = config.cache_config.block_size  # As logged; the core then changes it.
            executor = MagicMock()
            executor.get_kv_cache_specs.return_value = list(layers)
            # Where stages disagree on the block size, 0.35 settles it and asks them again.
            executor.get_kv_cache_layer_configs.side_effect = lambda: (
                [self._build_stage(config, stage)[1] for stage in range(stage_count)]
                if executor.set_mamba_block_size.called
                else list(layers)
            )
            executor.get_supported_kv_cache_layouts.return_value = list(layouts)
            given = [settings["kv_cache_memory_bytes"]] * stage_count
            executor.determine_available_memory.return_value = given
            pool = EngineCore._initialize_kv_caches(MagicMock(model_executor=executor), config)
        printed = config.cache_config
        cache = {
            "block_size": block_size,
            "num_blocks": pool.num_blocks,
            "kv_tokens": printed.kv_cache_size_tokens,
            "max_concurrency": round(printed.kv_cache_max_concurrency, 4),
        }
        # With prefix caching, recurrent layers depend on how the scheduler cuts a prompt.
        if not (config.model_config.is_hybrid and printed.enable_prefix_caching):
            cache["resident_requests"] = _resident_requests(config, pool)
        return {
            "max_model_len": config.model_config.max_model_len,
            "cache": cache,
            "parameter_bytes": list(parameters),
        }

    def _install_platform(self) -> None:
        import vllm.platforms
        from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum

        def backend(_selected: Any, attn_selector_config: Any, *_: Any, **__: Any) -> str:
            from vllm.v1.attention.backends.registry import AttentionBackendEnum

            name = "TRITON_MLA" if attn_selector_config.use_mla else "TRITON_ATTN"
            return AttentionBackendEnum[name].get_path()

        answers = {
            "get_attn_backend_cls": backend,
            "get_mla_prefill_backend_cls": MagicMock(),
            "get_device_name": lambda *_: self._card,
            "get_device_total_memory": lambda *_: _CARD_BYTES[self._card],
            "get_device_capability": lambda *_, **__: DeviceCapability(9, 0),
            "support_hybrid_kv_cache": lambda: True,
            "num_compute_units": lambda *_: 132,
            "device_count": lambda: 64,
            "current_device": lambda: "meta",
            "import_kernels": lambda: None,
            "is_pin_memory_available": lambda: False,
        }
        members = {name: staticmethod(answer) for name, answer in answers.items()}
        names = {"device_name": "reference", "device_type": "cpu", "dispatch_key": "CPU"}
        platform = type("Standin", (Platform,), {"_enum": PlatformEnum.OOT, **names, **members})
        vllm.platforms._current_platform = platform()
        # Qwen3.5's module imports image processors that need torchvision.
        for processor in (
            "qwen2_vl.image_processing_qwen2_vl",
            "qwen2_vl.video_processing_qwen2_vl",
            "qwen3_vl.video_processing_qwen3_vl",
        ):
            __import__("transformers.models." + processor.partition(".")[0])
            sys.modules["transformers.models." + processor] = MagicMock()

        import transformers
        from vllm.model_executor.layers import fused_moe
        from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn
        from vllm.model_executor.models import registry

        registry._run_in_subprocess = lambda inspect: inspect()  # A child would lack the platform.
        # Ungated experts, and checkpoints in gated delta nets, exist only on CUDA and ROCm.
        cuda_like = type("CudaLike", (platform,), {"is_cuda_alike": lambda _: True})()
        fused_moe.config.current_platform = qwen_gdn_linear_attn.current_platform = cuda_like
        # MiMo's repository defines its config in code, as Qwen2's under another name.
        mimo = type("MiMoConfig", (transformers.Qwen2Config,), {"model_type": "mimo"})
        transformers.AutoConfig.register("mimo", mimo)

    def _build_stages(self, config: Any) -> list[tuple[int, Any, Any]]:
        """Each worker has a copy of the config, so none sees the block size that another chose."""
        cache = vars(config.cache_config)
        initial, stages, chosen = dict(cache), [], []
        for stage in range(config.parallel_config.pipeline_parallel_size):
            cache.update(initial)
            stages.append(self._build_stage(config, stage))
            chosen.append(dict(cache))
        cache.update(max(chosen, key=lambda fields: fields["block_size"]))
        return stages

    def _build_stage(self, config: Any, stage: int) -> tuple[int, Any, Any]:
        import torch
        from vllm.model_executor.layers.rotary_embedding import _ROPE_DICT
        from vllm.model_executor.model_loader.utils import initialize_model
        from vllm.platforms import current_platform
        from vllm.utils.torch_utils import set_default_torch_dtype
        from vllm.v1.worker.gpu import attn_utils
        from vllm.v1.worker.worker_base import WorkerBase

        _join_groups(config.parallel_config, stage)
        config.compilation_config.static_forward_context.clear()
        _ROPE_DICT.clear()
        with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"):
            model = initialize_model(config)
        current_platform.update_block_size_for_backend(config)
        reader = "get_kv_cache_layer_configs" if self._has_layer_configs else "get_kv_cache_spec"
        return (
            sum(parameter.nbytes for parameter in model.parameters()),
            getattr(attn_utils, reader)(config),
            WorkerBase.get_supported_kv_cache_layouts(MagicMock(vllm_config=config)),
        )


def _join_groups(parallel: Any, stage: int) -> None:
    """Pose as the first tensor-parallel rank of a pipeline stage."""
    from vllm.distributed import parallel_state

    ranks, stages = parallel.tensor_parallel_size, parallel.pipeline_parallel_size
    sizes = {"WORLD": ranks * stages, "TP": ranks, "EP": ranks, "PP": stages}
    for name in (*sizes, "DP", "DCP", "PCP"):
        size, rank = sizes.get(name, 1), stage if name == "PP" else 0
        group = MagicMock(world_size=size, rank=rank, rank_in_group=rank, local_rank=0)
        group.configure_mock(
            ranks=list(range(size)),
            is_first_rank=rank == 0,
            is_last_rank=rank == size - 1,
            device_communicator=None,
            **{"device_group.size.return_value": size, "device_group.rank.return_value": rank},
        )
        setattr(parallel_state, f"_{name}", group)


def _resident_requests(config: Any, pool: Any) -> int:
    """Prefill requests one after another on vLLM's block allocator until it refuses one."""
    from vllm.sampling_params import SamplingParams
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes
    from vllm.v1.request import Request

    length = config.model_config.max_model_len
    manager = KVCacheManager(
        pool,
        length,
        *resolve_kv_cache_block_sizes(pool, config),
        max_in_flight_tokens=config.max_in_flight_tokens,
        enable_caching=False,
    )
    chunk = config.scheduler_config.max_num_batched_tokens
    ends = [*range(chunk, length - 1, chunk), length - 1, length]  # The last token is decoded.
    for count in range(pool.num_blocks):
        request = Request(str(count), [0] * length, SamplingParams(), None)
        for end in ends:
            done = request.num_computed_tokens
            if manager.allocate_slots(request, end - done, full_sequence_must_fit=not done) is None:
                return count
            request.num_computed_tokens = end
    raise AssertionError("the allocator held more requests than it has blocks")


if __name__ == "__main__":  # Each line of input is the JSON list of arguments to Reference.answer.
    reference = Reference()
    for line in sys.stdin:
        start = time.process_time()
        answer = reference.answer(*json.loads(line))
        print(json.dumps({"seconds": time.process_time() - start, **answer}))
