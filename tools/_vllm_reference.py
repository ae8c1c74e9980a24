"""vLLM's own answer for a model and a cache size, with no accelerator and no weights.

vLLM's argument handling, its CUDA or ROCm platform, its choice of attention backend, its model
classes (on the meta device), cache planning and block allocator all run for real. The card, the
kernels, the process groups and the executor are stand-ins. Works with vLLM 0.33 to 0.36.
"""

import gc
import json
import os
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any
from unittest.mock import MagicMock

from _vllm_platform import install_platform


class Reference:
    """vLLM reads some of a card's facts as it is imported, so a process has one card."""

    def __init__(self, card: str) -> None:
        install_platform(card)
        import vllm
        import vllm.v1.engine.core
        import vllm.v1.worker.gpu.attn_utils

        self.engine = "vllm-" + ".".join(vllm.__version__.split(".")[:2])

    def verdict(
        self, folder: str, settings: dict[str, Any], environment: dict[str, str]
    ) -> dict[str, Any]:
        """The answer, or why vLLM refuses. A child process asks, since vLLM keeps its choices."""
        _import_model(folder)
        gc.freeze()
        return _in_child(lambda: os.environ.update(environment) or self.answer(folder, settings))

    def answer(self, folder: str, settings: dict[str, Any]) -> dict[str, Any]:
        """The context length, the cache as vLLM prints it, and the parameters on each stage."""
        from vllm.config import set_current_vllm_config
        from vllm.engine.arg_utils import EngineArgs
        from vllm.platforms import current_platform
        from vllm.usage.usage_lib import UsageContext
        from vllm.v1.engine.core import EngineCore

        fixed = {"skip_tokenizer_init": True, "load_format": "dummy", "enforce_eager": True}
        arguments = EngineArgs(model=folder, distributed_executor_backend="mp", **fixed | settings)
        config = arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)
        current_platform.check_if_supports_dtype(config.model_config.dtype)
        stage_count = config.parallel_config.pipeline_parallel_size
        with set_current_vllm_config(config):
            parameters, layers, layouts, backends = zip(*_build_stages(config), strict=True)
            block_size = config.cache_config.block_size  # The core lowers it to any group's.
            executor = MagicMock()
            executor.get_kv_cache_specs.return_value = list(layers)
            # Where stages disagree on the block size, 0.35 settles it and asks them again.
            executor.get_kv_cache_layer_configs.side_effect = lambda: (
                [_build_stage(config, stage)[1] for stage in range(stage_count)]
                if executor.set_mamba_block_size.called
                else list(layers)
            )
            executor.get_supported_kv_cache_layouts.return_value = list(layouts)
            given = [settings["kv_cache_memory_bytes"]] * stage_count
            executor.determine_available_memory.return_value = given
            pool = EngineCore._initialize_kv_caches(MagicMock(model_executor=executor), config)
        printed = config.cache_config
        cache = {
            "block_size": block_size if config.model_config.is_hybrid else printed.block_size,
            "num_blocks": pool.num_blocks,
            "kv_tokens": printed.kv_cache_size_tokens,
            "max_concurrency": round(printed.kv_cache_max_concurrency, 4),
        }
        # With prefix caching, recurrent layers depend on how the scheduler cuts a prompt.
        if not (config.model_config.is_hybrid and printed.enable_prefix_caching):
            cache["resident_requests"] = _resident_requests(config, pool)
        return {
            "max_model_len": config.model_config.max_model_len,
            "backends": sorted(set().union(*backends)),
            "cache": cache,
            "parameter_bytes": list(parameters),
        }


def _in_child(ask: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """vLLM and transformers refuse with a few errors. Any other may be a gap in the stand-ins."""
    from huggingface_hub.errors import StrictDataclassError

    reader, writer = os.pipe()
    if child := os.fork():
        os.close(writer)
        with os.fdopen(reader) as pipe:
            text = pipe.read()
        os.waitpid(child, 0)
        return json.loads(text)
    try:
        answer = ask()
    except (ValueError, AssertionError, RuntimeError, StrictDataclassError) as error:
        place = traceback.extract_tb(error.__traceback__)[-1].name
        answer = {"refused": f"{type(error).__name__} in {place}", "message": str(error)}
    except BaseException:
        answer = {"failed": traceback.format_exc()}
    with os.fdopen(writer, "w") as pipe:
        json.dump(answer, pipe)
    os._exit(0)


def _import_model(folder: str) -> None:
    """Import the model's class once, rather than in every child."""
    from vllm.model_executor.models import ModelRegistry

    with open(os.path.join(folder, "config.json")) as file:  # noqa: PTH118, PTH123
        for architecture in json.load(file).get("architectures") or ():
            if architecture in ModelRegistry.models:
                ModelRegistry.models[architecture].load_model_cls()


def _build_stages(config: Any) -> list[tuple[int, Any, Any, set[str]]]:
    """Each worker has a copy of the config, so none sees the block size that another chose."""
    cache = vars(config.cache_config)
    initial, stages, chosen = dict(cache), [], []
    for stage in range(config.parallel_config.pipeline_parallel_size):
        cache.update(initial)
        stages.append(_build_stage(config, stage))
        chosen.append(dict(cache))
    cache.update(max(chosen, key=lambda fields: fields["block_size"]))
    return stages


def _build_stage(config: Any, stage: int) -> tuple[int, Any, Any, set[str]]:
    import torch
    from vllm.model_executor.layers.rotary_embedding import _ROPE_DICT
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.platforms import current_platform
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.worker.gpu import attn_utils
    from vllm.v1.worker.worker_base import WorkerBase

    _join_groups(config.parallel_config, stage)
    layers = config.compilation_config.static_forward_context
    layers.clear()
    _ROPE_DICT.clear()
    with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"):
        model = initialize_model(config)
    current_platform.update_block_size_for_backend(config)
    reader = getattr(attn_utils, "get_kv_cache_layer_configs", None) or attn_utils.get_kv_cache_spec
    backends = (each.get_attn_backend() for each in layers.values() if hasattr(each, "impl"))
    return (
        sum(parameter.nbytes for parameter in model.parameters()),
        reader(config),
        WorkerBase.get_supported_kv_cache_layouts(MagicMock(vllm_config=config)),
        {backend.get_name() for backend in backends},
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


if __name__ == "__main__":  # Each line of input is a JSON list of a folder, a card and settings.
    cases = [json.loads(line) for line in sys.stdin]
    [card] = {card for _, card, _ in cases}
    reference = Reference(card)
    for folder, _, settings in cases:
        start = time.process_time()
        answer = reference.answer(folder, settings)
        print(json.dumps({"seconds": time.process_time() - start, **answer}))
