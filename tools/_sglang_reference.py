"""SGLang's own argument resolution and pool sizing, on a described card with no weights."""

import functools
import gc
import importlib
import importlib.abc
import importlib.machinery
import json
import logging
import os
import pkgutil
import sys
import tempfile
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

# The management tool's total in MiB, the compute capability, and AMD's architecture.
CARDS = {
    "t4": (15360, 75, None),
    "l4": (23034, 89, None),
    "rtx-5090": (32607, 120, None),
    "l40s": (46068, 89, None),
    "a100-80gb": (81920, 80, None),
    "h100-80gb": (81559, 90, None),
    "h200": (143771, 90, None),
    "b200": (183359, 100, None),
    "mi300x": (196592, 94, "gfx942"),
    "mi355x": (294896, 95, "gfx950"),
}
_KERNEL_LIBRARIES = {"sgl_kernel", "deep_gemm", "flashinfer", "aiter", "torchvision"}
_REFUSALS = (ValueError, AssertionError, RuntimeError, NotImplementedError, SystemExit)
Answer = dict[str, Any]


class _AbsentKernels(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in _KERNEL_LIBRARIES:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return mock.MagicMock(__path__=[], __spec__=spec, __version__="99", __name__=spec.name)

    def exec_module(self, module):
        pass


def load() -> None:
    """Import once all that the questions need, since each is asked in a forked process."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    import transformers.utils

    transformers.utils.is_torchvision_available()  # It remembers that there is none.
    sys.meta_path.insert(0, _AbsentKernels())
    from sglang.srt import arg_groups

    for module in pkgutil.walk_packages(arg_groups.__path__, arg_groups.__name__ + "."):
        importlib.import_module(module.name)
    for name in (
        "server_args",
        "mem_cache.kv_cache_configurator",
        "model_executor.pool_configurator",
        "model_executor.model_runner_components.load_model_utils",
        "model_executor.model_runner_components.spec_aux_hidden_state",
        "model_loader.loader",
    ):
        importlib.import_module(f"sglang.srt.{name}")
    from sglang.srt.models.registry import ModelRegistry

    assert ModelRegistry.models
    for module in [each for name, each in sys.modules.items() if name.startswith("sglang")]:
        for value in vars(module).values():  # Importing has remembered that there is no card.
            if isinstance(value, functools._lru_cache_wrapper):
                value.cache_clear()
    gc.freeze()  # Sizing collects garbage, which in a forked process would copy every page.


def ask(case: dict[str, Any], configs: dict[str, Any]) -> Answer:
    """Every pipeline stage sizes its own pools, and then takes the fewest tokens of any."""
    args = case["args"]
    stages = int(args[args.index("--pp-size") + 1]) if "--pp-size" in args else 1
    with tempfile.TemporaryDirectory() as scratch:
        folders = {}
        for role in ("config", "draft"):
            if role in case:
                folder = folders[role] = Path(scratch, role)
                folder.mkdir()
                fields = configs[case[role]] | (case.get("changes", {}) if role == "config" else {})
                (folder / "config.json").write_text(json.dumps(fields))
        args = ["--model-path", str(folders["config"]), "--device", "cuda", *args]
        if "draft" in case:
            args += ["--speculative-draft-model-path", str(folders["draft"])]

        def on_stage(stage: int, fewest: int | None) -> Answer:
            return _in_child(lambda: _size(case, args, stage, fewest))

        answers = [on_stage(stage, None) for stage in range(stages)]
        for answer in answers:
            if "tokens" not in answer:
                return answer
        return on_stage(0, min(each["tokens"] for each in answers)) if stages > 1 else answers[0]


def _in_child(function: Callable[[], Answer]) -> Answer:
    """SGLang's configuration is process-wide, and can be published only once."""
    read, write = os.pipe()
    if not (child := os.fork()):
        try:
            answer = function()
        except BaseException:
            answer = {"failed": traceback.format_exc()[-1500:]}
        os.write(write, json.dumps(answer).encode())
        os._exit(0)
    os.close(write)
    with os.fdopen(read) as stream:
        text = stream.read()
    os.waitpid(child, 0)
    return json.loads(text)


def _replace_everywhere(values: dict[str, Any]) -> None:
    for name, module in list(sys.modules.items()):
        if name.startswith("sglang"):
            vars(module).update({key: values[key] for key in values.keys() & vars(module).keys()})


def _describe_card(card: str, after_gib: float) -> None:
    import torch
    from sglang.srt import runtime_context

    board_mib, sm, architecture = CARDS[card]
    capability, amd = divmod(sm, 10), architecture is not None
    major = 0 if amd else capability[0]
    facts = {
        "is_cuda": not amd,
        "is_hip": amd,
        "is_sm90_supported": major == 9,
        "is_hopper_with_cuda_12_3": major == 9,
        "is_sm100_supported": major == 10,
        "is_sm100_or_sm110_supported": major == 10,
        "is_sm120_supported": major == 12,
        "is_blackwell_supported": major >= 10,
        "is_gfx95_supported": architecture == "gfx950",
        "is_gfx942_supported": architecture == "gfx942",
        "is_flashinfer_available": not amd,
        "is_integrated_gpu": False,
        "is_mnnvl_fabric_device": False,
        "cpu_has_amx_support": False,
        "get_device_sm": sm,
        "get_device_capability": capability,
        "get_device_memory_capacity": board_mib,
        "get_available_gpu_memory": after_gib,
    }
    probes = {name: lambda *_, value=value, **__: value for name, value in facts.items()}
    constants = {"_is_hip": amd, "_is_gfx95_supported": architecture == "gfx950"}
    constants["ONLINE_C128"] = not amd and "SGLANG_OPT_USE_ONLINE_COMPRESS" in os.environ
    constants["_use_aiter"] = amd and os.environ.get("SGLANG_USE_AITER") == "1"
    _replace_everywhere(probes | constants)
    sys.modules["sglang.srt.mem_cache.memory_pool"]._is_cuda = not amd
    if architecture != "gfx942":  # This method is registered on import, where there is a card.
        from sglang.srt.layers import quantization

        quantization.QUANTIZATION_METHODS["mxfp4"] = quantization.Mxfp4Config
    known = runtime_context._PLATFORM_PROBES | runtime_context._PLATFORM_VALUES
    platform = {name: facts[probe] for name, probe in known.items() if probe in facts}
    runtime_context.override_platform(**platform).install()
    torch.cuda.get_device_capability = lambda *_: capability
    torch.cuda.get_device_name = lambda *_: card
    torch.version.cuda = None if amd else "13.0"


def _size(case: dict[str, Any], args: list[str], stage: int, fewest: int | None) -> Answer:
    import torch
    from sglang.srt import runtime_context as context
    from sglang.srt.server_args import prepare_server_args

    os.environ.update(case.get("environment", {}))
    _describe_card(case["device"], case["after_gib"])
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    try:
        server_args = prepare_server_args(args)
        logging.disable(logging.CRITICAL)
        server_args.resolve_once()
    except _REFUSALS as error:
        return {"refused": "settings", "message": f"{error!r:.200}"}
    from sglang.srt.arg_groups.overrides import resolving_view

    rank = stage * resolving_view(server_args).tp_size
    context.publish(server_args, role="scheduler", ranks=context.SpawnRanks(rank, gpu_id=0))
    torch.distributed.all_reduce = lambda tensor, **_: tensor.clamp_(max=fewest or tensor.item())
    schedule = context.get_schedule()
    answer = {
        "fraction": schedule.mem_fraction_static,
        "page": schedule.page_size,
        "backend": context.get_exec().kernel.attention_backend,
    }
    if case.get("logged"):
        line = f"server_args={server_args.resolved_dict() | {'random_seed': 0}}"
        answer["logged"] = line.replace(server_args.model_path, "MODEL")
    group = types.SimpleNamespace(cpu_group=None, world_size=1, is_last_rank=True, rank_in_group=0)
    with mock.patch.object(type(context.get_parallel()), "world_group", group, create=True):
        configurator = _configurator(server_args, stage, group)
        try:
            pools = configurator._resolve_memory_pool_config(case["before_gib"])
        except _REFUSALS as error:
            return answer | {"refused": "memory", "message": f"{error!r:.200}"}
    pools = pools[0] if isinstance(pools, tuple) else pools
    return answer | {
        "tokens": pools.max_total_num_tokens,
        "context": configurator.model_config.context_len,
        "window_tokens": pools.swa_max_total_num_tokens or 0,
        "slots": context.get_schedule().max_mamba_cache_size if configurator.mambaish_config else 0,
        "requests": pools.max_running_requests,
    }


def _configurator(server_args: Any, stage: int, group: Any) -> Any:
    """Gather what the model runner would, around a model that has a class but no layers."""
    import inspect

    from sglang.srt import runtime_context as context
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import AttentionArch, ModelConfig
    from sglang.srt.distributed.utils import get_pp_indices
    from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
    from sglang.srt.mem_cache.kv_cache_dtype import configure_kv_cache_dtype
    from sglang.srt.model_executor.model_runner_components import (
        layer_setup,
        load_model_utils,
        spec_aux_hidden_state,
    )
    from sglang.srt.model_loader.weight_utils import get_quant_config
    from sglang.srt.models.registry import ModelRegistry
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

    def call(function: Callable[..., Any], **offered: Any) -> Any:
        """Releases differ in a few arguments."""
        wanted = inspect.signature(function).parameters
        return function(**{name: value for name, value in offered.items() if name in wanted})

    config, parallel = ModelConfig.from_server_args(server_args), context.get_parallel()
    if hasattr(context, "install_model_execution_configs"):  # From 1.0.
        from sglang.srt.configs import model_execution

        roles = {model_execution.ModelRole.TARGET: config}
        context.install_model_execution_configs(
            model_execution.resolve_model_execution_configs(roles)
        )
    quantization = config.quantization and get_quant_config(config, LoadConfig(), {})
    first, end = get_pp_indices(config.num_hidden_layers, stage, parallel.pp_size)
    model = types.SimpleNamespace(
        config=config.hf_config, start_layer=first, end_layer=end, quant_config=quantization
    )
    model_class = ModelRegistry.models.get(config.hf_config.architectures[0])
    if model_class is None:
        raise LookupError(f"no class was imported for {config.hf_config.architectures}")
    if window := getattr(model_class, "get_attention_sliding_window_size", None):
        model.language_model = types.SimpleNamespace(config=config.hf_text_config)
        model.language_model.get_attention_sliding_window_size = lambda: (
            config.hf_text_config.sliding_window - 1
        )
        model.get_attention_sliding_window_size = lambda: window(model)
    algorithm = SpeculativeAlgorithm.from_string(context.get_spec().speculative_algorithm)
    common = {"model": model, "model_config": config, "is_draft_worker": False}
    common |= {"server_args": server_args, "spec_algorithm": algorithm, "model_dtype": config.dtype}
    named = call(
        configure_kv_cache_dtype,
        server_args_kv_cache_dtype=context.get_model().kv_cache_dtype,
        quant_config=quantization,
        is_dflash=False,
        speculative_draft_attention_backend=None,
        **common,
    )
    unused = "forward_stream req_to_token_pool sampling_params_pool token_to_kv_pool_allocator"
    return call(
        KVCacheConfigurator,
        device="cuda",
        gpu_id=0,
        attn_dp_size=parallel.attn_dp_size,
        pp_size=parallel.pp_size,
        pp_group=group,
        kv_cache_dtype_str=named[0],
        kv_cache_dtype=named[1],
        page_size=context.get_schedule().page_size,
        sliding_window_size=load_model_utils.resolve_sliding_window_size(model, config),
        post_capture_kv_active=False,
        is_hybrid_swa=config.is_hybrid_swa,
        is_hybrid_swa_compress=config.is_hybrid_swa_compress,
        use_mla_backend=config.attention_arch == AttentionArch.MLA,
        spec_aux_config=call(spec_aux_hidden_state.resolve_spec_aux_hidden_state_config, **common),
        layer_info=call(layer_setup.resolve_layer_indices, **common),
        memory_pool_config=None,
        **dict.fromkeys(unused.split()),
        **common,
    )


def flags() -> dict[str, Any]:
    """Each flag of the server's parser, with its number of values as argparse counts them."""
    import argparse

    from sglang.srt.server_args import ServerArgs

    ServerArgs.add_cli_args(parser := argparse.ArgumentParser(add_help=False))
    return {name: action.nargs for action in parser._actions for name in action.option_strings}
